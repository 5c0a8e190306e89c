"""Small helpers for transformers and peft models, and for hub names."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any


def could_be_hub_name(name: str) -> bool:
    """Whether `name` has the form NAME or OWNER/NAME."""
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) is not None


def is_tokenizer(value: Any) -> bool:
    """Whether it is a tokenizer, or a processor that holds one."""
    return hasattr(getattr(value, "tokenizer", value), "get_vocab")


def is_peft_model(module: Any) -> bool:
    # Not isinstance: `preview` loads no weights, and should not wait for peft's import.
    return hasattr(module, "get_base_model")


def unwrap_peft(module: Any) -> Any:
    return module.get_base_model() if is_peft_model(module) else module


def adapter_parameters(module: Any) -> set[Any]:
    """Return the parameters that peft added, trainable or not, with its `modules_to_save`."""
    parts = (
        attrgetter(name)(layer)
        for layer in module.modules()
        for name in getattr(type(layer), "adapter_layer_names", ())
    )
    return {p for part in parts if hasattr(part, "parameters") for p in part.parameters()}


def is_output_recorder(hook: Any) -> bool:
    """Whether it is a hook for `output_hidden_states`. transformers leaves those in place."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def checkpointable_layers(module: Any) -> list[Any]:
    from transformers.modeling_layers import GradientCheckpointingLayer  # Slow to import.

    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return [layer for child in module.children() for layer in checkpointable_layers(child)]


def decoder_layers(module: Any) -> list[Any]:
    """Return the language model's blocks: the unit of activation checkpointing and of FSDP."""
    tower = type(getattr(getattr(module, "config", None), "vision_config", None) or object())
    towers = (part for part in module.modules() if type(getattr(part, "config", None)) is tower)
    in_towers = {layer for part in towers for layer in checkpointable_layers(part)}
    return [layer for layer in checkpointable_layers(module) if layer not in in_towers]


def non_text_parts(module: Any) -> list[str]:
    """Name a multimodal model's towers and projectors: all that is beside its language model."""
    text_config = module.config.get_text_config()
    if text_config is module.config:
        return []
    parts = dict(module.named_modules())
    models = (name for name, part in parts.items() if hasattr(part, "get_input_embeddings"))
    decoder = next(
        (
            name
            for name in models
            if type(getattr(parts[name], "config", None)) is type(text_config)
        ),
        "",
    )
    parent = decoder.rpartition(".")[0]
    beside = (name for name in parts if name and name.rpartition(".")[0] == parent)
    return [name for name in beside if decoder and name != decoder]


def attention_configs(module: Any) -> list[Any]:
    """Return every config that selects the attention implementation of some submodule."""
    configs = (getattr(submodule, "config", None) for submodule in module.modules())
    return list({id(c): c for c in configs if hasattr(c, "_attn_implementation_internal")}.values())


@contextmanager
def use_attention(configs: Sequence[Any], implementations: Sequence[Any]) -> Iterator[None]:
    """Switch a model's attention implementation for the length of the block."""

    def switch(to: Sequence[Any]) -> None:
        for config, implementation in zip(configs, to, strict=True):
            config._attn_implementation_internal = implementation

    before = [config._attn_implementation_internal for config in configs]
    switch(implementations)
    try:
        yield
    finally:
        switch(before)
