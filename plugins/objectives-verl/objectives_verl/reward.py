"""verl's reward function, which calls the run's rewards."""

import json
import threading
from contextlib import chdir
from functools import cache
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

import objectives_core as oc

# verl calls from many threads. A reward function need not be thread-safe.
_ONE_AT_A_TIME = threading.Lock()


def compute_score(
    solution_str: str, extra_info: dict[str, Any], rewards_file: str, **_: Any
) -> dict[str, float]:
    """Return the weighted sum as `score`, and each reward as `reward/NAME`."""
    row = oc.interop.PromptRow(**json.loads(extra_info["row"]))
    with _ONE_AT_A_TIME:
        scorer, tokenizer = _load(rewards_file)
        if (ids := extra_info.get("completion_ids")) is None:  # verl's own loops give only text.
            ids = tokenizer.encode(solution_str, add_special_tokens=False)
        total, each = scorer(row, ids)
    return {"score": total} | {f"reward/{name}": value for name, value in each.items()}


@cache
def _load(rewards_file: str) -> tuple["oc.interop.Scorer", Any]:
    run = json.loads(Path(rewards_file).read_text())
    tokenizer = AutoTokenizer.from_pretrained(run["tokenizer"], trust_remote_code=run["trusted"])
    with chdir(run["directory"]):  # Relative paths mean what they did at launch.
        return oc.interop.Scorer(run["rewards"], tokenizer, run["stop_ids"]), tokenizer
