"""The self-check for images: find the fastest way to take them that equals the model's own."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from objectives_core.contract.tokens import TokenSequence
from objectives_core.errors import UsageError, one_line
from objectives_core.models.packing import PACKED_LAYOUTS, Layout
from objectives_core.models.runner import ExecutionPlan, Runner
from objectives_core.models.scorer import ScoreRunner, classifier_forward
from objectives_core.models.verify.self_check import run_probe, true_float32, values_differ
from objectives_core.models.vision import ImagePlan, Vision

# Of two shapes, as positions may follow them; and narrow, so that they make few tiles.
_SIZES = ((224, 56), (56, 168))


class ImageProbe:
    """A sequence with two images of noise, as the model's own processor gives it."""

    def __init__(self, vision: Vision) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="objectives-")
        processor, slot = vision.processor, vision.processor.slot
        files = [processor.noise(Path(self._folder.name), size) for size in _SIZES]
        self.inputs = processor.together(files, f"One{slot}and two{slot}are here, at last")
        ids = self.inputs["input_ids"][0].numpy()
        first, second = images = processor.place(ids.tolist(), files)
        self.sequence = TokenSequence(ids, np.arange(second.end, len(ids)), images=images)
        self.with_one_image = TokenSequence(
            ids[: first.end + 1], np.array([first.end]), images=(first,)
        )


def choose_image_plan(
    runner: Runner, probe: ImageProbe, name: str
) -> tuple[ExecutionPlan, list[str]]:
    """Return the runner's plan, or a slower one if images need it, and why."""
    try:
        with torch.no_grad(), true_float32(runner.device):
            expected = _own_forward(runner, probe)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        has_options = runner.vision and runner.vision.processor.options
        how = " with this --processor-option" if has_options else ""
        raise UsageError(f"{name} does not run on images{how}: {one_line(error)}.") from error
    plan, reasons = runner.plan, list[str]()
    padded = replace(plan, layout=Layout.PLAIN) if plan.layout in PACKED_LAYOUTS else plan
    tiers = [
        ([replace(plan, images=ImagePlan(bidirectional=x)) for x in (False, True)], "not packed"),
        ([replace(padded, images=ImagePlan())], "each image is encoded at every use"),
        ([replace(padded, images=ImagePlan(encodes_once=False))], ""),
    ]
    for candidates, cost in tiers[padded is plan :]:
        for candidate in candidates:
            problem = run_probe(
                replace(runner, plan=candidate), partial(_mismatch, probe, expected)
            )
            if problem is None:
                return candidate, reasons
        reasons.append(f"{cost}, as otherwise {problem}")
    raise UsageError(f"{name} cannot be run exactly on images: {problem}. Use another model.")


def _own_forward(runner: Runner, probe: ImageProbe) -> Tensor:
    inputs = {name: value.to(runner.device) for name, value in probe.inputs.items()}
    if isinstance(runner, ScoreRunner):
        return classifier_forward(runner.module, **inputs)[0].float()
    logits, scored = runner.module(**inputs, use_cache=False).logits[0], probe.sequence.scored
    return logits[scored - 1].float().log_softmax(-1)[range(len(scored)), probe.sequence.targets]  # type: ignore[no-any-return]


def _mismatch(probe: ImageProbe, expected: Tensor, runner: Runner) -> str | None:
    """The shorter sequence makes the other branch off after its first image."""
    actual = runner([probe.with_one_image, probe.sequence])[1]
    if values_differ(actual, expected):
        gap = (actual - expected).abs().max()
        return f"values after an image differ from its own forward by {gap:.2g}"
    return None
