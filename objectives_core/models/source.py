"""Locate a model and read its config, before any weights load."""

import json
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers.utils import find_adapter_config_file

from objectives_core.contract.setup import ModelRequirements
from objectives_core.errors import UsageError
from objectives_core.hf_utils import could_be_hub_name, is_peft_model, is_tokenizer, unwrap_peft
from objectives_core.models.hub import Hub, UntrustedCodeError, reading, resolve_commit

_NOT_A_MODEL = "is not a model's folder or hub name"


@dataclass(frozen=True)
class ModelSource:
    name: str
    """A hub name or an absolute path; empty for a model that was built in memory."""
    config: Any
    needs: ModelRequirements
    loaded: Any = None
    adapter_base: str | None = None
    """The base model's name, if `name` holds an adapter."""
    adapter_task: str | None = None
    includes_base: bool = False
    """Whether the adapter's folder also holds the base model's weights."""
    tokenizer: Any = None
    """The tokenizer or processor of a `(model, tokenizer)` pair, if the caller passed one."""
    commit: str | None = None
    """The hub commit of the weights: for an adapter, of its base. None if they are local."""
    adapter_commit: str | None = None
    trust_remote_code: bool = False

    @property
    def hub_options(self) -> dict[str, Any]:
        """Keywords for `from_pretrained` of the weights: for an adapter, those of its base."""
        return {"revision": self.commit, "trust_remote_code": self.trust_remote_code}

    @property
    def adapter_hub_options(self) -> dict[str, Any]:
        """Keywords for `PeftModel.from_pretrained`."""
        return {"revision": self.adapter_commit}

    @property
    def own_commit(self) -> str | None:
        """The commit of the repository `name`, be that a model or an adapter."""
        return self.commit if self.adapter_base is None else self.adapter_commit

    @property
    def label(self) -> str:
        return self.name or "the model"

    @property
    def has_adapter(self) -> bool:
        adapted = self.adapter_base is not None or is_peft_model(self.loaded)
        return adapted and not self.merges_adapter

    @property
    def merges_adapter(self) -> bool:
        """Whether a language model's adapter must be merged before the model gets a score head."""
        adapted = self.adapter_base is not None or is_peft_model(self.loaded)
        return adapted and self.needs.score_head and self.adapter_task != "SEQ_CLS"


def find_policy(
    source: Any, needs: ModelRequirements, hub: Hub, revision: str | None
) -> ModelSource:
    """Find --model. `revision` holds for it alone, even if another role has the same name."""
    name = locate_folder(str(source), "--model") if isinstance(source, str | Path) else None
    if name is None or os.path.isdir(name):
        if revision is not None:
            kind = "is loaded already" if name is None else f"{source} is a local folder"
            raise UsageError(f"--revision is for a model on the hub, but --model {kind}.")
        return find_model(source, "--model", needs, hub)
    with reading(f"--model {name}", _NOT_A_MODEL):
        commit = resolve_commit(name, revision or hub.revisions.get(name))
    return find_model(name, "--model", needs, hub, commit)


def find_model(
    source: Any,
    flag: str,
    needs: ModelRequirements,
    hub: Hub | None = None,
    commit: str | None = None,
) -> ModelSource:
    """`commit` is that of a hub name, if it is known already."""
    hub = hub or Hub()
    is_pair = isinstance(source, tuple) and len(source) == 2
    if is_pair and is_tokenizer(source[1]):
        return replace(find_model(source[0], flag, needs, hub), tokenizer=source[1])
    if isinstance(source, nn.Module) and hasattr(source, "get_output_embeddings"):
        name = str(getattr(source, "name_or_path", ""))
        task = getattr(getattr(source, "active_peft_config", None), "task_type", None)
        model = ModelSource(name, source.config, needs, source, adapter_task=task)
    elif isinstance(source, str | Path) and str(source):
        name = locate_folder(str(source), flag)
        _refuse_unfinished_run(Path(name), f"{flag} {source}")
        with reading(f"{flag} {source}", _NOT_A_MODEL):
            model = _read_saved_config(name, needs, hub, commit or hub.commit(name))
    else:
        raise UsageError(f"{flag} takes a hub name, a folder or a transformers model.")
    model = replace(model, trust_remote_code=hub.trust_remote_code)
    _check_architecture(model, flag)
    return model


def _refuse_unfinished_run(folder: Path, label: str) -> None:
    has_model = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    if not has_model and any((folder / name).is_file() for name in ("run.json", "checkpoint.json")):
        raise UsageError(
            f"{label} is a run that has not finished, or a checkpoint of one, and holds no model "
            "yet. Finish it with --resume."
        )


def _read_saved_config(
    name: str, needs: ModelRequirements, hub: Hub, commit: str | None
) -> ModelSource:
    read = partial(transformers.AutoConfig.from_pretrained, trust_remote_code=hub.trust_remote_code)
    adapter_file = find_adapter_config_file(name, revision=commit)
    if adapter_file is None:
        return ModelSource(name, read(name, revision=commit), needs, commit=commit)
    adapter = json.loads(Path(adapter_file).read_text(encoding="utf-8"))
    has_base = Path(name, "config.json").is_file() and any(Path(name).glob("model*.safetensors"))
    base = name if has_base else adapter["base_model_name_or_path"]
    if not base:
        raise ValueError("its adapter_config.json names no base model")
    base_commit = hub.commit(base, adapter.get("revision"))
    config = read(base, revision=base_commit)
    model = ModelSource(name, config, needs, None, base, adapter.get("task_type"), has_base)
    return replace(model, commit=base_commit, adapter_commit=commit)


def locate_folder(name: str, flag: str) -> str:
    folder = os.path.expanduser(name)
    if os.path.isdir(folder):
        # An adapter records its base by this name, and must find it from any directory.
        return os.path.realpath(folder)
    if name.endswith(".jinja") or not could_be_hub_name(name):
        problem = "this is a file; name its folder" if os.path.exists(folder) else "no such path"
        raise UsageError(f"{flag} {name}: {problem}.")
    return name


def _check_architecture(model: ModelSource, flag: str) -> None:
    needs, config, loaded = model.needs, model.config, model.loaded
    if needs.model_class is not None:
        wanted = needs.model_class.__name__
        fits = isinstance(config, needs.model_class.config_class)
        fits &= loaded is None or isinstance(unwrap_peft(loaded), needs.model_class)
    elif needs.score_head:
        wanted = "a model that transformers has a sequence classifier for"
        fits = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        fits = fits or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        fits = fits or _brings_class(model, flag, "AutoModelForSequenceClassification")
    else:
        wanted = "a causal language model"
        fits = loaded is not None or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        fits = fits or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        fits = fits or _brings_class(model, flag, "AutoModelForCausalLM")
        classes = [type(unwrap_peft(loaded)).__name__] if loaded else config.architectures or []
        if model.adapter_task == "SEQ_CLS" or any(n.endswith("Classification") for n in classes):
            raise UsageError(f"{flag} {model.label} scores text, and is not {wanted}.")
    if not fits:
        raise UsageError(f"{flag} {model.label} is a '{config.model_type}', not {wanted}.")


def _brings_class(model: ModelSource, flag: str, auto_class: str) -> bool:
    """Whether the model's own code has this class, which must then be trusted."""
    brings = auto_class in (getattr(model.config, "auto_map", None) or {})
    if brings and model.loaded is None and not model.trust_remote_code:
        raise UntrustedCodeError(f"{flag} {model.label}")
    return brings


def position_limit(config: Any) -> int | None:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 1 else None


def max_learned_positions(config: Any) -> int | None:
    """Return the size of a learned position table, or None for RoPE, which has no hard limit."""
    rotary = getattr(config.get_text_config(), "rope_parameters", None)
    return None if rotary else position_limit(config)


def check_fits(model: ModelSource, longest: int, max_token_id: int) -> None:
    """Refuse tokens that the model has no embedding or no position for."""
    config, limit = model.config.get_text_config(), max_learned_positions(model.config)
    if max_token_id >= config.vocab_size:
        raise UsageError(
            f"The data has the token id {max_token_id}, but {model.label} has {config.vocab_size} "
            "tokens. Use the tokenizer that belongs to the model."
        )
    if limit and longest > limit:
        raise UsageError(
            f"A row has {longest} tokens, but {model.label} takes {limit}. "
            f"Pass --max-length {limit}."
        )
