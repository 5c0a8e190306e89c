"""Run an objective's own `prepare` and `loss` on verl's tensors, or refuse it by name."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

import objectives_core as oc
from objectives_online import Prompts, Rollouts
from objectives_verl import stand_ins
from objectives_verl.stand_ins import Missing, Unavailable, Unknown, known

_SERVICES = {
    "reference": "reference log-probs, for a KL penalty",
    "state": "`state`",
    "parameters": "parameters of its own",
    "rewards": "`rewards` in `loss`",
    "<progress>": "the run's Progress",
    "<more rows>": "further prompts",
}
_PROBED_GROUPS = 2


class Bridge:
    """One objective, which a trial on made-up rollouts has shown to need only what verl has."""

    def __init__(self, objective: oc.Objective) -> None:
        self.objective = objective
        with _refusing(objective):
            self._try()

    def advantages(self, rewards: Tensor, lengths: Tensor) -> Tensor:
        """Return the advantages of `prepare`. All three tensors are `[groups, group_size]`."""
        with _refusing(self.objective):
            flat, counts = rewards.flatten().cpu(), lengths.flatten().tolist()
            rollouts, _ = self._prepare(len(rewards), lambda _: flat, lambda _: counts)
        return rollouts.advantage.view_as(rewards).to(rewards)

    def loss(
        self, logprobs: Tensor, old: Tensor, advantage: Tensor, mask: Tensor, rows: int, tokens: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a micro-batch's share of the loss of `rows` and `tokens` in all, and its metrics.

        `advantage` is `[rows]`. The other tensors are verl's, `[rows, response_length]`.
        """
        with _refusing(self.objective):
            return self._loss(logprobs, old, advantage, mask, rows, tokens)

    def _try(self) -> None:
        objective, cls = self.objective, type(self.objective)
        if _field_names(objective.row_schema()) != _field_names(Prompts):
            raise Unavailable("other data than a prompt")
        for hook in ("setup", "build_parameters"):
            if getattr(cls, hook) is not getattr(oc.Objective, hook):
                raise Unavailable(f"its own `{hook}`")
        if getattr(cls, "couples_rows", False) is True:
            raise Unavailable("the whole batch in `loss`")
        self._trial, policy = self._prepare(
            _PROBED_GROUPS,
            lambda n: torch.arange(n).sqrt(),
            lambda n: [1 + x % 3 for x in range(n)],
        )
        self.sampling = policy.options
        """The keywords with which `prepare` calls `sample`."""
        self.group_size = len(self._trial) // _PROBED_GROUPS
        mask = self._trial.completion.mask
        self._loss(-1.0 * mask, -1.1 * mask, self._trial.advantage, mask, len(mask), mask.numel())

    def _prepare(
        self, groups: int, rewards: Callable[[int], Tensor], lengths: Callable[[int], list[int]]
    ) -> tuple[Rollouts, stand_ins.SamplingPolicy]:
        numbers, policy = torch.arange(groups), stand_ins.SamplingPolicy(lengths)
        index = Unknown.of("`batch.index`", numbers)
        batch = self.objective.row_schema()(index=index, prompt=stand_ins.Prompts(numbers))  # type: ignore[call-arg]
        given = {"policy": policy, "rewards": stand_ins.Rewards(rewards), "<log>": lambda **_: None}
        try:
            with torch.no_grad():
                rollouts = oc.interop.call_hook(self.objective, "prepare", batch, _provider(given))
        except oc.SkipBatch:
            raise Unavailable("to skip a batch") from None
        if not isinstance(rollouts, Rollouts) or rollouts.completion is not policy.completions:
            raise Unavailable("a `prepare` that returns more than the samples as `Rollouts`")
        if known(rollouts.advantage).shape != (len(rollouts.completion),):
            raise Unavailable("more than one advantage for each completion")
        if rollouts.old is not None and rollouts.old is not policy.values:
            raise Unavailable("other old log-probs than the sampling policy's")
        return rollouts, policy

    def _loss(
        self, logprobs: Tensor, old: Tensor, advantage: Tensor, mask: Tensor, rows: int, tokens: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        completion = stand_ins.Completions(mask.sum(-1).tolist(), mask.device)

        def scored(values: Tensor) -> Tensor:
            """Close the gaps that tool results leave in verl's mask."""
            padded = torch.zeros_like(completion.mask, dtype=torch.float32)
            return padded.masked_scatter(completion.mask, values[mask].float())

        trial = self._trial
        fields = {
            name: _unknown(name, getattr(trial, name), completion) for name in _field_names(trial)
        }
        fields |= {"completion": completion, "advantage": advantage.float()}
        fields |= {"old": None if trial.old is None else scored(old)}
        if trial.length is trial.completion.lengths:
            fields["length"] = completion.lengths
        updates = self.objective.steps_per_batch()
        policy = stand_ins.Policy(scored(logprobs), self.sampling["temperature"], updates)
        loss, metrics = oc.interop.reduce_loss(
            self.objective,
            trial.replace(**fields),
            _provider({"policy": policy}),
            rows=rows,
            tokens={"completion": tokens},
        )
        return known(loss), {k: x for k, x in metrics.items() if not isinstance(x, Unknown)}


def _field_names(schema: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(schema)]


def _unknown(name: str, example: Any, completion: oc.Tokens) -> Any:
    """Stand in for a field of `prepare`'s batch that verl does not carry to the loss."""
    what = f"`batch.{name}` in `loss`"
    if not isinstance(example, Tensor):
        return None if example is None else Missing(what)
    shape = completion.mask.shape[: example.ndim] + example.shape[2:]
    return Unknown.of(what, torch.zeros(shape, dtype=example.dtype, device=completion.mask.device))


def _provider(given: dict[str, Any]) -> Callable[[str], Any]:
    return lambda name: given.get(name, Missing(_SERVICES.get(name, f"the model `{name}`")))


@contextmanager
def _refusing(objective: oc.Objective) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        changes = " or ".join(_remedies(objective, str(error)))
        raise oc.UsageError(
            f"{objective.name} cannot run in verl: it needs {error}, which verl cannot give it. "
            + (f"Use {changes}, or the native backend." if changes else "Use the native backend.")
        ) from None


def _remedies(objective: oc.Objective, need: str) -> Iterator[str]:
    """Name each hyperparameter that is the cause: at its default or at 0, the need is gone."""
    cls = type(objective)
    values = {
        field.alias or name: getattr(objective, name) for name, field in cls.model_fields.items()
    }
    for name, field in cls.model_fields.items():
        key = field.alias or name
        for value in (field.default, 0):
            if _changes_need(cls, values, values | {key: value}, need):
                yield f"{key}={value}"
                break


def _changes_need(cls: Any, before: dict[str, Any], after: dict[str, Any], need: str) -> bool:
    def needs(values: dict[str, Any]) -> bool:
        trial = Bridge.__new__(Bridge)
        trial.objective = cls(**values)
        try:
            trial._try()
        except Unavailable as error:
            return str(error) == need
        return False

    with suppress(Exception):  # The value may be invalid.
        return before != after and not needs(after) and needs(before)
    return False
