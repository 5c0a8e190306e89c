"""Find a vision-language model's processor, and the chat template that is kept with it."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import transformers

from objectives_core.data.images.files import ImageSetupError
from objectives_core.data.images.processor import ImageProcessor
from objectives_core.errors import UsageError
from objectives_core.models.hub import UntrustedCodeError, reading
from objectives_core.models.source import ModelSource


def image_token_id(config: Any) -> int | None:
    """Return the id that an image's features replace, or None if the model has no vision tower."""
    has_tower = getattr(config, "vision_config", None) is not None
    return getattr(config, "image_token_id", None) if has_tower else None


def is_processor(value: Any) -> bool:
    return hasattr(value, "image_processor") and hasattr(value, "tokenizer")


def as_tokenizer(value: Any) -> Any:
    """Return a processor's tokenizer with the processor's chat template; anything else as it is."""
    return _with_template(value.tokenizer, value.chat_template) if is_processor(value) else value


def with_processor_template(tokenizer: Any, name: str, commit: str | None) -> Any:
    """A tokenizer's own template may be missing, or be that of the text-only model."""
    with reading(f"The processor of {name}", "cannot be read"):
        return _with_template(tokenizer, _saved_config(name, commit).get("chat_template"))


def find_processor(
    model: ModelSource, tokenizer: Any, given: Any, options: Mapping[str, Any]
) -> ImageProcessor | None:
    """Return None for a text-only model. `given` is --tokenizer, which may be a processor."""
    if (token := image_token_id(model.config)) is None:
        if options:
            raise UsageError(f"--processor-option has no effect: {model.label} reads only text.")
        return None
    passed = next(filter(is_processor, (given, model.tokenizer)), None)
    load = partial(_load, model, tokenizer) if passed is None else lambda: passed
    return ImageProcessor(load, tokenizer, token, options)


def check_same_pixels(
    model: ModelSource,
    role: str,
    policy: ModelSource,
    processor: ImageProcessor,
    warn: Callable[[str], None],
) -> None:
    """Every model gets the pixels of the run's processor, so refuse one that expects others."""

    def settings(source: ModelSource, options: Mapping[str, Any]) -> dict[str, Any]:
        found = find_processor(source, processor.hf.tokenizer, None, options)
        assert found is not None
        return found.settings

    used = processor.settings
    try:
        own = settings(model, {})
    except ImageSetupError as error:
        return warn(f"The {role} gets the policy's pixels, unchecked. {error}")
    with suppress(ImageSetupError):  # Another kind of processor may lack an option.
        own = settings(model, processor.options) if processor.options else own
    with suppress(ImageSetupError):  # A processor that the caller passed stands in for both.
        if own != used and own == settings(replace(policy, tokenizer=None), processor.options):
            return None
    if names := [name for name in used | own if own.get(name) != used.get(name)]:
        differences = "; ".join(f"{n} is {own.get(n)}, not {used.get(n)}" for n in names[:3])
        raise ImageSetupError(
            f"The {role}, {model.label}, would get the policy's pixels, but its image processor "
            f"differs: {differences}. Use a model with the policy's processor, or give both the "
            "same value with --processor-option."
        )
    return None


def load_processor(
    name: str, tokenizer: Any, commit: str | None = None, trust: bool = False
) -> Any:
    """Load a processor without its video part, which would need torchvision."""
    return transformers.AutoProcessor.from_pretrained(
        name,
        revision=commit,
        trust_remote_code=trust,
        tokenizer=copy.deepcopy(tokenizer),  # Some processors add special tokens to it.
        video_processor=unused_video_processor(_saved_config(name, commit).get("video_processor")),
    )


def unused_video_processor(config: Any = None) -> Any:
    """Return a stand-in that is saved as `config`, so that a processor keeps its video settings."""
    from transformers.processing_utils import transformers_module
    from transformers.video_processing_utils import VideoProcessorMixin

    # A processor looks this class up to check its arguments. It needs no torchvision, but
    # transformers exports it only if that is installed.
    transformers_module.VideoProcessorMixin = VideoProcessorMixin

    class UnusedVideoProcessor(VideoProcessorMixin):  # type: ignore[misc]
        num_frames = fps = None

        def to_dict(self) -> Any:
            return config

        def __repr__(self) -> str:
            return "unused"

    return UnusedVideoProcessor()


def _load(model: ModelSource, tokenizer: Any) -> Any:
    problem = f"{model.label} has no image processor."
    for name, commit in ((model.name, model.own_commit), (model.adapter_base, model.commit)):
        try:
            with reading(f"The processor of {name}", "did not load"):
                found = name and load_processor(name, tokenizer, commit, model.trust_remote_code)
        except UntrustedCodeError as error:
            raise ImageSetupError(str(error)) from error
        except UsageError as error:
            found, problem = None, str(error)
        if is_processor(found):
            return found
    raise ImageSetupError(f"{problem} Save one in its folder, or in Python pass it as `tokenizer`.")


def _saved_config(name: str, commit: str | None) -> dict[str, Any]:
    return dict(transformers.ProcessorMixin.get_processor_dict(name, revision=commit)[0])


def _with_template(tokenizer: Any, template: Any) -> Any:
    if template and template != tokenizer.chat_template:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = template
    return tokenizer
