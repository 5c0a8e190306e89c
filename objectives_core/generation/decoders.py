"""Decoders: sources of next-token logits, with transformers' KV cache or with none."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from objectives_core.contract.tokens import Ints, TokenSequence
from objectives_core.hf_utils import unwrap_peft
from objectives_core.models.packing import split_by_budget
from objectives_core.models.runner import Runner
from objectives_core.models.scorer import last_token_only
from objectives_core.models.verify.self_check import probe_ids


@dataclass(frozen=True)
class Past:
    """One row's KV cache, taken out of its batch, in the form of the decoder that gave it."""

    length: int
    size: float
    """In tokens of memory, counting its share of `shared`."""
    states: Any
    shared: Any = None
    """Its first tokens' keys and values, if other rows have the same. It has a `length`."""
    room: int | None = None
    """For a row that was paused: the most tokens that it will still draw."""


Pasts = Sequence[Past | None]


class Decoder(Protocol):
    """A batch of growing sequences. It gives next-token logits, fp32 `[rows, vocab]`."""

    def start(self, prompts: Sequence[TokenSequence], pasts: Pasts = ()) -> Tensor:
        """A row's past, if it has one, stands in for its prompt's first tokens."""
        ...

    def extend(self, rows: list[int], tokens: list[int]) -> Tensor:
        """Keep only the sequences at `rows`, and append one token to each."""
        ...

    def past(self, row: int) -> Past | None:
        """Copy a row's KV cache, if this decoder can start from one."""
        return None


def position_offsets(runner: Runner, prompts: Sequence[TokenSequence]) -> Ints:
    """Return each row's position less its index. Under multimodal RoPE, an image takes fewer."""
    distinct, vision = {prompt.key: prompt for prompt in prompts}, runner.vision
    offsets = {key: vision.position_offset(p) if vision else 0 for key, p in distinct.items()}
    return np.array([offsets[prompt.key] for prompt in prompts])


class HFCacheDecoder(Decoder):
    """Decode with the model's own KV cache, over left-padded prompts."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._cache = runner, None
        accepted = inspect.signature(unwrap_peft(runner.module).forward).parameters
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._cache_name = "cache" if "cache" in accepted else "past_key_values"

    def start(self, prompts: Sequence[TokenSequence], pasts: Pasts = ()) -> Tensor:
        runner, distinct = self._runner, {prompt.key: prompt for prompt in prompts}
        sequences = list(distinct.values())
        width = max(len(sequence.ids) for sequence in sequences)

        def left_padded(rows: Iterable[Ints], value: int = 0) -> Ints:
            return np.stack([np.pad(x, (width - len(x), 0), constant_values=value) for x in rows])

        ids = left_padded((s.ids for s in sequences), probe_ids(runner.module)[0])
        self._attention_mask = runner.tensor(left_padded(np.ones_like(s.ids) for s in sequences))
        self._offsets = runner.tensor(position_offsets(runner, sequences))[:, None]
        arrays = {"position_ids": left_padded(np.arange(len(s.ids)) for s in sequences)}
        if (vision := runner.vision) and any(sequence.images for sequence in sequences):
            arrays |= vision.token_types(ids)
            if vision.has_rope_axes:
                own = list(map(vision.positions, sequences))
                axes = max(len(x) for x in own if x.ndim == 2)
                by_axis = zip(*(np.broadcast_to(x, (axes, x.shape[-1])) for x in own), strict=True)
                arrays["position_ids"] = np.stack(list(map(left_padded, by_axis)))
        inputs = {name: runner.tensor(array) for name, array in arrays.items()}
        inputs |= runner.image_features([image for s in sequences for image in s.images])
        logits = self._forward(runner.tensor(ids), **inputs)
        rows = [list(distinct).index(prompt.key) for prompt in prompts]
        self._select_rows(rows)
        return logits[self._runner.tensor(np.array(rows))]

    def extend(self, rows: list[int], tokens: list[int]) -> Tensor:
        self._select_rows(rows)
        self._attention_mask = pad(self._attention_mask, (0, 1), value=1)
        positions = self._attention_mask.sum(1, keepdim=True) - 1 + self._offsets
        ids = self._runner.tensor(np.array(tokens, np.int64))[:, None]
        return self._forward(ids, position_ids=positions)

    def _select_rows(self, rows: list[int]) -> None:
        if rows != list(range(len(self._attention_mask))):
            cache: Any = self._cache
            cache.reorder_cache(index := self._runner.tensor(np.array(rows, np.int64)))
            self._attention_mask, self._offsets = self._attention_mask[index], self._offsets[index]

    def _forward(self, ids: Tensor, **inputs: Any) -> Tensor:
        with self._runner.autocast():
            output = self._runner.module(
                input_ids=ids,
                attention_mask=self._attention_mask,
                use_cache=True,
                **{self._cache_name: self._cache} | self._last_only | inputs,
            )
        self._cache = output[self._cache_name]
        logits: Tensor = output.logits[:, -1].float()
        return logits


class NoCacheDecoder(Decoder):
    """Decode without a KV cache, rerunning each whole sequence: slow, but right for any model."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def start(self, prompts: Sequence[TokenSequence], pasts: Pasts = ()) -> Tensor:
        self._sequences, runner = list(prompts), self._runner
        sequences = list(map(last_token_only, prompts))
        last_states = {}
        rows, budget = [[seq] for seq in sequences], runner.runtime.token_budget
        for group in split_by_budget(rows, runner.plan.layout, budget):
            for seq, hidden in runner.forward_backbone([sequences[row] for row in group]).items():
                last_states[seq] = hidden.states[runner.tensor(hidden.path[seq.logit_positions])]
        return runner.head(1.0)(torch.cat([last_states[seq] for seq in sequences]))

    def extend(self, rows: list[int], tokens: list[int]) -> Tensor:
        pairs = zip((self._sequences[row] for row in rows), tokens, strict=True)
        return self.start([replace(s, ids=np.append(s.ids, token)) for s, token in pairs])


class MixtureDecoder(Decoder):
    """Decode from a weighted mean of logits, which is the distributions' geometric mixture."""

    def __init__(self, parts: Sequence[tuple[Decoder, float]]) -> None:
        self._decoders, self._weights = zip(*parts, strict=True)

    def start(self, prompts: Sequence[TokenSequence], pasts: Pasts = ()) -> Tensor:
        def own(number: int) -> Pasts:
            return [past and replace(past.states[number], room=past.room) for past in pasts]

        return self._mix([d.start(prompts, own(n)) for n, d in enumerate(self._decoders)])

    def past(self, row: int) -> Past | None:
        parts: list[Any] = [decoder.past(row) for decoder in self._decoders]
        return replace(parts[0], states=parts) if all(parts) else None

    def extend(self, rows: list[int], tokens: list[int]) -> Tensor:
        return self._mix([decoder.extend(rows, tokens) for decoder in self._decoders])

    def _mix(self, logits: list[Tensor]) -> Tensor:
        vocab_size = min(x.shape[1] for x in logits)
        pairs = zip(self._weights, logits, strict=True)
        return torch.stack([weight * x[:, :vocab_size] for weight, x in pairs]).sum(0)
