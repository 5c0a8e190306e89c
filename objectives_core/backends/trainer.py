"""An offline objective inside transformers' Trainer."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from objectives_core.contract.objective import REWARDS, Objective, roles, steps_per_batch
from objectives_core.errors import UsageError
from objectives_core.models.layout import deal, tokens_run
from objectives_core.models.ranks import Ranks
from objectives_core.settings import TrainSettings
from objectives_core.training.assembly import assemble
from objectives_core.training.batches import Split, sequences_by_row
from objectives_core.training.display import Display
from objectives_core.training.engine import Engine
from objectives_core.training.inputs import Inputs
from objectives_core.training.result import load_objectives_own, save_objectives_own
from objectives_core.training.tally import Tally

_OWN_PARAMETERS = "objective_parameters"


def check_offline(objective: Objective, rewarded: bool) -> None:
    if (REWARDS in roles(objective) and rewarded) or steps_per_batch(objective) > 1:
        raise UsageError(f"{objective.name} is online, so it runs in the native loop only.")


class EngineTrainer(Trainer):  # type: ignore[misc]
    """A step's whole batch is prepared once, then dealt to its micro-batches on all ranks.

    Trainer's data loader only counts those, so rows come in the native loop's order.
    """

    def __init__(
        self, engine: Engine, rows: Split, settings: TrainSettings, first_step: int, **more: Any
    ) -> None:
        self._engine, self._rows, self._settings, self._first = engine, rows, settings, first_step
        self._draws: Iterator[tuple[float, list[int]]] = iter(())
        self._drawn, self._batch = -1, ExitStack()
        policy = engine.policy.runner.module
        use_cache = getattr(policy.config, "use_cache", None)
        super().__init__(model=policy, train_dataset=range(len(rows)), **more)
        policy.config.use_cache = use_cache  # Trainer turns it off, also in the saved model.
        self.loss_is_scaled_for_ga = True
        zero = getattr(self.accelerator.state.deepspeed_plugin, "zero_stage", 0)
        if self.is_fsdp_enabled or zero == 3 or self.args.fp16 or self.args.n_gpu > 1:
            raise UsageError(
                "In Trainer, an objective takes no FSDP, ZeRO-3, fp16 or several GPUs in one "
                "process. Use bf16, torchrun, or the native loop with --parallel fsdp."
            )

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._holding(self._engine.parameters), self._batch:
            return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        batches = self._rows.batches_per_epoch(self._settings.batch_size)
        slots: Any = range(batches * self.args.gradient_accumulation_steps)
        return DataLoader(slots)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        engine, table, ranks = self._engine, self._rows.table, self._engine.ranks
        step = self._first + self.state.global_step + 1
        count = len(list(islice(epoch_iterator, num_batches)))
        self.epoch, places = self._draw(step)
        self._batch.close()
        self._batch.enter_context(engine.training(step, table))
        self._prepared = engine.prepare(table.batch(places, engine.device))
        self._tally = Tally()
        self._tally.start_batch(len(self._prepared))
        layout = engine.policy.runner.plan.layout
        sizes = [1 + tokens_run(row, layout) for row in sequences_by_row(self._prepared)]
        hands = deal(sizes, count * ranks.count)[ranks.index :: ranks.count]
        return [{"rows": sorted(rows)} for rows in hands], None

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
        engine = self._engine

        def share() -> Tensor:
            self.model.eval()  # No dropout, so that the policy starts equal to its reference.
            if not inputs["rows"]:
                return torch.stack([p.flatten()[0] for p in engine.trained().values()]).sum() * 0
            with torch.autocast(engine.device.type, enabled=False):
                return engine.share(self._prepared, inputs["rows"], self._rows.table, self._tally)

        # Data-parallel wrappers average over the ranks, and these shares add up.
        return _through(model, self.model, share) * engine.ranks.count

    def step_metrics(self) -> dict[str, float]:
        """Of the latest step. Every rank must ask."""
        return self._tally.means(self._engine.ranks)

    def _draw(self, step: int) -> tuple[float, list[int]]:
        if self._drawn != step - 1:
            seed = self._settings.seed if self._settings.shuffle else None
            self._draws = islice(self._rows.draws(self._settings.batch_size, seed), step - 1, None)
        self._drawn = step
        return next(self._draws)

    @contextmanager
    def _holding(self, parameters: torch.nn.Module | None) -> Iterator[None]:
        """As part of the model, they are optimised, clipped and synchronised with it."""
        before = self.model._modules.pop(_OWN_PARAMETERS, None)
        self.model._modules |= {_OWN_PARAMETERS: parameters} if parameters is not None else {}
        try:
            yield
        finally:
            self.model._modules.pop(_OWN_PARAMETERS, None)
            self.model._modules |= {_OWN_PARAMETERS: before} if before is not None else {}


class ObjectiveTrainer(EngineTrainer):
    """A `transformers.Trainer` that trains with an offline objective.

    `model` and the datasets take all that `train` does. Of the further keywords, Trainer's own go
    to it, and the others are `train`'s, such as `lora`, `reference` or `max_length`.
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
        args = args or TrainingArguments()
        passed_on = {k: options.pop(k) for k in _TRAINERS_OWN if k in options}
        if taken := sorted(options.keys() & _IN_ARGS):
            raise UsageError(f"ObjectiveTrainer takes what `{taken[0]}` sets from its `args`.")
        own = {
            "batch_size": args.train_batch_size
            * args.gradient_accumulation_steps
            * args.world_size,
            "precision": "bf16" if args.bf16 else "fp32",
            "gradient_checkpointing": "on" if args.gradient_checkpointing else "auto",
            "shuffle": args.train_sampling_strategy != "sequential",
            "seed": args.seed,
            "parallel": "ddp",
            "steps": args.max_steps if args.max_steps > 0 else None,
        }
        given = {"model": model, "data": train_dataset, "tokenizer": processing_class}
        settings = TrainSettings.of(output=args.output_dir, **given, **own, **options)
        ranks = Ranks(args.world_size, args.process_index)
        self._display = display = Display(quiet=True, silent=not ranks.is_main)
        self._inputs = inputs = Inputs.find(objective, settings, display)
        check_offline(inputs.objective, bool(inputs.rewards))
        needed = settings.steps and settings.steps * settings.batch_size
        rows = Split.whole(inputs.read(settings.data, display, needed=needed))
        ranks.require_same(rows.table.fingerprint, "data")
        self._held_out = None if eval_dataset is None else self._read(eval_dataset)
        engine = assemble(inputs, settings, args.device, display, ranks)
        held_out = self._held_out and range(len(self._held_out))
        super().__init__(engine, rows, settings, 0, args=args, eval_dataset=held_out, **passed_on)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        extra = self.step_metrics() if "loss" in logs else {}
        super().log(extra | logs, start_time)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        rows = self._held_out if eval_dataset is None else self._read(eval_dataset)
        if rows is None:
            raise UsageError("There is no eval_dataset to evaluate on.")
        self.model.eval()
        found = self._engine.evaluate(rows, self._settings.batch_size)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in found.items()}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        with self._holding(None):
            super()._save(str(folder), state_dict)
        self._inputs.tokenizer.save_pretrained(folder)
        save_objectives_own(self._engine, folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        with self._holding(None):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        load_objectives_own(self._engine, Path(resume_from_checkpoint))

    def _read(self, data: Any) -> Split:
        data = str(data) if isinstance(data, Path) else data
        return Split.whole(self._inputs.read(data, self._display, held_out=True))


_TRAINERS_OWN = ("callbacks", "optimizers", "optimizer_cls_and_kwargs")
_IN_ARGS = set(TrainSettings.model_fields) - {
    *("set", "max_length", "chat_template", "column", "stream", "max_row_chars", "reference"),
    *("teacher", "role", "reward", "frozen_precision", "token_budget", "layout", "lora", "lora_r"),
    *("lora_alpha", "peft_config"),
}


def _through(wrapper: Any, model: Any, work: Callable[[], Tensor]) -> Tensor:
    """Do `work` as the model's forward, so that a wrapper such as DDP sees one pass."""
    if wrapper is model:
        return work()
    own = vars(model).get("forward")

    def once(*_: Any) -> Tensor:
        del model.forward
        if own is not None:
            model.forward = own
        return work()

    model.forward = once
    loss: Tensor = wrapper(None)
    return loss
