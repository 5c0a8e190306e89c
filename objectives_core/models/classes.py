"""Choose the transformers class that a checkpoint is loaded with."""

from functools import cache
from typing import Any

import transformers
from peft import load_peft_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING as TEXT_MODELS,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING as VISION_MODELS,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as CLASSIFIERS,
)
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.modeling_layers import GenericForSequenceClassification

from objectives_core.errors import UsageError
from objectives_core.models.source import ModelSource


def language_model_class(source: ModelSource) -> Any:
    """Some checkpoints load with their vision tower or without, and the layers' names differ."""
    kind, with_tower = type(source.config), source.needs.images
    if source.needs.model_class is not None:
        return source.needs.model_class
    if kind not in VISION_MODELS:
        is_own_code = "AutoModelForImageTextToText" in (
            getattr(source.config, "auto_map", None) or ()
        )
        with_tower = is_own_code and with_tower
    elif kind not in TEXT_MODELS:
        with_tower = True
    elif source.adapter_base is not None and TEXT_MODELS[kind] is not VISION_MODELS[kind]:
        names = load_peft_weights(source.name, "cpu", **source.adapter_hub_options)
        with_tower = any(".language_model." in name for name in names)
        if source.needs.images and not with_tower:
            raise UsageError(
                f"The adapter {source.label} is for the language model alone, so it cannot be "
                "given images. Start from its base model."
            )
    return (
        transformers.AutoModelForImageTextToText
        if with_tower
        else transformers.AutoModelForCausalLM
    )


def classifier_class(config: Any) -> Any:
    """Return transformers' sequence classifier, or the like of it for a vision-language model."""
    kind = type(config)
    if "AutoModelForSequenceClassification" in (getattr(config, "auto_map", None) or ()):
        return transformers.AutoModelForSequenceClassification  # It decides on the model's code.
    return CLASSIFIERS[kind] if kind in CLASSIFIERS else _with_score_head(VISION_MODELS[kind])


@cache
def _with_score_head(model_class: type) -> type:
    base = next(cls for cls in model_class.__mro__[1:] if cls.__name__.endswith("PreTrainedModel"))
    name = base.__name__.replace("PreTrainedModel", "ForSequenceClassification")
    if renames := get_checkpoint_conversion_mapping(model_class.__name__):
        register_checkpoint_conversion_mapping(name, renames, overwrite=True)  # Older key names.
    return type(name, (GenericForSequenceClassification, base), {"__module__": base.__module__})
