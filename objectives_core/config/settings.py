"""Every setting, defined once: flags, help, config keys and Python keywords come from here."""

import ast
import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from objectives_core.errors import UsageError, explain
from objectives_core.hf_utils import could_be_hub_name, is_tokenizer

# --lora-experts is short for this peft option.
_TARGETS, ALL_EXPERTS = "target_parameters", "all-experts"
ALTERNATIVES = (("steps", "epochs"), ("eval_data", "eval_split"), ("warmup_steps", "warmup_share"))
SEVERAL_SOURCES = ("data", "eval_data")  # These flags may be repeated.
_FOR_EPISODES = (
    *("max_turns", "max_turn_tokens", "max_observation_chars"),
    *("tool_timeout", "response_template"),
)
_FOR_A_SAMPLER = ("sampler_option", "sampler_folder", "max_staleness")
DEFAULT_MAX_LENGTH = 1024
DEFAULT_MAX_ROW_CHARS = 10_000_000
# As YAML and pydantic read them, in any case. As text, "no" would be true.
_WORDS = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(["false", "no", "off"], False)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_mapping(value: Any) -> Any:
    """Accept the command line's NAME=VALUE strings where Python would pass a dict."""
    if not isinstance(value, str | list | tuple):
        return value
    pairs = [str(item).partition("=") for item in ([value] if isinstance(value, str) else value)]
    if not all(name.strip() and equals for name, equals, _ in pairs):
        raise ValueError("write each one as NAME=VALUE")
    return {name.strip(): text for name, _, text in pairs}


def as_literal(value: Any) -> Any:
    """Parse text such as "0.9,0.95" or "no" as a Python value. Leave anything else as it is."""
    if isinstance(value, list | tuple):
        return type(value)(map(as_literal, value))
    if isinstance(value, dict):
        return {name: as_literal(item) for name, item in value.items()}
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in (*_WORDS, "null"):
        return _WORDS.get(text.lower())
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return value


def _as_list(value: Any) -> list[Any]:
    with_tokenizer = isinstance(value, tuple) and any(map(is_tokenizer, value))
    if isinstance(value, list | tuple) and not with_tokenizer:
        return [_as_text(item) for item in value]
    return [] if value is None else [_as_text(value)]


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_sources(value: Any) -> Any:
    """Unwrap a list of one name, as a flag that is given once arrives."""
    if isinstance(value, list | tuple) and any(isinstance(x, str | os.PathLike) for x in value):
        return _as_text(value[0]) if len(value) == 1 else [_as_text(item) for item in value]
    return _as_text(value)


_NAME_VALUE = BeforeValidator(as_mapping)
Assignments = Annotated[dict[str, Any], _NAME_VALUE]
Names = Annotated[dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]], _NAME_VALUE]
Keywords = Annotated[dict[str, Annotated[Any, BeforeValidator(as_literal)]], _NAME_VALUE]
Several = Annotated[list[Any], BeforeValidator(_as_list)]
# A name or a path; from Python also the loaded object.
Source = Annotated[Any, BeforeValidator(_as_text)]
Sources = Annotated[Any, BeforeValidator(_as_sources)]
Precision = Annotated[
    Literal["auto", "fp32", "bf16"],
    Field(description="Autocast dtype of matmuls; `auto` takes bf16 if it measures faster."),
]
Kernels = Annotated[
    Literal["auto", "on", "off"],
    Field(description="Fused ops. `auto` uses those that have been run on this kind of device."),
]
BasePrecision = Annotated[
    Literal["auto", "fp32", "bf16", "nf4"],
    Field(
        description="How the frozen base under an adapter is stored; `nf4` is QLoRA. `auto` keeps "
        "the checkpoint's dtype, which changes no result."
    ),
]
TopP = Annotated[
    float | None,
    Field(gt=0, le=1, description="Sample from the likeliest tokens that hold this probability."),
]
TopK = Annotated[int | None, Field(ge=0, description="Sample from this many likeliest tokens.")]
MinP = Annotated[
    float | None,
    Field(ge=0, le=1, description="Sample from tokens at least this likely, relative to the top."),
]
Stop = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(_as_list),
    Field(description="A string that ends a sampled completion."),
]
Device = Annotated[Literal["auto", "cpu", "cuda"], Field(description="Where to run.")]


class ModelSettings(BaseModel):
    """Settings of every command that reads a model."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: Source = Field(description="A hub name or a folder.")
    set: Assignments = Field({}, description="Set a hyperparameter, such as beta=0.2.")
    max_length: int | None = Field(
        None,
        ge=2,
        description="Maximum tokens of prompt plus completion; longer rows are truncated. "
        f"Default: {DEFAULT_MAX_LENGTH} plus a row's image tokens, up to the model's limit.",
    )
    tokenizer: Source = Field(None, description="A tokenizer other than the model's own.")
    chat_template: Source = Field(
        None, description="A Jinja file or its text, or a model whose chat template to use."
    )
    chat_template_option: Keywords = Field(
        {}, description="A variable for the chat template, such as enable_thinking=false."
    )
    system_prompt: str | None = Field(
        None, description="The system message of every prompt that has none. Implies --chat on."
    )
    processor_option: Keywords = Field(
        {}, description="A setting of the model's image processor, such as max_pixels=200704."
    )
    image_folder: Source = Field(
        None, description="Where relative paths of images start. Default: the data file's folder."
    )
    fetch_images: bool = Field(False, description="Download the images that are given as URLs.")
    eos_token: str | None = Field(
        None, min_length=1, description="The token that ends a text. Default: the tokenizer's."
    )
    revision: str | None = Field(
        None, min_length=1, description="A branch, tag or commit of --model on the hub."
    )
    revision_of: Names = Field(
        {}, description="The same for any other model or tokenizer of the run: HUB_NAME=REVISION."
    )
    trust_remote_code: bool = Field(
        False,
        description="Run the Python code that comes with a model or tokenizer. "
        "A config file cannot switch this on.",
    )

    @classmethod
    def of(cls, **values: Any) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            raise UsageError(explain(error, cls, "setting", flag)) from None


class DataSettings(ModelSettings):
    """Settings for turning rows into tokens."""

    data: Sources = Field(
        description="A JSON, JSONL, CSV, TSV, text or Parquet file, a glob, a folder or a hub "
        "dataset. Repeat it to mix several, perhaps each after a share such as `0.3*`."
    )
    column: Names = Field(
        {}, description="Read a field from another column: FIELD=COLUMN, or with no header FIELD=1."
    )
    chat: Literal["auto", "on"] = Field(
        "auto", description="`on` also puts prompts and replies that are text in the chat template."
    )
    train_on: Literal["replies", "completions", "all"] = Field(
        "replies",
        description="What is scored in a demonstration: the assistant's replies, all but a "
        "`prompt` column (`completions`), or all.",
    )
    stream: bool = Field(
        False, description="Read --data bit by bit, as the run goes on. Needs --steps."
    )
    long_rows: Literal["cut", "split", "drop"] = Field(
        "cut", description="What to do with rows over --max-length; `split` is for documents."
    )
    skip_bad_rows: bool = Field(
        False, description="Leave out and count the rows that would be refused."
    )
    max_row_chars: int = Field(DEFAULT_MAX_ROW_CHARS, ge=1, description="A larger row is refused.")
    tool: Several = Field([], description="FILE.py:FUNCTION that the policy may call in episodes.")
    environment: Source = Field(
        None, description="What answers the policy's turns: FILE.py:CLASS or NAME, then any :TEXT."
    )


class GenerateSettings(ModelSettings):
    """Settings of `generate`."""

    prompt: Any = Field(description="The text to answer or go on from.")
    image: Several = Field([], description="An image to show with the prompt: a path or a URL.")
    max_new_tokens: int = Field(128, ge=1, description="Maximum tokens to generate.")
    temperature: float = Field(0.0, ge=0, description="0 is greedy decoding.")
    top_p: TopP = None
    top_k: TopK = None
    min_p: MinP = None
    stop: Stop = []
    chat: Literal["auto", "on", "off"] = Field(
        "auto",
        description="Put the prompt in the chat template; `auto` does so if there is one, "
        "unless the run trained on plain text.",
    )
    objective: Any = Field(
        None, description="Whose model class and sampler to use. Default: the run's own."
    )
    precision: Precision = "auto"
    base_precision: BasePrecision = "auto"
    kernels: Kernels = "auto"
    device: Device = "auto"
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds the sampling.")


class EvalSettings(DataSettings):
    """Settings for computing a loss."""

    reference: Source = Field(
        None, description="The reference model. Default: the model that training started from."
    )
    teacher: Source = Field(None, description="The model in the role `teacher`.")
    role: Assignments = Field({}, description="A model for any other role: ROLE=MODEL.")
    reward: Several = Field(
        [],
        description="A reward: NAME[:ARGUMENT], FILE.py:FUNCTION or MODEL[:LABEL], perhaps after "
        "a weight such as `0.5*`.",
    )
    top_p: TopP = None
    top_k: TopK = None
    min_p: MinP = None
    stop: Stop = []
    max_turns: int = Field(10, ge=1, le=10**4, description="The policy's turns in an episode.")
    max_turn_tokens: int | None = Field(
        None, ge=1, description="Tokens in one turn. Default: all that `max_new_tokens` leaves."
    )
    max_observation_chars: int = Field(
        10_000, ge=1, description="A longer tool result or observation is cut, and counted."
    )
    tool_timeout: float = Field(
        60.0, gt=0, le=10**6, description="Seconds for one call of a tool or an environment."
    )
    response_template: Source = Field(
        None, description="A JSON file with transformers' template for parsing tool calls."
    )
    sampler: Source = Field(
        "native", description="What draws the policy's samples, such as `vllm:URL`."
    )
    sampler_option: Keywords = Field({}, description="For that sampler, such as timeout=600.")
    sampler_folder: Source = Field(
        None, description="Where it reads new weights, by the same path. Default: in --output."
    )
    frozen_precision: Literal["auto", "fp32", "bf16", "int8", "nf4"] = Field(
        "auto",
        description="How a reference, teacher or reward model is stored. `auto` keeps the "
        "checkpoint's dtype, which changes no result.",
    )
    eval_metric: Several = Field(
        [], description="FILE.py:FUNCTION of a held-out batch and the models, for more metrics."
    )
    batch_size: int = Field(
        8, ge=1, description="Rows per optimizer step, over all ranks and micro-batches."
    )
    token_budget: int | None = Field(
        None,
        ge=1,
        description="Tokens per micro-batch, for gradient accumulation. It sets memory use and "
        "never changes the result. Default: by device.",
    )
    layout: Literal["auto", "tree", "packed", "plain"] = Field(
        "auto", description="The fastest layout to try; one that is not exact falls back."
    )
    precision: Precision = "auto"
    base_precision: BasePrecision = "auto"
    kernels: Kernels = "auto"
    device: Device = "auto"
    parallel: Literal["auto", "ddp", "fsdp"] = Field(
        "auto",
        description="With several processes, `ddp` gives each the whole model and `fsdp` shards "
        "its layers. `auto` is `ddp`, unless accelerate was told to use FSDP.",
    )
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds row order, LoRA and objectives.")
    quiet: bool = Field(False, description="Print warnings only.")

    @property
    def has_sampler(self) -> bool:
        return self.sampler not in ("native", None)

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        fields = type(self).model_fields
        for names, is_used, needed in (
            (_FOR_EPISODES, self.tool or self.environment is not None, "--environment or --tool"),
            (_FOR_A_SAMPLER, self.has_sampler, "a --sampler such as vllm:URL"),
        ):
            for name in (name for name in names if name in fields and not is_used):
                if getattr(self, name) != fields[name].default:
                    raise ValueError(f"{flag(name)} has no effect without {needed}")
        return self


class TrainSettings(EvalSettings):
    """Settings of `train`."""

    output: Annotated[str, BeforeValidator(_as_text)] = Field(
        min_length=1, description="A new folder for the model and its metrics."
    )
    steps: int | None = Field(None, ge=1, le=10**8, description="Optimizer updates to make.")
    epochs: float | None = Field(
        None, gt=0, le=10**4, description="Times through the data. Default: 1."
    )
    shuffle: bool = Field(True, description="Draw rows in a new random order each epoch.")
    optimizer: Any = Field("adamw", description="One of torch.optim, such as `sgd` or `adafactor`.")
    optimizer_option: Keywords = Field({}, description="For the optimizer, such as betas=0.9,0.95.")
    learning_rate: float | None = Field(
        None, ge=0, description="The peak learning rate. Default: 1e-4 with LoRA, else 1e-5."
    )
    schedule: Any = Field(
        "linear",
        description="Learning rate decay after the warm-up: `linear`, `cosine`, `constant`, or "
        "another schedule of transformers.",
    )
    schedule_option: Keywords = Field({}, description="For such a schedule, such as min_lr=1e-6.")
    warmup_steps: int | None = Field(
        None, ge=0, description="Steps over which the rate rises. Default: a tenth of the run."
    )
    warmup_share: float | None = Field(
        None, ge=0, lt=1, description="The warm-up ratio: the same, as a fraction of the run."
    )
    weight_decay: float = Field(0.0, ge=0, description="Weight decay, on matrices only.")
    max_grad_norm: float = Field(1.0, ge=0, description="Clip the gradient norm to this; 0 is off.")
    lora: bool = Field(False, description="Train a LoRA adapter on every linear layer.")
    lora_r: int = Field(16, ge=1, description="The adapter's rank.")
    lora_alpha: int = Field(32, ge=1, description="The adapter is scaled by alpha / rank.")
    lora_experts: bool = Field(False, description="Adapt the fused experts of a mixture too.")
    peft_config: Source = Field(
        None,
        description="An adapter_config.json for the adapter; in a config file, LoRA's options.",
    )
    vision_tower: Literal["auto", "train", "freeze"] = Field(
        "auto", description="Whether the image encoder trains too. `auto` freezes it under --lora."
    )
    reference_sync: int | None = Field(
        None, ge=1, description="Move the reference towards the policy every this many steps."
    )
    reference_mix: float = Field(
        0.6, gt=0, le=1, description="With --reference-sync: mix·policy + (1 - mix)·reference."
    )
    merge: bool = Field(False, description="Save the adapter merged into the model.")
    save_precision: Literal["fp32", "bf16"] = Field(
        "fp32", description="The dtype of the saved model; bf16 takes half the space."
    )
    push_to_hub: str | None = Field(
        None, description="Upload the result to this hub repository: OWNER/NAME."
    )
    gradient_checkpointing: Literal["auto", "on", "off"] = Field(
        "auto", description="Activation checkpointing; `auto` uses it past the token budget."
    )
    eval_data: Sources = Field(None, description="Held-out rows, in any form that --data takes.")
    eval_split: float | None = Field(
        None, gt=0, description="Hold out this fraction of --data instead, or this many rows."
    )
    eval_every: int | None = Field(
        None, ge=1, description="Steps between evaluations. Default: each epoch, and at the end."
    )
    save_every: int | None = Field(
        None, ge=1, description="Steps between checkpoints. Default: every 15 minutes."
    )
    keep_checkpoints: int = Field(3, ge=1, description="How many of the newest to keep.")
    resume: bool = Field(False, description="Resume from the newest checkpoint in --output.")
    max_staleness: int = Field(
        0, ge=0, le=1, description="With 1, --sampler draws the next batch while this one trains."
    )
    log_completions: int = Field(
        8, ge=0, description="How many rewarded completions of each batch to log."
    )
    callback: Several = Field(
        [], description="A callback to run after each step: a name or a file, then any :NAME=VALUE."
    )
    tracker: Several = Field(
        [], description="Also log to `tensorboard`, `wandb`, `mlflow`, `trackio`..."
    )
    backend: str = Field("native", description="The loop to train with, such as `transformers`.")
    dry_run: bool = Field(False, description="Estimate time and memory, and write nothing.")

    @property
    def order_seed(self) -> int | None:
        """None keeps the rows in their order."""
        return self.seed if self.shuffle else None

    @property
    def lora_sizes_given(self) -> frozenset[str]:
        return frozenset({"lora_r", "lora_alpha"} & self.model_fields_set)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, values: dict[str, Any]) -> dict[str, Any]:
        if isinstance(switch := values.get("gradient_checkpointing"), bool):
            values = values | {"gradient_checkpointing": "on" if switch else "off"}
        if TypeAdapter(bool).validate_python(values.get("lora_experts", False)):
            options = values.get("peft_config") or {}
            if not isinstance(options, dict) or options.get(_TARGETS, ALL_EXPERTS) != ALL_EXPERTS:
                raise ValueError(
                    f"Leave out --lora-experts, and set the peft config's `{_TARGETS}`: "
                    f'in a file or dict, "{ALL_EXPERTS}" names them all'
                )
            if values.get("lora") is False:
                raise ValueError("--lora-experts has no effect without --lora")
            values = values | {"peft_config": options | {_TARGETS: ALL_EXPERTS}}
        implied = {"lora": True} if values.get("peft_config") is not None else {}
        return implied | ({"output": "."} if values.get("dry_run") else {}) | values

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for first, second in ALTERNATIVES:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(f"Give {flag(first)} or {flag(second)}, not both")
        for name in ("eval_every", "eval_metric"):
            if getattr(self, name) and self.eval_data is None and self.eval_split is None:
                raise ValueError(f"{flag(name)} needs --eval-data or --eval-split")
        if (held := self.eval_split or 0) == 1 or (held > 1 and held % 1):
            raise ValueError("--eval-split is a fraction below 1, or a number of rows from 2")
        repo = self.push_to_hub
        if repo is not None and (not could_be_hub_name(repo) or repo.lower() in ("true", "false")):
            raise ValueError("--push-to-hub takes the name of a repository, as in OWNER/NAME")
        if self.reference_sync is None and self.reference_mix != 0.6:
            raise ValueError("--reference-mix has no effect without --reference-sync")
        if not self.lora and (self.merge or self.peft_config is not None):
            raise ValueError("--merge and --peft-config have no effect without --lora")
        if not self.lora and (idle := self.lora_sizes_given):
            raise ValueError(f"{flag(min(idle))} has no effect without --lora")
        return self
