"""What a run needs of the server: the checks, and the command that passes them."""

import shlex
from dataclasses import dataclass

from objectives_core import SamplerSetup, UsageError
from objectives_vllm.client import Client
from objectives_vllm.weights import NAME_PREFIX

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # What --max-lora-rank accepts.
_MODE = "processed_logprobs"  # The default, raw_logprobs, ignores the temperature.
_PROBE_TEXT = "The quick brown fox has 42 reasons to jump"


@dataclass(frozen=True)
class ServedModel:
    name: str
    path: str
    max_length: int


def serve_command(client: Client, setup: SamplerSetup) -> str:
    variables, words = ["VLLM_SERVER_DEV_MODE=1"], ["vllm", "serve", setup.model]
    if setup.revision:
        words += ["--revision", setup.revision]
    if setup.tokenizer.name_or_path not in ("", setup.model):
        words += ["--tokenizer", setup.tokenizer.name_or_path]
    words += ["--host", client.host, "--port", client.port] if client.port else []
    words += ["--logprobs-mode", _MODE, "--generation-config", "vllm"]
    if setup.lora_rank is not None:
        variables.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
        rank = min(rank for rank in _LORA_RANKS if rank >= setup.lora_rank)
        words += ["--enable-lora", "--max-lora-rank", str(rank)]
    return " ".join([*variables, shlex.join(words)])


def check_rank(setup: SamplerSetup) -> None:
    if (setup.lora_rank or 0) > _LORA_RANKS[-1]:
        raise UsageError(f"vLLM serves adapters up to rank {_LORA_RANKS[-1]}. Lower --lora-r.")


def base_model(client: Client) -> ServedModel:
    card = client.ask("/v1/models")["data"][0]  # Adapters come after it.
    return ServedModel(card["id"], card["root"], card["max_model_len"])


def problems(client: Client, setup: SamplerSetup) -> list[str]:
    """List what is wrong with the server, as far as it tells. Only dev mode shows its settings."""
    found = []
    ids = setup.tokenizer.encode(_PROBE_TEXT, add_special_tokens=False)
    text = client.ask_if_routed("/detokenize", {"tokens": ids})
    if text and text["prompt"].strip() != setup.tokenizer.decode(ids).strip():
        found.append("it has another tokenizer")
    info = client.ask_if_routed("/server_info?config_format=json")
    if info and (mode := info["vllm_config"]["model_config"]["logprobs_mode"]) != _MODE:
        found.append(f"its --logprobs-mode is {mode}")
    weights = client.ask_if_routed("/weight_info")
    if setup.lora_rank is None:
        if weights is None:
            found.append("it is too old to label weights" if info else "it is not in dev mode")
        # The CPU backend packs a copy of the head, and a reload skips a head that is tied.
        is_cpu = info and info["vllm_config"]["device_config"]["device"] == "cpu"
        if is_cpu and _has_tied_head(setup):
            found.append(
                "on a CPU it does not reload an LM head that is tied to the embeddings, so serve "
                "on a GPU or train with --lora"
            )
        return found
    if weights and weights["weight_version"].startswith(NAME_PREFIX):
        found.append("an earlier run has replaced its base weights")
    if info:
        if (lora := info["vllm_config"]["lora_config"]) is None:
            found.append("it has no --enable-lora")
        elif lora["max_lora_rank"] < setup.lora_rank:
            found.append(f"its --max-lora-rank is below the adapter's {setup.lora_rank}")
        if not info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            found.append("it does not load adapters at run time")
    return found


def _has_tied_head(setup: SamplerSetup) -> bool:
    """The server does not show its model's config. Older configs omit the key if it is true."""
    from transformers import PreTrainedConfig

    config, _ = PreTrainedConfig.get_config_dict(setup.model, revision=setup.revision)
    return bool(config.get("tie_word_embeddings", True))
