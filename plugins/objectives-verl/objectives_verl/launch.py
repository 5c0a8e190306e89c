"""`--backend verl`: check the run, write verl's files, and start its trainer."""

import filecmp
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import yaml

import objectives_core as oc
from objectives_verl.algorithms import PREFIX
from objectives_verl.bridge import Bridge
from objectives_verl.data import RowWriter
from objectives_verl.settings import (
    check_settings,
    in_batches,
    sampling_filters,
    select_objective,
    verl_config,
)

MAX_DRAWN_ROWS = 10_000_000
_CONFIG = "verl.yaml"
_FILES = (
    *(_CONFIG, "train.parquet", "eval.parquet"),
    *("learning_rates.json", "rewards.json", "agent_loop.yaml"),
)


def launch(given: Any, /, **options: Any) -> oc.Run:
    objective, settings = oc.interop.resolve(given, **options)
    bridge = Bridge(objective, sampler_ratios=True)
    check_settings(settings, bridge)
    selection = select_objective(given, objective)
    folder = Path(settings.output).expanduser().absolute()
    writes = "output" in options
    has_checkpoints = writes and _check_folder(folder, settings.resume)
    gpus = torch.cuda.device_count()
    if not settings.dry_run:
        _check_can_start(gpus, settings.batch_size * bridge.group_size)

    plan = oc.interop.Plan(objective, settings)
    # A run that is refused on the way leaves nothing behind.
    with tempfile.TemporaryDirectory() as scratch:
        (draft := Path(scratch, "run")).mkdir()  # With the usual permissions, which get copied.
        longest = _write_inputs(draft, folder, settings, plan, bridge)
        _write_config(
            draft, folder, verl_config(settings, plan, bridge, selection, folder, longest)
        )
        if has_checkpoints:
            _, changed, lost = filecmp.cmpfiles(draft, folder, _FILES, shallow=False)
            for name in changed + lost:
                raise oc.UsageError(
                    f"--resume: these settings or data would change {folder / name}."
                )
        elif writes:
            plan.tokenizer.save_pretrained(draft / "tokenizer")
            shutil.copytree(draft, folder, dirs_exist_ok=True)

    command = [sys.executable, "-m", "verl.trainer.main_ppo"]
    command += ["--config-path", str(folder), "--config-name", Path(_CONFIG).stem]
    command += [f"trainer.n_gpus_per_node={gpus}"] if gpus else []
    if settings.dry_run:
        print(shlex.join(command))
        if not writes:
            print("Add --output FOLDER to write the files that it reads.", file=sys.stderr)
    elif status := subprocess.run(command).returncode:
        raise oc.TrainingError(f"verl ended with status {status}. It ran as: {shlex.join(command)}")
    return oc.Run(folder, None, plan.tokenizer, [])


def _check_folder(folder: Path, resume: bool) -> bool:
    """Return whether a run has checkpoints there. The files of a dry run may be replaced."""
    if folder.exists() and not (folder / _CONFIG).exists() and any(folder.iterdir()):
        raise oc.UsageError(f"--output {folder} holds other files. Choose a new folder.")
    has_checkpoints = any(folder.glob("checkpoints/*"))
    if has_checkpoints and not resume:
        raise oc.UsageError(f"{folder} holds a run. Pass --resume, or choose a new --output.")
    return has_checkpoints


def _check_can_start(gpus: int, completions: int) -> None:
    for needed, is_there in {"the package verl": find_spec("verl"), "a GPU": gpus}.items():
        if not is_there:
            raise oc.UsageError(
                f"--backend verl needs {needed}, and there is none here. With --dry-run, it "
                "writes verl's files and prints the command."
            )
    if completions % gpus:
        raise oc.UsageError(
            f"verl cannot share a batch's {completions} completions among {gpus} GPUs. "
            "Change --batch-size or num_generations."
        )


def _write_inputs(
    draft: Path, folder: Path, settings: Any, plan: "oc.interop.Plan", bridge: Bridge
) -> int:
    """Write all but the config, and return the length of the longest prompt."""
    batches = in_batches("--steps", plan.steps, bridge.objective.steps_per_batch())
    if (drawn := batches * settings.batch_size) > MAX_DRAWN_ROWS:
        raise oc.UsageError(
            f"--backend verl writes out each row that the run draws, up to {MAX_DRAWN_ROWS:,}, "
            f"and this run draws {drawn:,}. Lower --steps or --epochs."
        )
    stop_ids = sorted(plan.stop_ids)
    try:
        scorer = oc.interop.Scorer(settings.reward, plan.tokenizer, stop_ids)
    except oc.UsageError as error:
        raise oc.UsageError(f"{error} --backend verl cannot run it.") from None
    rewards = {
        "rewards": settings.reward,
        "directory": os.getcwd(),
        "tokenizer": str(folder / "tokenizer"),
        "trusted": settings.trust_remote_code,
        "stop_ids": stop_ids,
    }
    (draft / "rewards.json").write_text(json.dumps(rewards, indent=2))
    (draft / "learning_rates.json").write_text(json.dumps(plan.learning_rates))
    loop = {"name": PREFIX, "_target_": "objectives_verl.agent_loop.TokenIdsLoop"}
    (draft / "agent_loop.yaml").write_text(yaml.safe_dump([loop]))

    min_p = sampling_filters(settings, bridge).get("min_p", 0.0)
    sampling = {"stop_token_ids": stop_ids, "min_p": min_p}
    writer = RowWriter(plan, scorer, bridge.sampling["max_new_tokens"], sampling)
    return max(
        writer.write(islice(plan.rows(), drawn), draft / "train.parquet"),
        writer.write(plan.held_out_rows(), draft / "eval.parquet"),
    )


def _write_config(draft: Path, folder: Path, config: dict[str, Any]) -> None:
    def check(key: str, value: Any) -> None:
        if isinstance(value, dict | list | tuple):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                check(f"{key}.{name}".lstrip("."), item)
        elif isinstance(value, str) and ("${" in value or value == "???"):
            # verl resolves its config more than once, so an escape would not last.
            raise oc.UsageError(f"verl's config would not keep {value!r} as text, in {key}.")

    check("", config)
    base = {
        "hydra": {"searchpath": ["pkg://verl.trainer.config"], "run": {"dir": str(folder)}},
        "defaults": ["ppo_trainer", "_self_"],
    }
    (draft / _CONFIG).write_text(yaml.safe_dump(base | config, sort_keys=False))
