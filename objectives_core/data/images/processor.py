"""The model's own processor, which turns an image into tokens and into the tower's inputs."""

import copy
import hashlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub.dataclasses import validate_typed_dict
from torch import Tensor

from objectives_core.contract.images import PlacedImage
from objectives_core.data.chat_template import ChatTemplate
from objectives_core.data.images import files
from objectives_core.data.images.files import ImageFile, ImageSetupError
from objectives_core.errors import TrainingError, one_line, suggest

_TEXT_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_OFFSETS = "text_replacement_offsets"
_SIZES_KEPT = 16_384


@dataclass(frozen=True)
class Expansion:
    """The text that the processor writes in place of one image's placeholder."""

    text: str
    count: int  # How many image tokens it holds.


class ImageProcessor:
    """Wraps a transformers processor, which `load` is asked for only when an image is met."""

    def __init__(
        self,
        load: Callable[[], Any],
        tokenizer: Any,
        image_token_id: int,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._load, self._tokenizer = load, tokenizer
        self.image_token_id, self.options = image_token_id, dict(options or {})
        self._wrappers: dict[int, tuple[int, int]] = {}  # By the length of an image's span.
        self.expansion = lru_cache(_SIZES_KEPT)(self._expansion)

    @cached_property
    def hf(self) -> Any:
        """The transformers processor, with the run's tokenizer and --processor-option."""
        files.require_pillow()
        hf = copy.copy(self._load())
        hf.tokenizer, hf.chat_template = self._tokenizer, self._tokenizer.chat_template
        own = hf.image_processor
        known = own.valid_kwargs.__annotations__
        for name in sorted(self.options.keys() - known.keys()):
            raise ImageSetupError(
                f"--processor-option: {type(own).__name__} has no '{name}'. {suggest(name, known)}"
            )
        if not getattr(hf, "image_token", None):
            raise ImageSetupError(_unsupported(hf))
        try:
            if self.options:
                validate_typed_dict(own.valid_kwargs, self.options)
                hf.image_processor = type(own).from_dict(own.to_dict(), **self.options)
                # Some processors have defaults of their own, which override the image processor's.
                defaults = getattr(hf, "images_kwargs", {})
                hf.images_kwargs = {k: self.options.get(k, v) for k, v in defaults.items()}
        except Exception as error:
            raise ImageSetupError(
                f"--processor-option: {' '.join(str(error).split()):.300}"
            ) from error
        return hf

    @cached_property
    def identity(self) -> str:
        """A digest of all that decides an image's tokens and pixels, for the keys of caches."""
        hf = self.hf
        config = {key: v for key, v in hf.to_dict().items() if key != "video_processor"}
        parts = [type(hf.image_processor).__name__, config, self.options, self.image_token_id]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()

    @property
    def settings(self) -> dict[str, Any]:
        """What decides an image's pixels and their tokens, however the processor was saved."""
        own = self.hf.image_processor
        saved = json.loads(own.to_json_string())
        names = ["image_processor_type", *own.valid_kwargs.__annotations__]
        outer = {k: v for k, v in self.hf.to_dict().items() if "processor" not in k}
        return outer | {name: saved.get(name) for name in names}

    @property
    def placeholder(self) -> str:
        """The token that stands for a whole image, until the processor expands it."""
        return str(self.hf.image_token)

    @cached_property
    def template_slot(self) -> str | None:
        """What the chat template writes for an image part, or None if it knows no such parts."""
        return ChatTemplate(self._tokenizer).image_slot(self.placeholder)

    @property
    def slot(self) -> str:
        """The placeholder, with any wrappers that the chat template adds."""
        return self.template_slot or self.placeholder

    def pixels(self, image: PlacedImage) -> dict[str, Tensor]:
        """Return the tower's inputs for one image, each with the processor's own leading axes."""
        output = self._run(files.open_image(image.path, image.digest))
        at = np.flatnonzero(output["input_ids"][0].numpy() == self.image_token_id)
        if at[-1] + 1 - at[0] != image.end - image.start:
            raise TrainingError(
                f"The processor gives {image.path} other tokens than it gave an image of that "
                "size when the data was read. Switch off its random or adaptive cropping."
            )
        return {name: v for name, v in output.items() if name not in (*_TEXT_OUTPUTS, _OFFSETS)}

    def together(self, images: Sequence[PlacedImage | ImageFile], text: str) -> dict[str, Tensor]:
        """Return all that the processor gives for a text with these images."""
        opened = [files.open_image(image.path, image.digest) for image in images]
        return dict(self.hf(images=[opened], text=[text], return_tensors="pt"))

    def pixels_together(self, images: Sequence[PlacedImage]) -> dict[str, Tensor]:
        output = self.together(images, self.placeholder * len(images))
        return {name: values for name, values in output.items() if name not in _TEXT_OUTPUTS}

    def noise(self, folder: Path, size: tuple[int, int]) -> ImageFile:
        """Write an image of noise in `folder`, for the self-check."""
        from PIL import Image

        noise = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
        data, path = files.as_png(Image.fromarray(noise)), folder / f"{size[0]}x{size[1]}.png"
        path.write_bytes(data)
        return ImageFile(str(path), files.digest_of_bytes(data), size)

    def place(self, ids: Sequence[int], images: Sequence[ImageFile]) -> tuple[PlacedImage, ...]:
        """Locate each image among the image tokens of `ids`."""
        at, placed = np.flatnonzero(np.asarray(ids) == self.image_token_id), []
        counts = [self.expansion(image.size).count for image in images]
        if len(at) != sum(counts):
            raise ValueError(self.stray_token_message)
        for image, count, end in zip(images, counts, np.cumsum(counts), strict=True):
            first, last = int(at[end - count]), int(at[end - 1])
            placed.append(PlacedImage(image.path, image.digest, first, last + 1))
        return tuple(placed)

    def wrappers(self, image: PlacedImage) -> tuple[int, int]:
        """Count the tokens that stand for an image before its `start`, and after its `end`."""
        return self._wrappers[image.end - image.start]

    @property
    def stray_token_message(self) -> str:
        token = self._tokenizer.convert_ids_to_tokens(self.image_token_id)
        return f"it has the model's image token {token} with no image for it; add one, or remove it"

    def save(self, folder: Path) -> None:
        self.hf.save_pretrained(str(folder))

    def _expansion(self, size: tuple[int, int]) -> Expansion:
        """An image's tokens follow from its size, so a blank one stands in for all of that size."""
        hf = self.hf
        from PIL import Image

        try:
            output = self._run(Image.new("RGB", size))
        except Exception as error:
            raise ValueError(
                f"the processor failed on an image of {size[0]}x{size[1]} pixels: {one_line(error)}"
            ) from error
        ids = output["input_ids"][0].tolist()
        text = "".join(found["replacement"] for found in output.get(_OFFSETS, [[]])[0])
        # Rows are tokenised here, to find their turns, which is exact only if the two agree.
        if self._encode(text) != ids or self.image_token_id not in ids:
            raise ImageSetupError(_unsupported(hf))
        wrapped = np.array(self._encode(self.slot.replace(self.placeholder, text)))
        at = np.flatnonzero(wrapped == self.image_token_id).tolist()
        self._wrappers[at[-1] + 1 - at[0]] = at[0], len(wrapped) - 1 - at[-1]
        return Expansion(sys.intern(text), len(at))

    def _run(self, image: Any) -> Any:
        options = {"add_special_tokens": False, f"return_{_OFFSETS}": True, "return_tensors": "pt"}
        return self.hf(images=[[image]], text=[self.placeholder], **options)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _unsupported(hf: Any) -> str:
    return (
        f"{type(hf).__name__} does not turn a placeholder in the text into the model's image "
        "tokens, so this model cannot be given images. Check that the tokenizer is its own."
    )
