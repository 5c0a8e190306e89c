"""Hand a loaded model to FSDP2. Its matrices are sharded.

Norms, biases, score heads and vision towers stay whole.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from objectives_core.distributed.fsdp import FSDP
from objectives_core.errors import UsageError
from objectives_core.hf_utils import decoder_layers, non_text_parts, unwrap_peft
from objectives_core.models import compact, heap
from objectives_core.models.compact import CompactWeight, storage_dtype, stored
from objectives_core.models.freezing import tower_parameters
from objectives_core.models.storage import is_matrix, parameters_by_layer

Slot = tuple[nn.Module, str]


def shard_models(modules: Sequence[Any], fsdp: FSDP, dtype: torch.dtype) -> None:
    """Shard in place. Models that share a weight, as LoRA's reference does, share its shards.

    A matrix is gathered in its storage dtype, or in bf16 if `dtype`, that of the matmuls, is.
    """
    by_memory: dict[int, Any] = {}
    plans = []
    for module in modules:
        backbone, head = _backbone(module), module.get_output_embeddings()
        parts = [backbone] if head is None else [backbone, head]
        shards = {slot: _shard_of(slot, fsdp, by_memory) for slot in _matrix_slots(parts)}
        plans.append((module, backbone, head, shards))
    for module, backbone, head, shards in plans:
        _keep_the_rest_whole(module, shards)
        # A multimodal model looks up the embeddings itself, before it calls its language model.
        is_multimodal = bool(non_text_parts(base := unwrap_peft(module)))
        root = base.base_model if is_multimodal else backbone
        _fully_shard(root, decoder_layers(backbone), head, shards, fsdp, dtype)
        if any(weight.requires_grad for weight in tower_parameters(base).values()):
            _ignore_images_in_backward(root)
        fsdp.add(root, head)
        for model in module.modules():
            if isinstance(model, PreTrainedModel):
                compact.report_float32_in_forward(model)


def _backbone(module: Any) -> Any:
    """Find the innermost model that has both the token embeddings and decoder layers."""
    embeddings = unwrap_peft(module).get_input_embeddings()
    candidates = [
        submodule
        for submodule in module.modules()
        if isinstance(submodule, PreTrainedModel)
        and any(inner is embeddings for inner in submodule.modules())
        and decoder_layers(submodule)
    ]
    if not candidates:
        raise UsageError(f"{type(module).__name__} has no layers to shard. Use --parallel ddp.")
    return candidates[-1]


def shard_if_possible(classifier: Any, fsdp: FSDP) -> None:
    """Shard a reward model. One with no list of layers is a small encoder, and stays whole."""
    if decoder_layers(classifier):
        shard_models([classifier], fsdp, torch.float32)
    else:
        _keep_the_rest_whole(classifier, {})


def _matrix_slots(parts: Sequence[nn.Module]) -> Iterator[Slot]:
    for part in parts:
        for layer, name, parameter in parameters_by_layer(part):
            if is_matrix(layer, parameter):
                yield layer, name


def _shard_of(slot: Slot, fsdp: FSDP, by_memory: dict[int, Any]) -> Any:
    weight = getattr(*slot)
    if getattr(weight, "shard", None) is not None:
        return weight.shard
    if weight.data_ptr() not in by_memory:
        by_memory[weight.data_ptr()] = fsdp.shard(stored(weight).detach())
    return by_memory[weight.data_ptr()]


def _keep_the_rest_whole(module: nn.Module, shards: dict[Slot, Any]) -> None:
    for layer, name, weight in parameters_by_layer(module):
        if (layer, name) not in shards and getattr(weight, "shard", None) is not None:
            setattr(
                layer, name, CompactWeight.of(stored(weight)).requires_grad_(weight.requires_grad)
            )


def _fully_shard(
    backbone: Any,
    layers: Sequence[Any],
    head: Any,
    shards: dict[Slot, Any],
    fsdp: FSDP,
    dtype: torch.dtype,
) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

    # FSDP shards weights on the meta device, and then adopts the shards that were loaded.
    _replace(
        {slot: torch.empty(x.shape, dtype=x.dtype, device="meta") for slot, x in shards.items()}
    )
    param_dtype = None if dtype == torch.float32 else dtype
    policy = MixedPrecisionPolicy(param_dtype, torch.float32, cast_forward_inputs=False)
    # The chunked head runs after the model's forward. So it joins the backbone's FSDP unit, with
    # the embeddings that it may be tied to, and that unit stays gathered until backward.
    backbone._modules["_head"] = head
    whole = set(backbone.parameters()) - {getattr(*slot) for slot in shards}
    for unit in (*layers, backbone):
        options = {"reshard_after_forward": unit is not backbone, "ignored_params": whole}
        fully_shard(unit, mesh=fsdp.mesh, mp_policy=policy, **options)  # type: ignore[call-overload]
        # Sum, do not average: each rank's loss is already divided by the whole batch's count.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        slots = [slot for slot in _matrix_slots([unit]) if slot in shards]
        unit.register_forward_pre_hook(partial(_mark_gathered, slots))
        if fsdp.mesh.device_type == "cpu":
            unit.register_forward_hook(_trim_heap)
    del backbone._modules["_head"]
    _replace(shards)
    # fully_shard changed the class, by which transformers finds the router logits to record.
    _CAN_RECORD_REGISTRY[backbone] = backbone._can_record_outputs


def _ignore_images_in_backward(root: Any) -> None:
    """Have a rank with images, whose features need a gradient, run the collectives of one without.

    FSDP times its collectives by hooks on those inputs and outputs of a unit that need gradients.
    """

    def hide(_: nn.Module, args: Any, inputs: dict[str, Any]) -> Any:
        return args, {"hidden": SimpleNamespace(**inputs)}

    def show(_: nn.Module, args: Any, inputs: dict[str, Any]) -> Any:
        return args, vars(inputs["hidden"])

    def drop_features(_: nn.Module, __: Any, output: Any) -> Any:
        return type(output)(**{k: v for k, v in output.items() if not k.startswith("image_")})

    def need_gradient(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
        return output.requires_grad_() if torch.is_grad_enabled() else output

    root.register_forward_pre_hook(hide, with_kwargs=True, prepend=True)
    root.register_forward_pre_hook(show, with_kwargs=True)
    root.register_forward_hook(drop_features, prepend=True)
    root.get_input_embeddings().register_forward_hook(need_gradient)


def _replace(values: dict[Slot, Any]) -> None:
    """Give each slot a new parameter. Tied slots get the same one."""
    old = {slot: getattr(*slot) for slot in values}
    new = {p: nn.Parameter(values[slot], p.requires_grad) for slot, p in old.items()}
    for (layer, name), parameter in old.items():
        layer._parameters[name] = new[parameter]


def _mark_gathered(slots: Sequence[Slot], *_: Any) -> None:
    for layer, name in slots:
        weight = getattr(layer, name)
        if type(weight) is nn.Parameter and storage_dtype(weight) != torch.float32:
            weight.__class__ = CompactWeight


def _trim_heap(_: nn.Module, __: Any, output: Any) -> None:
    """Each layer's gathered weights and whole gradients leave gaps, in forward and in backward."""
    heap.trim_at_peak()
    states = output if isinstance(output, torch.Tensor) else output[0]
    if states.requires_grad:
        states.register_hook(lambda _: heap.trim_at_peak())
