"""The root module: sequences in, log-probabilities of their scored tokens out."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from objectives_core.contract.tokens import Ints, TokenSequence
from objectives_core.models.attention import NotSupported, SegmentIndex, segment_attention
from objectives_core.models.checkpointing import (
    Setting,
    checkpointable_layers,
    layers_to_recompute,
    recomputing,
)
from objectives_core.models.head import Squash, head_logprobs
from objectives_core.models.layout import FLAT_LAYOUTS, Layout, flatten


@dataclass(frozen=True)
class Plan:
    """How one model runs, as the self-check found it to be exact."""

    layout: Layout
    squash: Squash | None
    """None: the model computes its own full logits."""
    alone_from: int | None = None
    """Sequences this long run alone, as the model's result depends on a pass's longest one."""


@dataclass(frozen=True)
class Limits:
    dtype: torch.dtype
    token_budget: int
    checkpointing: str


class Runner(nn.Module):
    """Its forward covers backbone and head, so wrappers that act on calls see all of the work."""

    def __init__(self, module: Any, plan: Plan, limits: Limits) -> None:
        super().__init__()
        self.module, self.plan, self.limits = module, plan, limits
        self._layers = checkpointable_layers(module)
        configs = (getattr(part, "config", None) for part in module.modules())
        switchable = {id(c): c for c in configs if hasattr(c, "_attn_implementation_internal")}
        self._segment_attention = partial(segment_attention, list(switchable.values()))

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, sequences: Sequence[TokenSequence], temperature: float = 1.0) -> list[Tensor]:
        """One float32 tensor per sequence. Each must score a token, and not its first."""
        alone_from = 0 if self.plan.layout is Layout.SINGLE else self.plan.alone_from
        alone = [s for s in sequences if alone_from is not None and len(s.ids) >= alone_from]
        together = [s for s in sequences if s not in alone]
        results: dict[TokenSequence, Tensor] = {}
        if together:
            results.update(self._pass(together, self.plan.layout, temperature))
        for sequence in alone:
            if self.plan.alone_from is not None:
                # Dynamic RoPE keeps the scale of the longest input so far, until a short one.
                with torch.no_grad():
                    self.module(input_ids=self._tensor(sequence.ids[None, :1]), use_cache=False)
            results.update(self._pass([sequence], Layout.PLAIN, temperature))
        return [results[sequence] for sequence in sequences]

    def _pass(
        self, sequences: Sequence[TokenSequence], layout: Layout, temperature: float
    ) -> dict[TokenSequence, Tensor]:
        states, paths = (
            self._run_flat(sequences, share=layout is Layout.TREE)
            if layout in FLAT_LAYOUTS
            else self._run_padded(sequences)
        )
        sources = [path[s.scored - 1] for s, path in zip(sequences, paths, strict=True)]
        targets = [sequence.ids[sequence.scored] for sequence in sequences]
        # A token that sequences share is scored once.
        wanted = np.stack([np.concatenate(sources), np.concatenate(targets)])
        distinct, back = np.unique(wanted, axis=1, return_inverse=True)
        source, target = self._tensor(distinct)
        states = states.index_select(0, source)
        if self.plan.squash is None:
            logprobs = (states.float() / temperature).log_softmax(-1).gather(1, target[:, None])
        else:
            head, squash = self.module.get_output_embeddings(), self.plan.squash
            dtype = self.limits.dtype
            logprobs = head_logprobs(states, target, head, squash.tempered(temperature), dtype)
        in_order = logprobs.flatten().index_select(0, self._tensor(back.ravel()))
        parts = in_order.split([len(sequence.scored) for sequence in sequences])
        return dict(zip(sequences, parts, strict=True))

    def _run_flat(
        self, sequences: Sequence[TokenSequence], share: bool
    ) -> tuple[Tensor, list[Ints]]:
        row = flatten(sequences, share)
        ids = self._tensor(row.ids[None])
        index = SegmentIndex(row.segments, self.device)
        states = self._states(
            self._segment_attention,
            input_ids=ids,
            # With no mask, transformers would guess at a packing from the positions.
            attention_mask=torch.ones_like(ids),
            position_ids=self._tensor(row.positions[None]),
            segment_index=index,
        )
        if not index.calls:
            raise NotSupported("it does not attend through transformers' attention interface")
        return states, row.paths

    def _run_padded(self, sequences: Sequence[TokenSequence]) -> tuple[Tensor, list[Ints]]:
        # Padding is on the right, where it shifts no position and enters no recurrent state.
        lengths = np.array([len(sequence.ids) for sequence in sequences])
        width = int(lengths.max())
        ids = np.stack([np.pad(s.ids, (0, width - len(s.ids)), mode="edge") for s in sequences])
        mask = (np.arange(width) < lengths[:, None]).astype(np.int64)
        states = self._states(
            nullcontext, input_ids=self._tensor(ids), attention_mask=self._tensor(mask)
        )
        return states, list(np.arange(ids.size).reshape(ids.shape))

    def _states(self, attention: Setting, **inputs: Any) -> Tensor:
        """Per input token: what the head is given, or the logits if the model makes its own."""
        tokens, limits = inputs["input_ids"].numel(), self.limits
        mode = limits.checkpointing if torch.is_grad_enabled() else "off"
        count = layers_to_recompute(mode, len(self._layers), tokens, limits.token_budget)
        low = limits.dtype != torch.float32
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=low)
        given: list[Tensor] = []

        def intercept(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            given.append(arguments[0])
            return arguments[0][:, :0].detach()

        with autocast, attention(), recomputing(self._layers[:count], attention):
            if self.plan.squash is None:
                given.append(self.module(**inputs, use_cache=False).logits)
            else:
                with self.module.get_output_embeddings().register_forward_pre_hook(intercept):
                    self.module(**inputs, use_cache=False)
        if len(given) != 1 or given[0].shape[:2] != inputs["input_ids"].shape:
            raise NotSupported("it does not give one output per input token")
        return given[0].flatten(0, 1)

    def _tensor(self, array: Ints) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)
