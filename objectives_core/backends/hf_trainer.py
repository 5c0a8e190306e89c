"""Subclasses of transformers' Trainer whose batches and losses the engine computes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from objectives_core.config.settings import DataSettings, TrainSettings
from objectives_core.contract.objective import asks_for_more_rows, couples_rows, steps_per_batch
from objectives_core.contract.schema import Schema
from objectives_core.contract.sums import sub_batches, terms_of
from objectives_core.data.loader import Loader, Split
from objectives_core.data.terms import data_by_terms
from objectives_core.distributed.context import DistContext
from objectives_core.errors import TrainingError, UsageError
from objectives_core.models.hardware import warn_runs_on_cpu, without_cudnn_attention
from objectives_core.models.packing import balance_load, count_tokens, split_by_budget
from objectives_core.training.build import build_engine
from objectives_core.training.console import Console
from objectives_core.training.engine import Engine
from objectives_core.training.export import load_extras, save_extras, save_result
from objectives_core.training.metrics import MetricAccumulator, Metrics
from objectives_core.training.microbatch import sequences_by_row
from objectives_core.training.optimizer import check_covers
from objectives_core.training.out_of_memory import allocation_failure
from objectives_core.training.run_spec import Process, RunSpec
from objectives_core.training.state import TrainState
from objectives_core.training.trainer import evaluate, micro_batch_loss, prepare_batch

_PARAMETERS = "objective_parameters"
# What is set or overridden here. Without one, Trainer would silently scale the gradient down, or
# save and load less than it should.
_TRAINER_NAMES = (
    *("loss_is_scaled_for_ga", "get_batch_samples", "training_step", "_save", "_save_checkpoint"),
    *("_load_from_checkpoint", "_load_best_model"),
)
_NOT_BY_ROW = (
    "Trainer splits one set of rows in each step. {} couples rows, skips a batch or has terms with "
    "their own rows, so it needs the native loop."
)


def check_transformers() -> None:
    if missing := [name for name in _TRAINER_NAMES if not hasattr(Trainer, name)]:
        raise UsageError(
            f"The Trainer of transformers {transformers.__version__} has no `{missing[0]}`, "
            "without which the results would be wrong. Install transformers 5.27, or use the "
            "native loop."
        )


def check_offline(spec: RunSpec[TrainSettings]) -> None:
    if spec.rewards or steps_per_batch(spec.objective) > 1:
        raise UsageError(f"{spec.objective.name} is online, so it runs in the native loop only.")
    if spec.settings.has_sampler or asks_for_more_rows(spec.objective):
        raise UsageError("--sampler and MoreRows need the native loop.")
    has_own_data = len(data_by_terms(spec.objective, spec.settings.data)) > 1
    if has_own_data or any(couples_rows(term) for _, term in terms_of(spec.objective)):
        raise UsageError(_NOT_BY_ROW.format(spec.objective.name))
    for role in spec.followers:
        raise UsageError(f"A {role} that follows the policy needs the native loop.")


class EngineTrainer(Trainer):  # type: ignore[misc]
    """Prepares each step's whole batch once, then splits it over micro-batches and ranks.

    Trainer's data loader only counts micro-batches, so rows come in the native loop's order.
    """

    def __init__(self, engine: Engine, state: TrainState, loader: Loader, **kwargs: Any) -> None:
        self._engine, self._train_state, self._loader = engine, state, loader
        self._first_step, self._step_seeds = state.step, ExitStack()
        policy = engine.policy.runner.module
        use_cache = getattr(policy.config, "use_cache", None)
        super().__init__(model=policy, train_dataset=range(len(loader.split)), **kwargs)
        policy.config.use_cache = use_cache  # Trainer turns it off, also in the saved model.
        self.loss_is_scaled_for_ga = True
        zero_stage = getattr(self.accelerator.state.deepspeed_plugin, "zero_stage", 0)
        if self.is_fsdp_enabled or zero_stage == 3 or self.args.fp16 or self.args.n_gpu > 1:
            raise UsageError(
                "In Trainer, an objective takes no FSDP, ZeRO-3, fp16 or several GPUs in one "
                "process. Use bf16, torchrun, or the native loop with --parallel fsdp."
            )

    @without_cudnn_attention()
    def train(self, *args: Any, **kwargs: Any) -> Any:
        forward = vars(self.model).get("forward")
        self._batches: Iterator[tuple[float, Schema]] | None = None
        try:
            with self._attach_parameters(self._engine.parameters), self._step_seeds:
                return super().train(*args, **kwargs)
        finally:
            # Accelerate leaves its autocast wrapper on the model, which may be the caller's.
            self.model.__dict__.pop("_original_forward", None)
            _set_forward(self.model, forward)

    def get_train_dataloader(self) -> DataLoader[Any]:
        slots: Any = range(len(self._loader) * self.args.gradient_accumulation_steps)
        return DataLoader(slots)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        engine, dataset = self._engine, self._loader.split.dataset
        steps_done = self._first_step + self.state.global_step
        self._batches = self._batches or self._loader.from_step(steps_done)
        self.epoch: float
        self.epoch, batch = next(self._batches)
        self._step_seeds.close()
        self._step_seeds.enter_context(engine.seed_step(steps_done + 1))
        rewards = engine.reward_runner(dataset)
        self._train_state.step = steps_done
        self._train_state.total_steps = self._first_step + self.state.max_steps
        self._context = engine.step_context(self._train_state, dataset, batch, rewards, 1)
        parts = sub_batches(engine.objective, prepare_batch(engine, self._context, batch))
        if len(parts) != 1:
            raise UsageError(_NOT_BY_ROW.format(engine.objective.name))
        self._prepared, self._metrics = parts[0].rows, MetricAccumulator()
        self._metrics.log(self._context.logged, len(batch))
        self._metrics.start_batch(len(self._prepared))

        num_slots = len(list(islice(epoch_iterator, num_batches)))
        return [{"micro_batches": groups} for groups in self._split(num_slots)], None

    def _split(self, num_slots: int) -> Iterator[list[list[int]]]:
        """Yield the rows of each of Trainer's accumulation steps, grouped by the token budget."""
        dist, layout = self._engine.dist, self._engine.policy.runner.plan.layout
        by_row, budget = sequences_by_row(self._prepared), self._context.token_budget

        def by_budget(rows: list[int]) -> list[list[int]]:
            groups = split_by_budget([by_row[row] for row in rows], layout, budget)
            return [[rows[number] for number in group] for group in groups]

        sizes = [1 + count_tokens(row, layout) for row in by_row]
        bins = iter(balance_load(sizes, num_slots * dist.world_size))
        for _ in range(num_slots):
            by_rank = [by_budget(sorted(rows)) for rows in islice(bins, dist.world_size)]
            # Every rank must run as many backward passes, so some may be empty.
            missing = max(1, *map(len, by_rank)) - len(by_rank[dist.rank])
            yield [[]] * missing + by_rank[dist.rank]

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Run forward and backward on each micro-batch. Only the last may reduce the gradients."""
        *earlier, last = inputs["micro_batches"]
        accelerator, total = self.accelerator, 0
        sync_gradients, accelerator.sync_gradients = accelerator.sync_gradients, False
        # DeepSpeed goes by `sync_gradients` instead.
        with nullcontext() if self.is_deepspeed_enabled else accelerator.no_sync(model):
            for rows in earlier:
                total += super().training_step(model, {"rows": rows}, *args, **kwargs)
        accelerator.sync_gradients = sync_gradients
        return total + super().training_step(model, {"rows": last}, *args, **kwargs)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        engine, rows = self._engine, inputs["rows"]

        def loss() -> Tensor:
            self.model.eval()  # No dropout, so that the policy starts equal to its reference.
            if not rows:
                parameters = engine.trainable_parameters().values()
                return torch.stack([p.flatten()[0] for p in parameters]).sum() * 0
            with torch.autocast(engine.device.type, enabled=False):
                part = micro_batch_loss(engine, self._context, self._prepared, rows, self._metrics)
            self._metrics.check_finite(DistContext())  # Trainer updates before metrics are read.
            self._context.host_copies.deliver()
            return part

        # DDP averages over the ranks, but these losses are meant to be summed.
        return _call_as_forward(model, self.model, loss) * engine.dist.world_size

    def step_metrics(self) -> Metrics:
        """Return the latest step's metrics. Every rank must call this."""
        return self._metrics.reduce(self._engine.dist)

    @contextmanager
    def _attach_parameters(self, parameters: torch.nn.Module | None) -> Iterator[None]:
        """Make the objective's parameters a submodule, so Trainer trains them. None detaches."""
        modules = self.model._modules
        before = modules.pop(_PARAMETERS, None)
        if parameters is not None:
            modules[_PARAMETERS] = parameters
        try:
            yield
        finally:
            modules.pop(_PARAMETERS, None)
            if before is not None:
                modules[_PARAMETERS] = before


def _set_forward(model: Any, forward: Any) -> None:
    vars(model).pop("forward", None)
    if forward is not None:
        model.forward = forward


def _call_as_forward(wrapper: Any, model: Any, compute: Callable[[], Tensor]) -> Tensor:
    """Run `compute` as the model's forward, so that a wrapper such as DDP sees one forward pass."""
    if wrapper is model:
        return compute()
    forward = vars(model).get("forward")

    def once(*_: Any) -> Tensor:
        _set_forward(model, forward)
        return compute()

    model.forward = once
    loss: Tensor = wrapper(None)
    return loss


_TRAINER_KEYWORDS = ("callbacks", "optimizers", "optimizer_cls_and_kwargs")
_SETTINGS = (
    *(name for name in DataSettings.model_fields if name not in ("model", "data", "tokenizer")),
    *("reference", "teacher", "role", "reward", "frozen_precision", "token_budget", "layout"),
    *("lora", "lora_r", "lora_alpha", "peft_config", "eval_metric", "kernels", "base_precision"),
    *("lora_experts", "save_precision"),
)
# These fields of `args` do nothing, as the engine reads, orders and scores the rows itself.
_IGNORED = ("neftune_noise_alpha", "label_smoothing_factor", "dataloader_drop_last", "data_seed")
_SMALLER_WEIGHTS = "`lora=True` and `base_precision='nf4'`, or a smaller model"


@contextmanager
def _out_of_memory(advice: Callable[[], str]) -> Iterator[None]:
    """Like the native loop's error, but naming keywords in place of flags."""
    try:
        yield
    except Exception as error:
        if allocation_failure(error) is None or str(error).startswith("Out of memory while"):
            raise  # The latter is from an evaluation inside `train`.
        raise TrainingError(f"Out of memory {advice()}") from error


class ObjectiveTrainer(EngineTrainer):
    """A `transformers.Trainer` that trains with an offline objective.

    `model` and the datasets accept all that `train` does. Further keywords are Trainer's own, or
    settings of `train` such as `lora`, `reference` or `max_length`.
    """

    control: Any

    def __init__(
        self,
        objective: Any,
        model: Any,
        args: TrainingArguments | None = None,
        *,
        train_dataset: Any,
        eval_dataset: Any = None,
        processing_class: Any = None,
        **options: Any,
    ) -> None:
        check_transformers()
        args = args or TrainingArguments()
        if args.device.type not in ("cpu", "cuda"):
            warn_runs_on_cpu(args.device.type)
            args = replace(args, use_cpu=True)
        kwargs = {name: options.pop(name) for name in _TRAINER_KEYWORDS if name in options}
        settings = _settings(args, options, model, train_dataset, processing_class)
        dist = DistContext(args.world_size, args.process_index)
        console = Console(quiet=True, silent=not dist.is_main)
        self._spec = RunSpec.resolve(objective, settings, Process(console, args.device, dist))
        check_offline(self._spec)
        rows_needed = settings.steps and settings.steps * settings.batch_size
        rows = Split.whole(self._spec.read(settings.data, rows_needed=rows_needed))
        ignored = [name for name in _IGNORED if getattr(args, name)]
        if args.train_sampling_strategy not in ("random", "sequential"):
            ignored.append("train_sampling_strategy")
        if ignored:
            console.warn(f"These arguments have no effect here: {', '.join(ignored)}.")
        self._eval_loaders = {} if eval_dataset is None else self._read_eval(eval_dataset)

        with _out_of_memory(lambda: f"while loading the models. Use {_SMALLER_WEIGHTS}."):
            engine = build_engine(self._spec)
        if (optimizer := kwargs.get("optimizers", [None])[0]) is not None:
            check_covers(optimizer, engine.trainable_parameters(), console.warn)
        loader = Loader(rows, settings.batch_size, engine.device, settings.order_seed)
        kwargs["eval_dataset"] = range(len(self._eval_loaders)) or None
        super().__init__(engine, TrainState(engine.token_budget), loader, args=args, **kwargs)
        # Not Trainer's own attribute, or it would rewrite the model's special tokens from it.
        self.callback_handler.processing_class = self._spec.tokenizer
        self._saving_checkpoint = False

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with _out_of_memory(self._advice_for_step):
            return super().train(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss, frozen = super().training_step(*args, **kwargs), self._engine.frozen_weights
        if self.accelerator.sync_gradients:
            frozen.keep_writes()  # This refuses a write to the policy's base.
            if frozen.plugin_writes():
                self._engine.console.warn_once(
                    "frozen writes",
                    "The objective writes to frozen weights, which Trainer's checkpoints do not "
                    "hold. To resume, use the native loop.",
                )
        return loss

    def _advice_for_step(self) -> str:
        return (
            f"in step {self.state.global_step + 1}. Give ObjectiveTrainer a `token_budget` below "
            f"{self._train_state.token_budget}, which changes no result. If none fits, lower "
            f"`max_length`, or use {_SMALLER_WEIGHTS}."
        )

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        extra = self.step_metrics() if "loss" in logs else {}
        super().log(extra | logs, start_time)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        loaders = self._eval_loaders if eval_dataset is None else self._read_eval(eval_dataset)
        if not loaders:
            raise UsageError("There is no eval_dataset to evaluate on.")
        self.model.eval()
        metrics: dict[str, float] = {}
        for prefix, loader in loaders.items():
            with _out_of_memory(lambda: "while evaluating. Lower `max_length`."):
                state = replace(self._train_state, step=self.state.global_step)
                results = evaluate(self._engine, state, loader)
            metrics |= {f"{metric_key_prefix}_{prefix}{name}": x for name, x in results.items()}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics

    def predict(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            "An objective gives losses, not predictions. Use `evaluate` or `generate`."
        )

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._saving_checkpoint = True
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            self._saving_checkpoint = False

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        with self._attach_parameters(None):
            if not self._saving_checkpoint:
                return save_result(self._engine, self._train_state, self._spec, folder)
            # Trainer resumes only from its own layout, which has no base beside an adapter.
            super()._save(str(folder), state_dict)
        save_extras(self._engine, self._train_state, folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with self._attach_parameters(None):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        load_extras(self._engine, self._train_state, Path(resume_from_checkpoint))

    def _load_best_model(self) -> None:
        with self._attach_parameters(None):
            super()._load_best_model()
        load_extras(self._engine, self._train_state, Path(self.state.best_model_checkpoint))

    def _read_eval(self, data: Any) -> dict[str, Loader]:
        """Return a loader for each eval dataset, by the prefix of its metrics' names."""
        sources = (
            {f"{k}_": source for k, source in data.items()} if type(data) is dict else {"": data}
        )
        spec, loaders = self._spec, {}
        for prefix, source in sources.items():
            dataset = spec.read(str(source) if isinstance(source, Path) else source, held_out=True)
            rows = Split.whole(dataset)
            loaders[prefix] = Loader(rows, spec.settings.batch_size, spec.process.device)
        return loaders


def _settings(
    args: TrainingArguments, options: dict[str, Any], model: Any, data: Any, tokenizer: Any
) -> TrainSettings:
    if unknown := sorted(options.keys() - set(_SETTINGS)):
        raise UsageError(
            f"ObjectiveTrainer takes no `{unknown[0]}`. Beside what `args` sets, it takes: "
            f"{', '.join([*_TRAINER_KEYWORDS, *_SETTINGS])}."
        )
    metrics = options.pop("eval_metric", [])
    settings = TrainSettings.of(
        model=model,
        data=data,
        tokenizer=tokenizer,
        output=args.output_dir,
        batch_size=args.train_batch_size * args.gradient_accumulation_steps * args.world_size,
        precision="bf16" if args.bf16 else "fp32",
        gradient_checkpointing="on" if args.gradient_checkpointing else "auto",
        shuffle=args.train_sampling_strategy != "sequential",
        seed=args.seed,
        parallel="ddp",
        steps=args.max_steps if args.max_steps > 0 else None,
        **options,
    )
    # Added after validation, which would ask for --eval-data.
    metrics = metrics if isinstance(metrics, list | tuple) else [metrics]
    return settings.model_copy(update={"eval_metric": metrics})
