"""Run a transformers model on token sequences: lay them out, run the backbone, apply the head."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from objectives_core.contract.images import PlacedImage
from objectives_core.contract.tokens import Ints, TokenSequence
from objectives_core.distributed.dtensor import is_sharded
from objectives_core.errors import UsageError
from objectives_core.hf_utils import attention_configs, decoder_layers, is_output_recorder
from objectives_core.models import activation_checkpoint
from objectives_core.models.attention import AttentionBackend, NotSupported, use_packed_attention
from objectives_core.models.autocast import Autocast
from objectives_core.models.compact import reporting_float32, stored
from objectives_core.models.fused_ops import FusedOps, LayerPatches, patch_forwards
from objectives_core.models.hardware import to_device
from objectives_core.models.lm_head import LMHead, LogitTransform
from objectives_core.models.mixers import MixerPaths, find_mixers
from objectives_core.models.packing import PACKED_LAYOUTS, Layout, PackedRow, Segment, pack
from objectives_core.models.vision import FeatureCache, ImagePlan, Vision


@dataclass(frozen=True)
class ExecutionPlan:
    """How one model runs. The self-check picks the fastest plan that is exact."""

    layout: Layout
    logit_transform: LogitTransform | None
    """None if the model must apply its own head, in place of the chunked one."""
    unbatched_from: int | None = None
    """Sequences this long run alone, as the model's output depends on the longest in its input."""
    fused_layers: bool = False
    varlen_dtypes: frozenset[torch.dtype] = frozenset()
    images: ImagePlan = ImagePlan()  # noqa: RUF009
    carries_state: bool = False
    """Whether recurrent layers hand their state across a fork, or start each path anew."""


@dataclass(frozen=True)
class RuntimeConfig:
    dtype: torch.dtype
    token_budget: int
    checkpointing: str
    bytes_per_token: int | None = None
    """The activation memory that training takes, if the token budget came from measuring it."""


@dataclass(frozen=True, eq=False)
class HiddenStates:
    """One sequence's part of a forward pass: `states[path[t]]` is the output at its token t."""

    states: Tensor
    """`[tokens, hidden]` for the whole forward pass, or logits if the model applied its head."""
    path: Ints
    valid_from: int
    """The last layer may have skipped the tokens before this position."""
    layers: Sequence[Tensor] = ()
    """If they were asked for, the model's `output_hidden_states`, each shaped as `states`."""

    def covers(self, sequence: TokenSequence) -> bool:
        return (
            len(self.path) >= len(sequence.inputs)
            and self.valid_from <= sequence.logit_positions.min()
        )


@dataclass(frozen=True, eq=False)
class Runner:
    """Runs a causal language model. Use `dataclasses.replace` for another plan or budget."""

    module: Any
    plan: ExecutionPlan
    runtime: RuntimeConfig
    fused: FusedOps
    layers: Sequence[nn.Module]
    attention_configs: Sequence[Any]
    autocaster: Autocast
    mixers: Sequence[nn.Module]
    router_losses: list[Tensor] | None = None
    """If given, each forward of a mixture of experts appends its weighted load-balancing loss."""
    layer_outputs: list[Tensor] | None = None
    """If given, each forward fills it with the model's `output_hidden_states`."""
    vision: Vision | None = None
    image_cache: FeatureCache | None = None

    @classmethod
    def of(cls, module: Any, plan: ExecutionPlan, runtime: RuntimeConfig, fused: FusedOps) -> Self:
        layers = decoder_layers(module)
        parts = layers, attention_configs(module), Autocast(module), find_mixers(layers)
        return cls(module, plan, runtime, fused, *parts)

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device  # type: ignore[no-any-return]

    @property
    def router_weight(self) -> float:
        """The weight of a mixture of experts' load-balancing loss, or 0."""
        return _router_loss_weight(self.module.config)

    @property
    def exceeds_budget_safely(self) -> bool:
        """Whether a group over the token budget is one forward, which recomputes the excess."""
        is_one_forward = self.plan.layout is Layout.TREE and self.plan.unbatched_from is None
        return is_one_forward and self.runtime.checkpointing != "off" and bool(self.layers)

    def __call__(self, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        """Return each sequence's log-probs, float32 `[scored tokens]`."""
        logprobs = self.logprobs(self.forward_backbone(sequences), temperature=1.0)
        return [logprobs[sequence] for sequence in sequences]

    def forward_backbone(
        self, sequences: Sequence[TokenSequence], all_layers: bool = False
    ) -> dict[TokenSequence, HiddenStates]:
        """Run the model up to its head. Each sequence must score a token, and not its first."""
        hidden: dict[TokenSequence, HiddenStates] = {}
        for group, layout in self._forward_groups(sequences):
            packed = layout in PACKED_LAYOUTS
            runner = replace(self, layer_outputs=[]) if all_layers else self
            states, paths = (
                runner._run_packed(group, layout) if packed else runner._run_padded(group)
            )
            for sequence, path in zip(group, paths, strict=True):
                valid_from = int(sequence.logit_positions.min()) if packed else 0
                hidden[sequence] = HiddenStates(
                    states, path, valid_from, runner.layer_outputs or ()
                )
        return hidden

    def logprobs(
        self, hidden: Mapping[TokenSequence, HiddenStates], temperature: float
    ) -> dict[TokenSequence, Tensor]:
        """Apply the LM head at the scored tokens, once for each forward pass in `hidden`."""
        head, results = self._head(temperature), dict[TokenSequence, Tensor]()
        for states in {id(h.states): h.states for h in hidden.values()}.values():
            sequences = [s for s, h in hidden.items() if h.states is states]
            sources = np.concatenate([hidden[s].path[s.logit_positions] for s in sequences])
            targets = np.concatenate([s.targets for s in sequences])
            # A token in a shared prefix is scored once.
            unique, inverse = np.unique(np.stack([sources, targets]), axis=1, return_inverse=True)
            source, target = self.tensor(unique)
            logprobs = head.logprobs(states.index_select(0, source), target, self.runtime.dtype)
            logprobs = logprobs.index_select(0, self.tensor(inverse.ravel()))
            lengths = [len(sequence.scored) for sequence in sequences]
            results.update(zip(sequences, logprobs.split(lengths), strict=True))
        return results

    def pack(self, sequences: Sequence[TokenSequence], layout: Layout) -> PackedRow:
        row = pack(sequences, layout is Layout.TREE)
        return self.vision.add_to_row(row, sequences, self.plan.images) if self.vision else row

    def image_features(self, images: Sequence[PlacedImage]) -> dict[str, Any]:
        """Return the keywords that give these images to the model's forward."""
        if self.vision is None or not images:
            return {}

        @contextmanager
        def autocast() -> Iterator[None]:
            with self.autocast(), reporting_float32():
                yield

        recompute = self.runtime.checkpointing != "off"
        return self.vision.features(
            images, self.image_cache, self.runtime.dtype, autocast, recompute
        )

    def forward_packed(
        self,
        ids: Ints | Tensor,
        positions: Ints | Tensor,
        backend: AttentionBackend,
        needed: Ints | None = None,
        patches: LayerPatches | None = None,
        images: Sequence[PlacedImage] = (),
    ) -> Tensor:
        """Run one packed row. If `needed` is given, only those tokens' outputs must be right."""
        input_ids, features = self.tensor(ids[None]), self.image_features(images)
        subset = None if needed is None or len(needed) == len(ids) else self.tensor(needed)
        attention = partial(use_packed_attention, self.attention_configs)
        paths = MixerPaths(backend.segments, self.plan.carries_state, self.device)
        with self._forward_context(len(ids), attention, subset, patches, paths):
            states = self._forward(
                input_ids=input_ids,
                # With no mask, transformers would infer its own packing from the positions.
                attention_mask=torch.ones_like(input_ids),
                position_ids=self.tensor(positions[..., None, :]),
                attention_backend=backend,
                **features,
            )
        if not backend.calls:
            raise NotSupported("it does not attend through transformers' attention interface")
        return states

    def head(self, temperature: float) -> LMHead:
        """Return the LM head, cast to the run's precision."""
        return self._head(temperature).to(self.runtime.dtype)

    def without_head(self) -> "Runner":
        """Return a runner whose states are the head's input, even if this one's are logits."""
        plan = replace(self.plan, logit_transform=LogitTransform())
        return replace(self, plan=plan, router_losses=None)

    def attention(self, segments: Sequence[Segment]) -> AttentionBackend:
        return self.fused.attention(segments, self.plan.varlen_dtypes, self.plan.fused_layers)

    def layer_patches(self, weight_cache_bytes: int | None = None) -> LayerPatches:
        if not self.plan.fused_layers:
            return LayerPatches()
        return self.fused.layer_patches(self.runtime.dtype, weight_cache_bytes)

    def autocast(self) -> AbstractContextManager[Any]:
        return self.autocaster(self.device, self.runtime.dtype)

    def tensor(self, array: np.ndarray | Tensor) -> Tensor:
        return to_device(array, self.device)

    def _head(self, temperature: float) -> LMHead:
        if self.plan.logit_transform is None:
            return LMHead(None, transform=LogitTransform().with_temperature(temperature))
        linear = self.module.get_output_embeddings()
        transform = self.plan.logit_transform.with_temperature(temperature)
        if is_sharded(linear.weight):  # Under FSDP, any forward gathers the head.
            self._run_one_token()
        return LMHead(
            stored(linear.weight), linear.bias, transform, self.fused.new_empty, self.fused.matmul
        )

    def _forward_groups(
        self, sequences: Sequence[TokenSequence]
    ) -> list[tuple[list[TokenSequence], Layout]]:
        """Group the sequences that can share a forward pass, which is usually all of them."""
        layout = self.plan.layout
        limit = 0 if layout is Layout.SINGLE else self.plan.unbatched_from
        alone = [s for s in sequences if limit is not None and len(s.ids) >= limit]
        if layout not in PACKED_LAYOUTS:
            alone += [s for s in sequences if s.images and s not in alone]
        batched = [s for s in sequences if s not in alone]
        groups = [batched]
        if layout not in PACKED_LAYOUTS:
            # In a padded batch, one custom mask would replace the model's own mask for all rows.
            groups = [[s for s in batched if bool(s.custom_mask) is has] for has in (False, True)]
        return [(group, layout) for group in groups if group] + [([s], Layout.PLAIN) for s in alone]

    def _run_packed(
        self, sequences: Sequence[TokenSequence], layout: Layout
    ) -> tuple[Tensor, list[Ints]]:
        row = self.pack(sequences, layout)
        tails = [
            path[s.logit_positions.min() :] for s, path in zip(sequences, row.paths, strict=True)
        ]
        needed = np.unique(np.concatenate(tails))
        attention = self.attention(row.segments)
        states = self.forward_packed(row.ids, row.positions, attention, needed, images=row.images)
        return states, row.paths

    def _run_padded(self, sequences: Sequence[TokenSequence]) -> tuple[Tensor, list[Ints]]:
        inputs = {name: self.tensor(array) for name, array in pad_batch(sequences).items()}
        inputs |= self._image_inputs(sequences[0])
        self._reset_rope()
        with self._forward_context(inputs["input_ids"].numel()):
            states = self._forward(**inputs)
        width = inputs["input_ids"].shape[1]
        return states, [row * width + np.arange(len(s.ids)) for row, s in enumerate(sequences)]

    def _image_inputs(self, sequence: TokenSequence) -> dict[str, Any]:
        """Return the further keywords for a sequence with images, which runs alone if unpacked."""
        if (vision := self.vision) is None or not sequence.images:
            return {}
        arrays = vision.token_types(sequence.ids[None])
        if vision.has_rope_axes and self.plan.images.encodes_once:
            arrays["position_ids"] = vision.positions(sequence)[:, None]
        inputs = {name: self.tensor(array) for name, array in arrays.items()}
        if self.plan.images.encodes_once:
            return inputs | self.image_features(sequence.images)
        pixels = vision.processor.pixels_together(sequence.images)
        return inputs | {name: values.to(self.device) for name, values in pixels.items()}

    def _reset_rope(self) -> None:
        """Dynamic RoPE keeps the scale of its longest input so far, until it sees a short one."""
        if self.plan.unbatched_from is not None:
            with torch.no_grad():
                self._run_one_token()

    def _run_one_token(self) -> None:
        self.module(input_ids=self.tensor(np.ones((1, 1), np.int64)), use_cache=False)

    @contextmanager
    def _forward_context(
        self,
        num_tokens: int,
        attention: activation_checkpoint.ContextFactory = nullcontext,
        needed: Tensor | None = None,
        patches: LayerPatches | None = None,
        paths: MixerPaths | None = None,
    ) -> Iterator[None]:
        """Set up autocast, attention, fused layers and activation checkpointing for one forward."""
        patches = patches or self.layer_patches()
        mode = self.runtime.checkpointing if torch.is_grad_enabled() else "off"
        keep = self.runtime.token_budget / num_tokens
        recompute = activation_checkpoint.plan_recompute(
            mode, self.layers, keep, patches.mlp_fraction(self.layers)
        )
        forwards, recomputed = patches.forwards(needed, recompute.mlps), [*recompute.layers]
        if torch.is_grad_enabled():  # In any mode, or autograd would save those merged copies.
            experts = activation_checkpoint.adapted_experts(self.layers[len(recomputed) :])
            recomputed += [merging for merging in experts if merging not in forwards]

        @contextmanager
        def patched() -> Iterator[None]:
            with self.autocast(), reporting_float32(), attention(), patch_forwards(forwards):
                yield

        mixers = {
            mixer: partial(paths.forward, mixer, forwards.get(mixer, mixer.forward), patched)
            for mixer in self.mixers
            if paths
        }

        @contextmanager
        def with_mixers() -> Iterator[None]:
            with patched(), patch_forwards(mixers):
                yield

        with with_mixers(), activation_checkpoint.checkpoint_layers(recomputed, with_mixers):
            yield

    def _forward(self, **inputs: Any) -> Tensor:
        """Return `[tokens, hidden]`, or `[tokens, vocab]` if the model applies its own head."""
        outputs = self._head_inputs(inputs)
        if len(outputs) != 1 or outputs[0].shape[:2] != inputs["input_ids"].shape:
            raise NotSupported("it does not give one output per input token")
        return outputs[0].flatten(0, 1)

    def _head_inputs(self, inputs: dict[str, Any]) -> list[Tensor]:
        """Run the model's own forward, but capture its head's input and give the head no tokens."""
        if self.plan.logit_transform is None:
            return [self._call_module(inputs).logits]
        captured: list[Tensor] = []

        def capture(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            captured.append(args[0])
            return args[0][:, :0].detach()

        with self.module.get_output_embeddings().register_forward_pre_hook(capture):
            self._call_module(inputs)
        return captured

    def _call_module(self, inputs: dict[str, Any]) -> Any:
        weight = 0 if self.router_losses is None else self.router_weight
        extras = {"output_router_logits": True} if weight else {}
        extras |= {} if self.layer_outputs is None else {"output_hidden_states": True}
        for layer in self.layers if self.layer_outputs is not None else ():
            _record_after_other_hooks(layer)
        output = self.module(**inputs, use_cache=False, **extras)
        loss = getattr(output, "aux_loss", None)
        if weight and self.router_losses is not None and isinstance(loss, Tensor):
            self.router_losses.append(weight * loss.float())
        if self.layer_outputs is not None:
            layers = getattr(output, "hidden_states", None)
            if not layers or any(x.shape[:-1] != inputs["input_ids"].shape for x in layers):
                kind = self.module.config.model_type
                raise UsageError(f"{kind} does not give one state per layer and token.")
            self.layer_outputs[:] = [states.flatten(0, 1) for states in layers]
        return output


class CustomModelRunner(Runner):
    """Holds a model of a class that the objective chose, and runs itself through `Model.module`."""


def _record_after_other_hooks(layer: nn.Module) -> None:
    """transformers records a layer's output in a hook, which would miss a later hook's change."""
    hooks: Any = layer._forward_hooks
    for key in [key for key, hook in hooks.items() if is_output_recorder(hook)]:
        hooks.move_to_end(key)


def _router_loss_weight(config: Any) -> float:
    config = config.get_text_config()
    has_router = hasattr(config, "output_router_logits")
    is_dense = 0 in (getattr(config, name, None) for name in ("num_local_experts", "num_experts"))
    weight = getattr(config, "router_aux_loss_coef", 0) or 0
    return float(weight) if has_router and not is_dense else 0.0


def pad_batch(sequences: Sequence[TokenSequence]) -> dict[str, np.ndarray]:
    """Pad on the right, where padding shifts no position and enters no recurrent state."""
    lengths = np.array([len(sequence.ids) for sequence in sequences])
    width = int(lengths.max())

    def stack(rows: list[Ints]) -> np.ndarray:
        return np.stack([np.pad(row, (0, width - len(row)), mode="edge") for row in rows])

    ids = stack([sequence.ids for sequence in sequences])
    custom_masks = [sequence.custom_mask for sequence in sequences if sequence.custom_mask]
    if not custom_masks:
        mask = (np.arange(width) < lengths[:, None]).astype(np.int64)
        return {"input_ids": ids, "attention_mask": mask}
    allowed = np.tile(np.eye(width, dtype=bool), (len(custom_masks), 1, 1, 1))
    for row, (custom, length) in enumerate(zip(custom_masks, lengths, strict=True)):
        allowed[row, 0, :length, :length] = custom.sees
    return {
        "input_ids": ids,
        "attention_mask": np.where(allowed, np.float32(0), np.finfo(np.float32).min),
        "position_ids": stack([custom.positions for custom in custom_masks]),
    }
