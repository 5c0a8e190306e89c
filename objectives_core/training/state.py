"""An objective's `state` on disk: its shape as JSON, and its tensors as safetensors."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from objectives_core.contract.tokens import Tokens, sequences_of
from objectives_core.errors import UsageError, one_line

FORMAT_VERSION = 1
_SHAPE, _TENSORS = "state.json", "state.safetensors"


def check_state(state: dict[str, Any]) -> None:
    """Refuse now what could not be saved later."""
    _encode(state, {}, "state")


def save_state(state: dict[str, Any], folder: Path) -> None:
    if not state:
        return
    tensors: dict[str, Tensor] = {}
    shape = {"format": FORMAT_VERSION, "state": _encode(state, tensors, "state")}
    copies = {k: t.cpu().clone(memory_format=torch.contiguous_format) for k, t in tensors.items()}
    save_file(copies, folder / _TENSORS)
    (folder / _SHAPE).write_text(json.dumps(shape) + "\n", encoding="utf-8")


def load_state(folder: Path, device: torch.device) -> dict[str, Any]:
    if not (folder / _SHAPE).is_file():
        return {}
    try:
        shape = json.loads((folder / _SHAPE).read_text(encoding="utf-8"))
        if shape["format"] > FORMAT_VERSION:
            raise ValueError("a newer objectives-core wrote it")
        return dict(_decode(shape["state"], load_file(folder / _TENSORS), device))
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise UsageError(f"{folder / _SHAPE} cannot be read: {one_line(error)}.") from error


def _encode(value: Any, tensors: dict[str, Tensor], where: str) -> Any:
    """A number, text or None as it is; anything else as `{its kind: its contents}`."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) is dict:
        pairs = ((key, item, f"{where}[{key!r}]") for key, item in value.items())
        return {"dict": [[_encode(k, tensors, at), _encode(v, tensors, at)] for k, v, at in pairs]}
    if type(value) in (list, tuple):
        items = [_encode(item, tensors, f"{where}[{n}]") for n, item in enumerate(value)]
        return {type(value).__name__: items}
    if isinstance(value, Tensor) and not value.requires_grad:
        tensors[name := str(len(tensors))] = value
        return {"tensor": [name, value.device.type == "cpu"]}
    if isinstance(value, Tokens) and value.lengths.ndim == 1:
        sequences = sequences_of(value)
        if not any(sequence.wiring for sequence in sequences):
            rows = [(torch.from_numpy(s.ids), torch.from_numpy(s.scored)) for s in sequences]
            return {"tokens": _encode(rows, tensors, where)}
    raise UsageError(
        f"{where} holds a {type(value).__name__} that cannot be saved. Keep to numbers, text, "
        "detached tensors and Tokens of one sequence per row, in dicts, lists and tuples."
    )


def _decode(value: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, contents),) = value.items()
    if kind == "tensor":
        name, on_cpu = contents
        return tensors[name] if on_cpu else tensors[name].to(device)
    if kind == "tokens":
        rows = _decode(contents, tensors, device)
        flags = [np.isin(np.arange(len(ids)), scored).tolist() for ids, scored in rows]
        return Tokens([ids.tolist() for ids, _ in rows], flags, device=device)
    if kind == "dict":
        return {_decode(k, tensors, device): _decode(v, tensors, device) for k, v in contents}
    return {"list": list, "tuple": tuple}[kind](_decode(x, tensors, device) for x in contents)
