"""Departures from the authors' code: rows are not subsampled by the rejected token's frequency (a
`weight` column can do that), and a run does not stop by itself when `chosen_win` gets high."""

import json
import string
from functools import partial
from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import softplus

import objectives_core as oc

COLUMNS = {
    "context": "context_with_chat_template",
    "rejected": "rejected_decoded",
    "chosen": "multi_chosen_decoded",
}


class FinalTokens(oc.Schema):
    """A context, a token that should not come next, and tokens that should."""

    context: oc.Prompt = oc.column(COLUMNS["context"])
    rejected: oc.Completion = oc.column(COLUMNS["rejected"])
    chosen: oc.CompletionList = oc.column(COLUMNS["chosen"])

    @classmethod
    def from_row(cls, row: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
        context, rejected, chosen = (
            row.pop(k) if k in row else row.pop(v) for k, v in COLUMNS.items()
        )
        if isinstance(chosen, str) and chosen.startswith("["):
            chosen = json.loads(chosen)  # As in a CSV cell.
        if not isinstance(chosen, list) or {type(x) for x in (context, rejected, *chosen)} != {str}:
            raise ValueError(
                "the context and rejected token must be text, and the chosen a list of it"
            )
        encode = partial(tokenizer.encode, add_special_tokens=False)
        if not context:
            raise ValueError("the context is empty")
        if len(encode(rejected)) != 1:
            raise oc.SkipRow("the rejected text is not one token")
        distinct = {_bare(rejected): encode(rejected)}
        for text in chosen:
            if len(ids := encode(text)) == 1:
                distinct.setdefault(_bare(text), ids)
        bad, *good = distinct.values()
        if not good:
            raise oc.SkipRow("no chosen text is one token that differs from the rejected one")
        return row | {"context": encode(context), "rejected": bad, "chosen": good}

    @classmethod
    def example_rows(cls) -> list[dict[str, Any]]:
        rows = [("Pick a letter: ", "a", "bcd"), ("1+1=", "3", "2"), ("Pick a digit: ", "7", "12")]
        return [{"context": c, "rejected": bad, "chosen": list(good)} for c, bad, good in rows]


def _bare(text: str) -> str:
    """Tokens that differ only in case, spaces or punctuation at their edges count as one."""
    return text.strip(string.whitespace + string.punctuation).casefold() or text


class Choices(oc.Schema):
    rejected: oc.Tokens
    chosen: Tensor
    """`[rows, 1, most chosen]`: ids. A shorter list is padded with the rejected id."""
    mean_targets: float


class FTPO(oc.Objective):
    """Final-token preference optimisation: steer away from one token, and hold the rest in place.

    On the raw logits z after the context, with Δ = z[chosen] - z[rejected] and m the margin:
    loss = mean over chosen of clip(1 - Δ / m, 0, 1) · softplus(m - Δ)
    + lambda_mse · mean over other tokens of (z - z_ref)²
    + lambda_mse_target · mean over chosen and rejected of max(0, |z - z_ref| - τ)².
    arXiv:2510.15061.
    """

    name = "ftpo"
    schema = FinalTokens
    clip_epsilon_logits: float = Field(default=2.0, gt=0, description="m: the lead that is enough.")
    lambda_mse: float = Field(default=0.4, ge=0, description="Holds the other tokens' logits.")
    lambda_mse_target: float = Field(default=0.05, ge=0, description="Holds the targets' logits.")
    tau_mse_target: float = Field(default=0.5, ge=0, description="τ: how far those move freely.")

    def prepare(self, batch: FinalTokens) -> Choices:
        given = batch.chosen.mask[..., 0]  # [rows, most chosen]
        chosen = torch.where(given, batch.chosen.ids[..., 0], batch.rejected.ids[:, :1])
        # The two tethers are means over the entries of the whole batch.
        mean_targets = 1 + given.sum().item() / len(batch)
        return Choices(
            index=batch.index,
            rejected=batch.rejected,
            chosen=chosen[:, None],
            mean_targets=mean_targets,
        )

    def loss(self, batch: Choices, policy: oc.Model, reference: oc.Model) -> oc.Loss:
        field, terms = batch.rejected, partial(self._terms, batch.mean_targets)
        chosen = batch.chosen.expand(-1, field.mask.shape[1], -1)
        found = policy.map_logits(terms, field, reference, field.ids, chosen)[:, 0]
        preference, others, targets, wins = found.unbind(-1)  # [rows]
        total = preference + self.lambda_mse * others + self.lambda_mse_target * targets
        return oc.Loss.per_row(
            total, preference=preference, mse=others, mse_target=targets, chosen_win=wins
        )

    def _terms(
        self, mean_targets: float, z: Tensor, z_ref: Tensor, rejected: Tensor, chosen: Tensor
    ) -> Tensor:
        rejected, margin = rejected[:, None], self.clip_epsilon_logits
        share = (chosen != rejected) / (chosen != rejected).sum(1, keepdim=True)
        lead = z.gather(1, chosen) - z.gather(1, rejected)
        preference = share * (1 - lead / margin).clamp(0, 1) * softplus(margin - lead)

        is_target = torch.zeros_like(z, dtype=torch.bool).scatter(
            1, torch.cat([rejected, chosen], 1), True
        )
        drift = z - z_ref
        others = drift.square() * ~is_target / (z.shape[1] - mean_targets)
        targets = (drift.abs() - self.tau_mse_target).relu().square() * is_target / mean_targets
        return torch.stack([x.sum(1) for x in (preference, others, targets, share * (lead > 0))], 1)


@oc.hookimpl
def objectives() -> list[type[oc.Objective]]:
    return [FTPO]
