"""Load a model's weights, with the class, head and vocabulary that the objective requires."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import PeftModel
from transformers.utils import logging

from objectives_core.distributed.fsdp import FSDP
from objectives_core.errors import UsageError, as_usage_error
from objectives_core.hf_utils import is_peft_model, unwrap_peft
from objectives_core.models import freezing, quantized, weights
from objectives_core.models.classes import classifier_class, language_model_class
from objectives_core.models.compact import reporting_float32, stored
from objectives_core.models.lora import check_adapter
from objectives_core.models.source import ModelSource
from objectives_core.models.stop_tokens import set_stop_tokens
from objectives_core.models.storage import Storage
from objectives_core.models.streaming import streaming_into
from objectives_core.textfile import Note


def load(
    source: ModelSource,
    tokenizer: Any,
    device: torch.device,
    warn: Note,
    *,
    frozen: bool,
    precision: str = "auto",
    fsdp: FSDP | None = None,
) -> Any:
    """Load a model in eval mode. A caller's module is reused only if it is trained as it is.

    `precision` is how its frozen weights are held. With `fsdp`, each rank keeps only its shards.
    """
    storage = _storage(source, device, precision, fsdp)
    reader = _Reader(source, storage, frozen or source.adapter_base is not None, warn)
    with as_usage_error(f"{source.label} did not load", Exception):
        module = reader.read() if source.loaded is None else source.loaded
    if isinstance(module, PeftModel):
        check_adapter(module.active_peft_config, source.label)
    if frozen and source.loaded is not None:
        module = weights.frozen_view(module)
    if source.needs.score_head:
        if source.merges_adapter or not _is_scorer(unwrap_peft(module)):
            module = replace(reader, frozen=frozen).convert_to_scorer(module)
            module.requires_grad_(not frozen)
        _set_pad_token_id(module, tokenizer.pad_token_id)
    _grow_embeddings(module, [getattr(tokenizer, f"{kind}_id") for kind in source.needs.tokens])
    freezing.freeze(module, source.needs)
    if not source.needs.own_tokenizer:
        set_stop_tokens(unwrap_peft(module), tokenizer)
    if frozen:
        module.requires_grad_(False)
    return _place(module, source, storage, warn)


def load_classifier(
    source: ModelSource, device: torch.device, warn: Note, precision: str, fsdp: FSDP | None
) -> Any:
    """Load a trained sequence classifier, frozen, with its head and pad token unchanged."""

    def refuse(_: str) -> None:
        raise ValueError("its head has no trained weights")

    storage = _storage(source, device, precision, fsdp)
    reader = _Reader(source, storage, True, refuse)
    with as_usage_error(f"{source.label} did not load", Exception):
        if source.loaded is not None:
            module = weights.frozen_view(source.loaded)
        elif source.adapter_base is not None:
            module = reader.read()
        else:
            module, missing = reader.from_pretrained(classifier_class(source.config))
            _refuse_missing(missing)
    return _place(module.requires_grad_(False), source, storage, warn)


@contextmanager
def hide_progress_bars(*, always: bool = False) -> Iterator[None]:
    """Hide transformers' progress bars: `always`, or else unless stderr is a terminal."""
    hide = logging.is_progress_bar_enabled() and (always or not sys.stderr.isatty())
    if hide:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            logging.enable_progress_bar()


def _storage(
    source: ModelSource, device: torch.device, precision: str, fsdp: FSDP | None
) -> Storage:
    if quantized.comes_quantized(source):
        precision = "auto"
    elif precision == "nf4" and source.loaded is not None:
        raise UsageError(
            f"nf4 quantises weights as they load, but {source.label} is loaded already. Pass its "
            "name or folder, or load it with transformers' BitsAndBytesConfig."
        )
    elif precision == "nf4" and source.merges_adapter:
        raise UsageError(
            f"The adapter {source.label} must be merged before its model is quantised and gets a "
            "score head. Run `objectives merge` on it first."
        )
    if fsdp and (precision == "nf4" or quantized.comes_quantized(source)):
        raise UsageError(f"{source.label} cannot be sharded when quantised. Use --parallel ddp.")
    return Storage(device, precision, fsdp.shard if fsdp else None)


def _place(module: Any, source: ModelSource, storage: Storage, warn: Note) -> Any:
    storage.apply(module)
    if quantized.is_quantized(module):
        quantized.compute_in_float32(module, storage.device)
    if storage.precision == "nf4" and (share := quantized.unquantized_share(module)) > 0.25:
        warn(
            f"nf4 quantises only linear layers, so {share:.0%} of the weights in the layers of "
            f"{source.label}, such as its experts, stay as they are."
        )
    return module.eval()


@dataclass(frozen=True)
class _Reader:
    """Reads one model through transformers, a weight at a time."""

    source: ModelSource
    storage: Storage
    frozen: bool
    warn: Note

    def read(self) -> Any:
        source = self.source
        if source.needs.score_head and not source.merges_adapter:
            # A SEQ_CLS adapter holds the score head, so the base's missing head needs no warning.
            reader = self if source.adapter_base is None else replace(self, warn=lambda _: None)
            module = reader._read_scorer(source.config)
        else:
            module, missing = self.from_pretrained(language_model_class(source))
            _refuse_missing(missing)
        if module.config.model_type != source.config.model_type:
            self.warn(
                f"Only the language model of {source.label} is loaded, and a result has no other "
                "part."
            )
        if source.adapter_base is None:
            return module
        if source.includes_base:
            weights.mark_base_modified(module)
        with reporting_float32():  # Or peft would round the adapter to its base's dtype.
            return PeftModel.from_pretrained(
                module, source.name, is_trainable=True, **source.adapter_hub_options
            )

    def convert_to_scorer(self, module: Any) -> Any:
        if quantized.is_quantized(module):
            raise UsageError(
                f"{self.source.label} is quantised and has no score head. Pass its name or folder, "
                "or load it with AutoModelForSequenceClassification and num_labels=1."
            )
        if is_peft_model(module):
            module = weights.merge_adapter(copy.deepcopy(module))
        state = {name: stored(value).clone() for name, value in module.state_dict().items()}
        is_whole = type(module.config) is type(self.source.config)  # Else it has no vision tower.
        config = self.source.config if is_whole else module.config
        scorer = self._read_scorer(config, state_dict=state)
        scorer.name_or_path = scorer.config.name_or_path = self.source.name
        return scorer

    def from_pretrained(self, model_class: Any, **options: Any) -> tuple[Any, list[str]]:
        """Return the model and the names of its randomly initialised weights."""
        source, storage, in_memory = self.source, self.storage, "state_dict" in options
        name = None if in_memory else source.adapter_base or source.name
        prequantized, to_nf4 = quantized.comes_quantized(source), storage.precision == "nf4"
        if to_nf4:
            options["quantization_config"] = quantized.nf4_config(
                score_head=source.needs.score_head
            )
        if to_nf4 or prequantized:
            options["device_map"] = {"": storage.device}
        if source.includes_base:
            # Look for an adapter where there is none, or transformers would load this folder's.
            options["adapter_kwargs"] = {"subfolder": "no-adapter"}
        streaming = streaming_into(storage, frozen=self.frozen, prequantized=prequantized)
        with hide_progress_bars(always=in_memory), streaming:
            module, report = model_class.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **source.hub_options, **options
            )
        if to_nf4:
            quantized.dequantize_to_float32(module)
        mismatched = (key for key, *_ in report["mismatched_keys"])
        return module, sorted([*report["missing_keys"], *mismatched])

    def _read_scorer(self, config: Any, **options: Any) -> Any:
        config, model_class = copy.deepcopy(config), classifier_class(config)
        config.num_labels, config.problem_type = 1, None
        # Silence transformers' table of missing weights. The warning below replaces it.
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        try:
            module, missing = self.from_pretrained(
                model_class, config=config, ignore_mismatched_sizes=True, **options
            )
        finally:
            logging.set_verbosity(verbosity)
        backbone = module.base_model_prefix + "."
        _refuse_missing([k for k in missing if k.startswith(backbone) and ".pooler." not in k])
        if missing:
            label = self.source.label
            self.warn(f"{label} has no score head with one output, so a new one starts at random.")
            weights.mark_base_modified(module)
        return module


def _refuse_missing(names: list[str]) -> None:
    if names:
        raise ValueError(f"it has no weights for {names[0]}, which would start at random")


def _is_scorer(module: Any) -> bool:
    is_classifier = any(c.__name__.endswith("SequenceClassification") for c in type(module).__mro__)
    return is_classifier and module.config.num_labels == 1


def _set_pad_token_id(module: Any, pad_id: int) -> None:
    """Set the pad token, by which a decoder's classifier finds the last token to score."""
    for config in (module.config, module.config.get_text_config()):
        if getattr(config, "pad_token_id", None) != pad_id:
            config.pad_token_id = pad_id
            weights.mark_base_modified(module)


def _grow_embeddings(module: Any, ids: list[int]) -> None:
    """Resize the embeddings to hold `ids`. A new token starts as the mean of the others."""
    old_size = module.config.get_text_config().vocab_size
    if max(ids, default=0) < old_size:
        return
    with reporting_float32():
        unwrap_peft(module).resize_token_embeddings(max(ids) + 1, mean_resizing=False)
    with torch.no_grad():
        for layer in filter(None, (module.get_input_embeddings(), module.get_output_embeddings())):
            for parameter in layer.parameters(recurse=False):
                parameter[old_size:] = parameter[:old_size].mean(0)
    weights.mark_base_modified(module)
