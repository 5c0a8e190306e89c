"""Give a vision-language model its images: encode each once, and place it in the input.

Features reach the model through transformers' `mm_encoder_outputs`, so its own forward decides
where they go. Each image is encoded alone, so its features never depend on the batch or a cache.
"""

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from objectives_core.contract.images import PlacedImage
from objectives_core.contract.tokens import Ints, TokenSequence
from objectives_core.data.images.processor import ImageProcessor
from objectives_core.errors import UsageError
from objectives_core.hf_utils import (
    adapter_parameters,
    checkpointable_layers,
    non_text_parts,
    unwrap_peft,
)
from objectives_core.models.activation_checkpoint import checkpoint_layers
from objectives_core.models.compact import stored
from objectives_core.models.module_watch import behaviour
from objectives_core.models.packing import PackedRow

FeatureCache = dict[Hashable, Any]
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_IMAGE_INPUTS = ("pixel_values", "mm_encoder_outputs")
_NOT_FEATURES = ("last_hidden_state", "hidden_states", "attentions")
_GRIDS_KEPT = 2**14


@dataclass(frozen=True)
class ImagePlan:
    """How a model takes images. The self-check picks the fastest way that is exact."""

    encodes_once: bool = True
    """If not, the model's own forward gets the pixels, one sequence at a time."""
    bidirectional: bool = False
    """On a packed layout: an image's tokens see each other, as Gemma 3's do."""


class Vision:
    """One model's vision tower, with its projector."""

    def __init__(self, module: Any, processor: ImageProcessor) -> None:
        base = unwrap_peft(module)
        self.processor, self.token_id, self._model = (
            processor,
            processor.image_token_id,
            base.base_model,
        )
        self._parts = [base.get_submodule(name) for name in non_text_parts(base)]
        self._token_types = _accepted(self._model.forward, dict.fromkeys(_TOKEN_TYPES))
        self._grids: dict[str, dict[str, Tensor]] = {}
        self.probe: Any = None
        """The self-check's `ImageProbe`, which the decoders' check uses again."""
        self.probe_cache: FeatureCache = {}

    @property
    def is_trained(self) -> bool:
        return any(weight.requires_grad for weight in self._weights())

    @property
    def frozen_identity(self) -> Hashable | None:
        """Equal for towers with the same frozen weights and hooks, as LoRA's two models have."""
        if self.is_trained or not self._parts or any(map(adapter_parameters, self._parts)):
            return None
        layers = (layer for part in self._parts for layer in part.modules())
        return tuple(stored(weight).data_ptr() for weight in self._weights()), behaviour(layers)

    @cached_property
    def has_rope_axes(self) -> bool:
        """Multimodal RoPE gives a token one position for each of time, height and width."""
        return hasattr(self._model, "get_rope_index")

    def features(
        self,
        images: Sequence[PlacedImage],
        cache: FeatureCache | None,
        dtype: torch.dtype,
        autocast: Callable[[], AbstractContextManager[Any]],
        recompute: bool,
    ) -> dict[str, Any]:
        """Return the forward's keyword that holds these images' features, in order."""
        with_grad = torch.is_grad_enabled() and self.is_trained
        cache = {} if cache is None or with_grad else cache  # A graph serves one backward.
        # The token budget does not count a tower's activations, which can be far larger.
        layers = [x for part in self._parts for x in checkpointable_layers(part)]
        recomputed = checkpoint_layers(layers if with_grad and recompute else (), autocast)
        with torch.set_grad_enabled(with_grad), autocast(), recomputed:
            for image in images:
                if (image.digest, dtype) not in cache:
                    cache[image.digest, dtype] = self._encode(image)
        outputs = [cache[image.digest, dtype] for image in images]
        joined = {name: _join([output[name] for output in outputs]) for name in outputs[0]}
        return {"mm_encoder_outputs": {"image": type(outputs[0])(**joined)}}

    def refuse_blind_calls(self) -> RemovableHandle:
        """A plugin that runs the module on a field's ids would silently leave the images out."""

        def check(_: Any, args: tuple[Any, ...], inputs: dict[str, Any]) -> None:
            ids = inputs.get("input_ids", args[0] if args else None)
            has_images = any(inputs.get(name) is not None for name in _IMAGE_INPUTS)
            if ids is not None and not has_images and (ids == self.token_id).any():
                raise UsageError(
                    "The objective ran `module` on image tokens without their image. Use the "
                    "model's methods, such as `logprobs`, or train it on text."
                )

        handle: RemovableHandle = self._model.register_forward_pre_hook(check, with_kwargs=True)
        return handle

    def token_types(self, ids: Ints) -> dict[str, Ints]:
        return dict.fromkeys(self._token_types, (ids == self.token_id).astype(np.int64))

    def positions(self, sequence: TokenSequence) -> Ints:
        """Return each token's RoPE position: `[axes, tokens]`, or `[tokens]` if all axes agree."""
        if not (self.has_rope_axes and sequence.images):
            return np.arange(len(sequence.ids))
        grids, ids = [self._grid(image) for image in sequence.images], sequence.ids[None]
        inputs = {name: torch.cat([grid[name] for grid in grids]) for name in grids[0]}
        inputs |= {name: torch.from_numpy(x) for name, x in self.token_types(ids).items()}
        rope_index = self._model.get_rope_index
        positions: Ints = rope_index(torch.from_numpy(ids), **_accepted(rope_index, inputs))[
            0
        ].numpy()
        return positions[:, 0]

    def position_offset(self, sequence: TokenSequence) -> int:
        """Return what to add to the index of a token after this sequence, to get its position."""
        return int(self.positions(sequence).max()) + 1 - len(sequence.ids)

    def add_to_row(
        self, row: PackedRow, sequences: Sequence[TokenSequence], plan: ImagePlan
    ) -> PackedRow:
        """Give a packed row its images, their positions and their attention."""
        pairs = [(s, path) for s, path in zip(sequences, row.paths, strict=True) if s.images]
        by_start = {path[i.start]: i for s, path in pairs for i in s.images if i.start < len(path)}
        positions, segments, start = row.positions, list(row.segments), 0
        for sequence, path in pairs if self.has_rope_axes else ():
            own = self.positions(sequence)
            if positions.ndim == 1:
                positions = np.tile(positions, (len(own), 1))
            positions[:, path] = own[:, : len(path)]
        for number, segment in enumerate(row.segments if plan.bidirectional else ()):
            is_image = row.ids[start : (start := start + segment.length)] == self.token_id
            if is_image.any():
                run = np.cumsum(~is_image)
                together = (run[:, None] == run) & is_image[:, None] & is_image
                segments[number] = replace(segment, sees_ahead=np.triu(together))
        images = tuple(by_start[start] for start in sorted(by_start))
        return replace(row, positions=positions, segments=segments, images=images)

    def _weights(self) -> Iterator[Tensor]:
        yield from self._model.parameters(recurse=False)  # LLaVA-NeXT's newline joins the features.
        yield from (weight for part in self._parts for weight in part.parameters())

    def _encode(self, image: PlacedImage) -> Any:
        encode, device = self._model.get_image_features, next(self._model.parameters()).device
        pixels = _accepted(encode, self._pixels(image))
        output = encode(**{name: x.to(device) for name, x in pixels.items()}, return_dict=True)
        return type(output)(**{k: v for k, v in output.items() if k not in _NOT_FEATURES})

    def _pixels(self, image: PlacedImage) -> dict[str, Tensor]:
        pixels = self.processor.pixels(image)
        if self.has_rope_axes:
            if len(self._grids) >= _GRIDS_KEPT:
                self._grids.clear()
            self._grids[image.digest] = _accepted(self._model.get_rope_index, pixels)
        return pixels

    def _grid(self, image: PlacedImage) -> dict[str, Tensor]:
        if image.digest not in self._grids:
            self._pixels(image)
        return self._grids[image.digest]


def _accepted(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(function).parameters
    return {name: value for name, value in keywords.items() if name in names}


def _join(values: list[Any]) -> Any:
    """Join one output of each image: a tensor, a list by image, or such a list for each layer."""
    if isinstance(values[0], Tensor):
        return torch.cat(values)
    if isinstance(values[0][0], Tensor):
        return [tensor for value in values for tensor in value]
    return [_join(list(layer)) for layer in zip(*values, strict=True)]
