"""Run an objective's own `prepare` and `loss` on verl's tensors, or refuse it by name."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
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


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    """verl's tensors. All but `advantage`, `[rows]`, are `[rows, response_length]`."""

    mask: Tensor
    logprobs: Tensor
    old: Tensor
    sampler_logprobs: Tensor | None
    advantage: Tensor


class Bridge:
    """One objective, which a trial on made-up rollouts has shown to need only what verl has."""

    def __init__(self, objective: oc.Objective, sampler_ratios: bool) -> None:
        """With `sampler_ratios`, `loss` will get the sampler's log-probs."""
        self.objective, self.sampler_ratios = objective, sampler_ratios
        with self._refusing():
            self._try()

    def advantages(self, rewards: Tensor, lengths: Tensor) -> Tensor:
        """Return the advantages of `prepare`. All three tensors are `[groups, group_size]`."""
        with self._refusing():
            flat, counts = rewards.flatten().cpu(), lengths.flatten().tolist()
            rollouts, _ = self._prepare(len(rewards), lambda _: flat, lambda _: counts)
        return rollouts.advantage.view_as(rewards).to(rewards)

    def loss(self, part: MicroBatch, rows: int, tokens: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Return this part's share of the loss of `rows` and `tokens` in all, and its metrics."""
        with self._refusing():
            return self._loss(part, rows, tokens)

    def _try(self) -> None:
        objective, cls = self.objective, type(self.objective)
        if _field_names(objective.row_schema()) != _field_names(Prompts):
            raise Unavailable("other data than a prompt")
        for hook in ("setup", "build_parameters"):
            if getattr(cls, hook) is not getattr(oc.Objective, hook):
                raise Unavailable(f"its own `{hook}`")
        if getattr(cls, "couples_rows", False) is True:
            raise Unavailable("the whole batch in `loss`")
        for rewards in (torch.zeros, lambda n: torch.arange(n).sqrt()):  # Flat groups, then others.
            self._trial, policy = self._prepare(_PROBED_GROUPS, rewards, _uneven_lengths)
        self.sampling = policy.options
        """The keywords with which `prepare` calls `sample`."""
        self.group_size = len(self._trial) // _PROBED_GROUPS
        mask = self._trial.completion.mask
        sampled = -1.2 * mask if self.sampler_ratios else None
        part = MicroBatch(mask, -1.0 * mask, -1.1 * mask, sampled, self._trial.advantage)
        self._loss(part, len(mask), mask.numel())

    def _prepare(
        self, groups: int, rewards: Callable[[int], Tensor], lengths: Callable[[int], list[int]]
    ) -> tuple[Rollouts, stand_ins.SamplingPolicy]:
        numbers = torch.arange(groups)
        policy = stand_ins.SamplingPolicy(lengths, self.sampler_ratios)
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

    def _loss(self, part: MicroBatch, rows: int, tokens: int) -> tuple[Tensor, dict[str, Tensor]]:
        mask = part.mask
        completion = stand_ins.Completions(mask.sum(-1).tolist(), mask.device)

        def scored(values: Tensor) -> Tensor:
            """Close the gaps that tool results leave in verl's mask."""
            padded = torch.zeros_like(completion.mask, dtype=torch.float32)
            return padded.masked_scatter(completion.mask, values[mask].float())

        if part.sampler_logprobs is not None:
            completion.sampler_logprobs = scored(part.sampler_logprobs)
        trial = self._trial
        fields = {
            name: _unknown(name, getattr(trial, name), completion) for name in _field_names(trial)
        }
        fields |= {"completion": completion, "advantage": part.advantage.float()}
        fields |= {"old": None if trial.old is None else scored(part.old)}
        if trial.length is trial.completion.lengths:
            fields["length"] = completion.lengths
        updates = self.objective.steps_per_batch()
        policy = stand_ins.Policy(scored(part.logprobs), self.sampling["temperature"], updates)
        loss, metrics = oc.interop.reduce_loss(
            self.objective,
            trial.replace(**fields),
            _provider({"policy": policy}),
            rows=rows,
            tokens={"completion": tokens},
        )
        return known(loss), {k: x for k, x in metrics.items() if not isinstance(x, Unknown)}

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Unavailable as error:
            options = ", or ".join([*self._remedies(str(error)), "the native backend"])
            raise oc.UsageError(
                f"{self.objective.name} cannot run in verl: it needs {error}, which verl cannot "
                f"give it. Use {options}."
            ) from None

    def _remedies(self, need: str) -> Iterator[str]:
        """Name each hyperparameter that causes the need: at its default or at 0, that is gone."""
        if self._need_with({}) != need:
            return  # Only some batches have it.
        for name, field in type(self.objective).model_fields.items():
            for value in (field.default, 0):
                with suppress(Exception):  # The value may be invalid.
                    left = self._need_with({field.alias or name: value})
                    # Unlike the default, a 0 may bring a need of its own, which hides this one.
                    if left is None or (left != need and value == field.default):
                        yield f"{field.alias or name}={value}"
                        break

    def _need_with(self, changes: dict[str, Any]) -> str | None:
        other, values = copy(self), self.objective.model_dump(by_alias=True, exclude_unset=True)
        other.objective = type(self.objective)(**values | changes) if changes else self.objective
        try:
            other._try()
        except Unavailable as error:
            return str(error)
        return None


def _uneven_lengths(count: int) -> list[int]:
    return [1 + row % 3 for row in range(count)]


def _field_names(schema: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(schema)]


def _unknown(name: str, example: Any, completion: oc.Tokens) -> Any:
    """Stand in for a field of `prepare`'s batch that verl does not carry to the loss."""
    what = f"`batch.{name}` in `loss`"
    if not isinstance(example, Tensor):
        return None if example is None else Missing(what)
    shape = completion.mask.shape[: example.ndim] + example.shape[2:]
    # Should a copy such as `torch.tensor(x)` shed the class, it still gives no plausible loss.
    fill = torch.nan if example.is_floating_point() else 0
    like = torch.full(shape, fill, dtype=example.dtype, device=completion.mask.device)
    return Unknown.of(what, like)


def _provider(given: dict[str, Any]) -> Callable[[str], Any]:
    return lambda name: given.get(name, Missing(_SERVICES.get(name, f"the model `{name}`")))
