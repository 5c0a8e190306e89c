"""The root module: sequences in, the states before the head and what the head makes of them out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from objectives_core.contract.tokens import Ints, TokenSequence
from objectives_core.models.attention import (
    Attending,
    NotSupported,
    SegmentIndex,
    attention_configs,
    segment_attention,
)
from objectives_core.models.checkpointing import (
    Setting,
    checkpointable_layers,
    recomputing,
    to_recompute,
)
from objectives_core.models.hardware import sent
from objectives_core.models.head import Head, Squash, head_logprobs
from objectives_core.models.layout import FLAT_LAYOUTS, Layout, Segment, flatten
from objectives_core.models.shortcuts import Candidates, Shortcuts, replacing


@dataclass(frozen=True)
class Plan:
    """How one model runs, as the self-check found it to be exact."""

    layout: Layout
    squash: Squash | None
    """None: the model applies its own head."""
    alone_from: int | None = None
    """Sequences this long run alone, as the model's result depends on a pass's longest one."""
    shortcuts: bool = False
    fused_in: frozenset[torch.dtype] = frozenset()
    """The precisions in which one kernel attends for a whole flat row."""


@dataclass(frozen=True)
class Limits:
    dtype: torch.dtype
    token_budget: int
    checkpointing: str


@dataclass(frozen=True, eq=False)
class Located:
    """One sequence in a pass: `states[path[t]]` is the output at its token t."""

    states: Tensor
    """What the head is given, or the logits if the model applies its own."""
    path: Ints
    first: int
    """The outputs at earlier tokens may be unfinished."""

    def covers(self, sequence: TokenSequence) -> bool:
        return len(self.path) >= len(sequence.inputs) and self.first <= sequence.sources.min()


class Runner(nn.Module):
    """A causal language model. Its forward gives log-probabilities."""

    def __init__(self, module: Any, plan: Plan, limits: Limits) -> None:
        super().__init__()
        self.module, self.plan, self.limits = module, plan, limits
        self._layers = checkpointable_layers(module)
        self._router_losses: list[Tensor] | None = None
        self._router_coefficient = router_coefficient(module.config)
        self.candidates = Candidates(module, self._layers)
        self._segment_attention = partial(segment_attention, attention_configs(module))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> list[Tensor]:
        """One float32 tensor per sequence. Each must score a token, and not its first."""
        found = self.logprobs(self.locate(sequences), temperature)
        return [found[sequence] for sequence in sequences]

    def locate(self, sequences: Sequence[TokenSequence]) -> dict[TokenSequence, Located]:
        """Run the backbone."""
        located: dict[TokenSequence, Located] = {}
        for together, layout in self._passes(sequences):
            flat = layout in FLAT_LAYOUTS
            states, paths = (
                self._run_flat(together, layout is Layout.TREE)
                if flat
                else self._run_padded(together)
            )
            for each, path in zip(together, paths, strict=True):
                located[each] = Located(states, path, int(each.sources.min()) if flat else 0)
        return located

    def logprobs(
        self, located: Mapping[TokenSequence, Located], temperature: float
    ) -> dict[TokenSequence, Tensor]:
        """Run the head, once per pass."""
        results: dict[TokenSequence, Tensor] = {}
        for states in {id(each.states): each.states for each in located.values()}.values():
            sequences = [s for s, each in located.items() if each.states is states]
            sources = np.concatenate([located[s].path[s.sources] for s in sequences])
            targets = np.concatenate([s.targets for s in sequences])
            # A token that sequences share is scored once.
            distinct, back = np.unique(np.stack([sources, targets]), axis=1, return_inverse=True)
            source, target = self.tensor(distinct)
            logprobs = self._picked(states.index_select(0, source), target, temperature)
            in_order = logprobs.index_select(0, self.tensor(back.ravel()))
            parts = in_order.split([len(sequence.scored) for sequence in sequences])
            results.update(zip(sequences, parts, strict=True))
        return results

    def head(self, temperature: float) -> Head:
        if self.plan.squash is None:
            return Head(None, squash=Squash().tempered(temperature))
        linear, squash = self.module.get_output_embeddings(), self.plan.squash.tempered(temperature)
        return Head.of(linear.weight, linear.bias, squash, self.limits.dtype)

    @contextmanager
    def collecting_router_losses(self) -> Iterator[list[Tensor]]:
        """Each pass of a mixture of experts adds its balancing loss, times its coefficient."""
        self._router_losses = []
        try:
            yield self._router_losses
        finally:
            self._router_losses = None

    def stopping_at_the_head(self) -> "Runner":
        """One whose states are the head's input, where this one's are logits."""
        return Runner(self.module, replace(self.plan, squash=Squash()), self.limits)

    def autocast(self) -> AbstractContextManager[Any]:
        low = self.limits.dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, enabled=low)

    def tensor(self, array: np.ndarray) -> Tensor:
        return sent(array, self.device)

    def index(self, segments: Sequence[Segment]) -> SegmentIndex:
        return SegmentIndex(segments, self.device, self.plan.fused_in, self.plan.shortcuts)

    def shortcuts(self) -> Shortcuts:
        dtype = self.limits.dtype
        return self.candidates.usable(dtype) if self.plan.shortcuts else Shortcuts(dtype)

    def _picked(self, states: Tensor, targets: Tensor, temperature: float) -> Tensor:
        if self.plan.squash is None:
            logits = self.head(temperature)(states)
            return logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(-1)
        head, squash = self.module.get_output_embeddings(), self.plan.squash.tempered(temperature)
        return head_logprobs(states, targets, head, squash, self.limits.dtype)

    def _passes(
        self, sequences: Sequence[TokenSequence]
    ) -> list[tuple[list[TokenSequence], Layout]]:
        layout = self.plan.layout
        alone_from = 0 if layout is Layout.SINGLE else self.plan.alone_from
        alone = [s for s in sequences if alone_from is not None and len(s.ids) >= alone_from]
        together = [[s for s in sequences if s not in alone]]
        if layout not in FLAT_LAYOUTS:
            # In a padded batch, one pattern's mask would replace the model's own for all.
            together = [[s for s in together[0] if bool(s.wiring) is w] for w in (False, True)]
        passes = [(group, layout) for group in together if group]
        return passes + [([sequence], Layout.PLAIN) for sequence in alone]

    def _run_flat(
        self, sequences: Sequence[TokenSequence], share: bool
    ) -> tuple[Tensor, list[Ints]]:
        row = flatten(sequences, share)
        index = self.index(row.segments)
        ends = [path[s.sources.min() :] for s, path in zip(sequences, row.paths, strict=True)]
        read = np.unique(np.concatenate(ends))
        return self.flat_states(row.ids, row.positions, index, read), row.paths

    def flat_states(
        self,
        ids: Ints,
        positions: Ints,
        attending: Attending,
        read: Ints | None = None,
        shortcuts: Shortcuts | None = None,
    ) -> Tensor:
        """`read`: the tokens whose last state is used."""
        tokens = self.tensor(ids[None])
        some = None if read is None or len(read) == len(ids) else self.tensor(read)
        states = self._states(
            self._passing(len(ids), self._segment_attention, some, shortcuts),
            input_ids=tokens,
            # With no mask, transformers would guess at a packing from the positions.
            attention_mask=torch.ones_like(tokens),
            position_ids=self.tensor(positions[None]),
            attending=attending,
        )
        if not attending.calls:
            raise NotSupported("it does not attend through transformers' attention interface")
        return states

    def _run_padded(self, sequences: Sequence[TokenSequence]) -> tuple[Tensor, list[Ints]]:
        inputs = {name: self.tensor(array) for name, array in padded(sequences).items()}
        self._reset_rope()
        states = self._states(self._passing(inputs["input_ids"].numel()), **inputs)
        width = inputs["input_ids"].shape[1]
        return states, [row * width + np.arange(len(s.ids)) for row, s in enumerate(sequences)]

    def _reset_rope(self) -> None:
        """Dynamic RoPE keeps the scale of the longest input so far, until a short one."""
        if self.plan.alone_from is not None:
            with torch.no_grad():
                self.module(input_ids=self.tensor(np.ones((1, 1), np.int64)), use_cache=False)

    @contextmanager
    def _passing(
        self,
        tokens: int,
        attention: Setting = nullcontext,
        read: Tensor | None = None,
        shortcuts: Shortcuts | None = None,
    ) -> Iterator[None]:
        """The model as it is to be for one pass."""
        shortcuts = shortcuts or self.shortcuts()
        mode = self.limits.checkpointing if torch.is_grad_enabled() else "off"
        room, wide = self.limits.token_budget / tokens, shortcuts.wide_share(self._layers)
        again = to_recompute(mode, self._layers, room, wide)
        forwards = shortcuts.forwards(read, again.mlp)

        @contextmanager
        def setting() -> Iterator[None]:
            with attention(), replacing(forwards):
                yield

        with self.autocast(), setting(), recomputing(again.whole, setting):
            yield

    def _states(self, passing: AbstractContextManager[None], **inputs: Any) -> Tensor:
        """Per input token: what the head is given, or the logits if the model makes its own."""
        with passing:
            given = self._before_head(inputs)
        if len(given) != 1 or given[0].shape[:2] != inputs["input_ids"].shape:
            raise NotSupported("it does not give one output per input token")
        return given[0].flatten(0, 1)

    def _before_head(self, inputs: dict[str, Any]) -> list[Tensor]:
        if self.plan.squash is None:
            return [self._call(inputs).logits]
        given: list[Tensor] = []

        def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            given.append(arguments[0])
            return arguments[0][:, :0].detach()

        with self.module.get_output_embeddings().register_forward_pre_hook(intercept):
            self._call(inputs)
        return given

    def _call(self, inputs: dict[str, Any]) -> Any:
        coefficient = self._router_coefficient
        if self._router_losses is None or not coefficient:
            return self.module(**inputs, use_cache=False)
        output = self.module(**inputs, use_cache=False, output_router_logits=True)
        if isinstance(loss := getattr(output, "aux_loss", None), Tensor):
            self._router_losses.append(coefficient * loss.float())
        return output


class Unverified(Runner):
    """A model of a class that the objective chose. The objective runs it, so no verb applies."""


def router_coefficient(config: Any) -> float:
    config = config.get_text_config()
    switchable = hasattr(config, "output_router_logits")
    return float(getattr(config, "router_aux_loss_coef", 0) or 0) if switchable else 0.0


def padded(sequences: Sequence[TokenSequence]) -> dict[str, np.ndarray]:
    """Padding is on the right, where it shifts no position and enters no recurrent state."""
    lengths = np.array([len(sequence.ids) for sequence in sequences])
    width = int(lengths.max())

    def stacked(rows: list[Ints]) -> np.ndarray:
        return np.stack([np.pad(row, (0, width - len(row)), mode="edge") for row in rows])

    ids = stacked([sequence.ids for sequence in sequences])
    wirings = [sequence.wiring for sequence in sequences if sequence.wiring]
    if not wirings:
        mask = (np.arange(width) < lengths[:, None]).astype(np.int64)
        return {"input_ids": ids, "attention_mask": mask}
    sees = np.tile(np.eye(width, dtype=bool), (len(wirings), 1, 1, 1))
    for row, (wiring, length) in enumerate(zip(wirings, lengths, strict=True)):
        sees[row, 0, :length, :length] = wiring.sees
    return {
        "input_ids": ids,
        "attention_mask": np.where(sees, np.float32(0), np.finfo(np.float32).min),
        "position_ids": stacked([wiring.positions for wiring in wirings]),
    }
