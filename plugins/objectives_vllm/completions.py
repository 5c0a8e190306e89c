"""Translate a request for /v1/completions, and its answer."""

from typing import Any

from objectives_core import Sample, SampleRequest, TrainingError, UsageError
from objectives_vllm.client import ServerError

_MIN_TEMPERATURE = 0.01  # vLLM would raise a lower one to this.
_MAX_STOPS = 4  # Unless the server sets VLLM_MAX_STOP_STRINGS.


def check(request: SampleRequest, max_length: int) -> None:
    if request.images:
        raise UsageError("--sampler vllm cannot send images. Leave out --sampler.")
    if 0 < request.temperature < _MIN_TEMPERATURE:
        raise UsageError(f"vLLM takes a temperature of 0, or of at least {_MIN_TEMPERATURE}.")
    if (length := len(request.prompt) + request.max_new_tokens) > max_length:
        raise TrainingError(
            f"A prompt of {len(request.prompt)} tokens and {request.max_new_tokens} new ones make "
            f"{length}, but the vLLM server takes only {max_length}. Raise its --max-model-len, "
            f"or train with --max-length {max_length}."
        )


def body(request: SampleRequest, model: str, cache_salt: str) -> dict[str, Any]:
    """Set every option that the server would otherwise take from its generation config."""
    return {
        "model": model,
        "cache_salt": cache_salt,
        "prompt": request.prompt,
        "max_tokens": request.max_new_tokens,
        "seed": request.seed % 2**63,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k,
        "min_p": request.min_p,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "ignore_eos": True,
        "stop_token_ids": sorted(request.stop_ids),
        "stop": request.stop,
        # A stop string may hold special tokens.
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def explained(error: ServerError, request: SampleRequest) -> ServerError:
    """Add the fix for too many stop strings, which vLLM's refusal does not name."""
    if error.status != 400 or (stops := len(request.stop)) <= _MAX_STOPS:
        return error
    fix = f"For {stops} stop strings, start the server with VLLM_MAX_STOP_STRINGS={stops}."
    return ServerError(f"{error} {fix}", error.status)


def sample(request: SampleRequest, answer: dict[str, Any]) -> Sample:
    choice = answer["choices"][0]
    if choice["finish_reason"] == "abort":
        raise ServerError("The server aborted a request.")
    ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    has_stopped = ids[-1] in request.stop_ids or choice["stop_reason"] in request.stop
    if not has_stopped and len(ids) < request.max_new_tokens:
        raise TrainingError(
            f"The vLLM server ended a completion after {len(ids)} of {request.max_new_tokens} "
            "tokens, by a limit or stop token of its own. Start it with --generation-config vllm."
        )
    # Greedy decoding has no distribution to correct for.
    return Sample(
        ids, logprobs if request.temperature else None, "stop" if has_stopped else "length"
    )
