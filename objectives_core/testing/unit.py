"""`run_loss`: one batch's loss, metrics and gradient, for a unit test or a notebook."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from objectives_core import registry
from objectives_core.config.settings import TrainSettings
from objectives_core.contract.objective import (
    POLICY,
    REFERENCE,
    Objective,
    needs_rewards,
    row_schema,
    steps_per_batch,
)
from objectives_core.contract.schema import Schema
from objectives_core.testing.hand_made import HandMade, rows_to_fit, with_hand_made
from objectives_core.testing.tiny import (
    layers_for,
    rows_for,
    tiny_model,
    tiny_reward,
    tiny_tokenizer,
)
from objectives_core.training.build import build_engine
from objectives_core.training.console import Console
from objectives_core.training.run_spec import Process, RunSpec, model_requirements
from objectives_core.training.state import TrainState
from objectives_core.training.trainer import forward_backward, prepare_batch


@dataclass(frozen=True)
class LossResult:
    loss: float
    metrics: dict[str, float]
    """As in a step of metrics.jsonl, `loss` included."""
    gradient: dict[str, Tensor] = field(repr=False)
    """By field for hand-made values, padded as they are. Else by parameter name."""
    batch: Any = field(repr=False)
    """The batch that `loss` was given."""


def run_loss(
    objective: str | Objective | type[Objective],
    rows: Any = None,
    *,
    step: int = 1,
    steps: int = 1,
    state: dict[str, Any] | None = None,
    **options: Any,
) -> LossResult:
    """Run `prepare`, `loss` and backward on `rows` as one batch, as `train` does, with no update.

    `rows` is any data that `train` takes, or a `Schema` instance, which goes straight to `loss`.
    By default rows are made up. A keyword that names a role, such as `policy`, gives its model or
    its hand-made log-probs by field: `{"chosen": [[-1.0, -2.0], [-0.5]]}`. A role that is left out
    is a tiny random model, but `reference` starts as the policy. Other keywords are `train`'s.
    """
    objective = registry.resolve(objective, options.pop("set", {}))
    needs = model_requirements(objective, {})
    given = {role: options.pop(role) for role in needs if role in options}
    by_hand = {role: values for role, values in given.items() if isinstance(values, Mapping)}
    models = {role: model for role, model in given.items() if role not in by_hand}
    if POLICY not in models:
        options.setdefault("tokenizer", tiny_tokenizer())
    for seed, (role, need) in enumerate(needs.items()):
        if role in models or role == REFERENCE or need.following:
            continue
        if role in by_hand and POLICY in given and POLICY not in by_hand:
            models[role] = models[POLICY]  # It is never run.
        elif POLICY not in given or POLICY in by_hand:
            model = tiny_model(need, seed, layers_for(needs.values()))
            models[role] = (model, tiny_tokenizer(merging=True)) if need.own_tokenizer else model
    copies = [role for role, need in needs.items() if role == REFERENCE or need.following]
    if POLICY in by_hand:
        by_hand |= {role: by_hand[POLICY] for role in copies if role not in given}

    is_prepared = isinstance(rows, Schema)
    defaults: dict[str, Any] = {"device": "cpu", "precision": "fp32"}
    if is_prepared and needs_rewards(objective):
        defaults["reward"] = [tiny_reward]  # They were for `prepare`.
    fixed = {"model": models.pop(POLICY), "role": models, "data": None, "output": "unused"}
    settings = TrainSettings.of(**defaults | options | fixed)
    process = replace(Process.start(settings), console=Console(quiet=True))
    spec, schema = RunSpec.resolve(objective, settings, process), row_schema(objective)
    if rows is None and by_hand:
        data = rows_to_fit(schema, by_hand)
    else:
        data = schema.example_rows() or rows_for(schema) if rows is None or is_prepared else rows
    dataset, engine = spec.read(data), build_engine(spec)
    batch = rows if is_prepared else dataset.batch(range(len(dataset)), engine.device)

    stand_ins = {role: HandMade.of(role, values, batch) for role, values in by_hand.items()}
    engine = with_hand_made(engine, stand_ins)
    budget = settings.token_budget or (10**9 if POLICY in by_hand else engine.token_budget)
    progress = TrainState(
        budget, step - 1, total_steps=steps, objective_state={} if state is None else state
    )
    rewards, passes = engine.reward_runner(dataset), steps_per_batch(objective)
    context = engine.step_context(progress, dataset, None, rewards, passes)
    if is_prepared:
        context = replace(context, row_weights=None)

    trained = engine.trainable_parameters()
    if POLICY in stand_ins:
        trained = {n: p for n, p in trained.items() if not n.startswith(f"{POLICY}.")}
    weights = {name.removeprefix(f"{POLICY}."): p for name, p in trained.items()}
    leaves: dict[str, Tensor] = {
        **weights,
        **(stand_ins[POLICY].values if POLICY in by_hand else {}),
    }
    earlier = {name: leaf.grad for name, leaf in leaves.items()}
    try:
        for leaf in leaves.values():
            leaf.grad = None
        with engine.seed_step(step):
            batch = batch if is_prepared else prepare_batch(engine, context, batch)
            metrics = forward_backward(engine, context, batch)
        gradient = {
            n: x.new_zeros(x.shape) if x.grad is None else x.grad for n, x in leaves.items()
        }
    finally:  # The model may be in the middle of the user's own work.
        for name, leaf in leaves.items():
            leaf.grad = earlier[name]
    return LossResult(metrics["loss"], metrics | rewards.means(metrics), gradient, batch)
