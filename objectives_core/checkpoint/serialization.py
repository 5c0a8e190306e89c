"""Serialise an objective's `state` or a prepared batch as JSON and safetensors, with no pickle."""

import dataclasses
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from objectives_core.contract.images import ImageToken, PlacedImage
from objectives_core.contract.numbers import PaddedNumbers, padded_numbers
from objectives_core.contract.pattern import CustomAttentionMask
from objectives_core.contract.rollout import Episode, Rollout
from objectives_core.contract.schema import Schema
from objectives_core.contract.tokens import (
    SampledIds,
    Tokens,
    TokenSequence,
    rows_of,
    shape_of,
    with_shape,
)
from objectives_core.errors import UsageError, as_usage_error

# Format 1 lacks the kinds "field", "array" and "batch", and has "tokens" for a field.
# Format 2 lacks "sampled" and "image", and a sequence has no images, row or rollout.
FORMAT_VERSION = 3


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A deep copy of a value on the CPU: its JSON structure in `shape`, and its tensors."""

    shape: Any
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, value: Any, what: str) -> "Snapshot":
        """Copy `value`, or raise a UsageError that names `what` if it cannot be serialised."""
        tensors: dict[str, Tensor] = {}
        return cls(_encode(value, tensors, what), tensors)

    def values(self, device: torch.device) -> Any:
        return _decode(self.shape, self.tensors, device)

    def save(self, folder: Path, name: str) -> None:
        save_file(self.tensors, folder / f"{name}.safetensors")
        text = json.dumps({"format": FORMAT_VERSION, "state": self.shape})
        (folder / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def load_values(folder: Path, name: str, device: torch.device) -> Any:
    path = folder / f"{name}.json"
    damage = (OSError, ValueError, KeyError, TypeError, SafetensorError)
    with as_usage_error(f"{path} cannot be read", *damage):
        saved = json.loads(path.read_text(encoding="utf-8"))
        if saved["format"] > FORMAT_VERSION:
            raise ValueError("a newer objectives-core wrote it")
        return _decode(saved["state"], load_file(path.with_suffix(".safetensors")), device)


def save_state(state: dict[str, Any], folder: Path) -> None:
    if state:
        Snapshot.of(state, "state").save(folder, "state")


def load_state(folder: Path, device: torch.device) -> dict[str, Any]:
    return dict(load_values(folder, "state", device)) if (folder / "state.json").is_file() else {}


def _encode(value: Any, tensors: dict[str, Tensor], where: str) -> Any:
    """Encode JSON scalars as they are and the rest as `{kind: contents}`, filling `tensors`."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, ImageToken):
        return {"image": [int(value), vars(value.image)]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) is dict:
        pairs = ((key, item, f"{where}[{key!r}]") for key, item in value.items())
        return {"dict": [[_encode(k, tensors, at), _encode(v, tensors, at)] for k, v, at in pairs]}
    if isinstance(value, SampledIds):
        return {"sampled": _encode((list(value), _sequence_arrays(value.source)), tensors, where)}
    if type(value) in (list, tuple):
        items = [_encode(item, tensors, f"{where}[{n}]") for n, item in enumerate(value)]
        return {type(value).__name__: items}
    if isinstance(value, PaddedNumbers):
        return {"numbers": _encode((value.as_subclass(Tensor), value.lengths), tensors, where)}
    if isinstance(value, Tensor) and not value.requires_grad:
        name = str(len(tensors))
        tensors[name] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {"tensor": [name, value.device.type == "cpu"]}
    if isinstance(value, np.ndarray) and value.dtype.kind in "bif":
        return {"array": _encode(torch.from_numpy(value.copy()), tensors, where)}
    if isinstance(value, Tokens):
        rows = [[_sequence_arrays(sequence) for sequence in row] for row in rows_of(value)]
        return {"field": _encode((rows, shape_of(value)), tensors, where)}
    if isinstance(value, Schema):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"batch": [_qualified_name(type(value)), _encode(fields, tensors, where)]}
    raise UsageError(
        f"{where} holds a {type(value).__name__} that cannot be saved. Keep to numbers, text, "
        "detached tensors, arrays and Tokens, in dicts, lists and tuples."
    )


def _sequence_arrays(sequence: TokenSequence) -> list[Any]:
    custom_mask = sequence.custom_mask
    pattern = [custom_mask.positions, custom_mask.sees, custom_mask.targets] if custom_mask else []
    extras: dict[str, Any] = {"row": sequence.row} if sequence.row is not None else {}
    if sequence.images:
        extras["images"] = list(map(vars, sequence.images))
    if rollout := sequence.rollout:
        episode = rollout.episode and rollout.episode.__getstate__()
        extras["rollout"] = vars(rollout) | {"episode": episode}
    return [sequence.ids, sequence.scored, *pattern, *[extras] * bool(extras)]


def _decode(value: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, contents),) = value.items()
    decode = partial(_decode, tensors=tensors, device=device)
    match kind:
        case "tensor":
            name, on_cpu = contents
            return tensors[name].to("cpu" if on_cpu else device, copy=True)
        case "numbers":
            return padded_numbers(*decode(contents))
        case "array":
            return decode(contents).numpy()
        case "field":
            rows, shape = decode(contents)
            sequences = tuple(tuple(_to_sequence(*arrays) for arrays in row) for row in rows)
            return with_shape(sequences, shape, device)
        case "image":
            return ImageToken.of(contents[0], PlacedImage(**contents[1]))
        case "sampled":
            ids, arrays = decode(contents)
            return SampledIds(_to_sequence(*arrays), ids)
        case "tokens":
            rows = decode(contents)
            flags = [np.isin(np.arange(len(ids)), scored).tolist() for ids, scored in rows]
            return Tokens([ids.tolist() for ids, _ in rows], flags, device=device)
        case "batch":
            fields = decode(contents[1])
            return _find_schema(contents[0], list(fields))(**fields)
        case "dict":
            return {decode(key): decode(item) for key, item in contents}
    return {"list": list, "tuple": tuple}[kind](map(decode, contents))


def _to_sequence(ids: Any, scored: Any, *rest: Any) -> TokenSequence:
    *pattern, extras = rest if rest and isinstance(rest[-1], dict) else (*rest, {})
    images = tuple(PlacedImage(**image) for image in extras.get("images", ()))
    if rollout := extras.get("rollout"):
        episode = rollout["episode"] and Episode(**rollout["episode"])
        rollout = Rollout(**rollout | {"episode": episode})
    custom_mask = CustomAttentionMask(*pattern) if pattern else None
    return TokenSequence(ids, scored, custom_mask, images, extras.get("row"), rollout)


def _qualified_name(schema: type) -> str:
    return f"{schema.__module__}:{schema.__qualname__}"


def _find_schema(name: str, fields: list[str]) -> type[Schema]:
    """Find a `Schema` subclass that is already defined. A saved name never causes an import."""

    def descendants(cls: type[Schema]) -> Iterator[type[Schema]]:
        for child in reversed(cls.__subclasses__()):
            yield child
            yield from descendants(child)

    for schema in descendants(Schema):
        schema_fields = [field.name for field in dataclasses.fields(schema)]
        if _qualified_name(schema) == name and schema_fields == fields:
            return schema
    raise ValueError(f"its batch is a {name}, which the objective does not define")
