"""The contents of run.json."""

from importlib.metadata import version
from typing import Any

from pydantic_core import to_jsonable_python

from objectives_core import registry
from objectives_core.contract.objective import POLICY, REFERENCE, Objective
from objectives_core.contract.sums import Combination, has_sampler
from objectives_core.settings import TrainSettings
from objectives_core.training.batches import Split
from objectives_core.training.inputs import Inputs


def record_of(inputs: Inputs, settings: TrainSettings, rows: Split) -> dict[str, Any]:
    """All that is known before the models load."""
    reference = inputs.models.get(REFERENCE, inputs.models[POLICY])
    given = dict(settings)
    for name in ("data", "eval_data"):
        if not isinstance(given[name], str | None):
            given[name] = f"<{type(given[name]).__name__}>"
    return {
        "objectives_core": version("objectives-core"),
        "objective": described(inputs.objective),
        # A loaded model may differ from the one that its name leads to.
        "reference": reference.name if reference.loaded is None else None,
        "settings": _plain(given),
        "chosen": {
            "max_length": inputs.max_length,
            "chat": rows.table.has_conversations,
            "streamed_rows": rows.table.most_rows,
        },
        "rows": rows.table.report.counts() | {"trained_on": len(rows)},
        "data": rows.table.fingerprint,
        "finished": False,
    }


def described(objective: Objective) -> dict[str, Any]:
    entry = registry.origin(objective)
    found: dict[str, Any] = {
        "name": objective.name,
        "distribution": entry and entry.distribution,
        "version": entry and entry.version,
        "hyperparameters": {},
        "has_sampler": has_sampler(objective),
    }
    if isinstance(objective, Combination):
        return found | {"terms": [{"weight": w, **described(t)} for w, t in objective.terms]}
    if entry and entry.file:
        found |= {"file": entry.file, "sha256": entry.sha256}
    return found | {"hyperparameters": _plain(dict(objective))}


def _plain(value: Any) -> Any:
    return to_jsonable_python(value, fallback=lambda other: f"<{type(other).__name__}>")
