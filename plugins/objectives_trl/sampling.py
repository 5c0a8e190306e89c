"""Translate how completions are drawn: filters, tool turns, and vLLM with its correction."""

from typing import Any

from objectives_core import UsageError
from objectives_trl.keys import Keys

_GENERATION_KEYS = {"max_new_tokens": "max_completion_length", "stop_strings": "stop"}
_GENERATION_KEYS |= {key: key for key in ("top_p", "top_k", "min_p", "stop", "repetition_penalty")}
_NO_FILTER = {"top_p": (1,), "top_k": (0, -1), "min_p": (0,)}
_CORRECTION, _MODE, _CAP, _MAX, _MIN = (
    f"vllm_importance_sampling_{name}"
    for name in ("correction", "mode", "cap", "clip_max", "clip_min")
)


def sampling_of(keys: Keys, trainer: str, name: str | None) -> dict[str, Any]:
    """Return the run's settings. Keys that are hyperparameters stay, for the objective to take."""
    keys.lift("generation_kwargs", _GENERATION_KEYS)
    if "max_completion_length" in keys.nulls - keys.left.keys():
        keys.differs("max_completion_length", "null is not unlimited. Pass --set max_new_tokens=N.")
    for key, off in _NO_FILTER.items():
        if keys.peek().number(key, None) in off:
            keys.take(key)  # As a hyperparameter, it would override the flag of its name.
    settings = _server(keys)
    if not settings:
        keys.set_aside(_CORRECTION, _MODE, _CAP, _MAX, _MIN)
    elif trainer == "grpo":
        _adapt_correction(keys, keys.peek().text("loss_type", name or ""))
    elif _CORRECTION not in keys.left:
        keys.differs(
            "use_vllm",
            "the loss is corrected for the server's log-probs, which TRL's RLOO does not do. To "
            f"switch that off, pass --set {_CORRECTION}=false.",
        )
    if (iterations := keys.number("max_tool_calling_iterations", None, int)) is not None:
        settings["max_turns"] = iterations + 1  # The last turn answers the last tool result.
    return settings


def _server(keys: Keys) -> dict[str, Any]:
    if not keys.flag("use_vllm"):
        return {}
    if (mode := keys.text("vllm_mode", "colocate")) not in ("server", "colocate"):
        raise UsageError(f"'vllm_mode' must be server or colocate, not {mode!r}.")
    if mode == "colocate":
        keys.notes.append(
            "'use_vllm' in colocate mode starts no vLLM here: the built-in sampler draws the "
            "completions, in the training process. For a server, pass --sampler vllm:URL."
        )
        return {}
    if not (url := keys.text("vllm_server_base_url")):
        # TRL's default host, 0.0.0.0, means this machine.
        host = keys.text("vllm_server_host", "0.0.0.0")
        host = "127.0.0.1" if host == "0.0.0.0" else host
        host = f"[{host}]" if ":" in host and not host.startswith("[") else host
        url = f"http://{host}:{keys.number('vllm_server_port', 8000, int)}"
    settings: dict[str, Any] = {"sampler": f"vllm:{url}"}
    if (seconds := keys.number("vllm_server_timeout", None)) is not None:
        settings["sampler_option"] = {"wait": seconds}
    return settings


def _adapt_correction(keys: Keys, loss_type: str) -> None:
    if not keys.peek().flag(_CORRECTION, True):
        keys.set_aside(_MODE, _CAP, _MAX, _MIN)
        return
    if _CAP in keys.left:  # The older name, which wins in TRL.
        keys.left[_MAX] = keys.take(_CAP)
    elif _MAX in keys.nulls:
        keys.differs(_MAX, "null is not unlimited, but 3. Give a large number.")
    if keys.left.keys() & _NO_FILTER.keys():
        keys.differs(
            _MODE,
            "the weights are not renormalised over the tokens that top_p, top_k or min_p keep. "
            "That would shrink a long completion's weight, so the default is token_truncate.",
        )
    elif loss_type != "vespo":
        keys.left.setdefault(_MODE, "sequence_mask")
