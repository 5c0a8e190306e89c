"""Check that a model's mixers can hand their state across a fork, and its gradient back."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import nn

from objectives_core.models.compact import reporting_float32
from objectives_core.models.mixers import MixerPaths
from objectives_core.models.packing import Segment
from objectives_core.models.runner import Runner
from objectives_core.models.verify.varlen import probe_failure

# A path of 80 tokens. Two branches leave it after 70, and one of them forks again.
_SEGMENTS = [
    Segment(80, np.arange(80)),
    Segment(12, np.r_[:70, 80:92]),
    Segment(1, np.r_[:70, 80:86, 92]),
    Segment(10, np.r_[:70, 93:103]),
]
# From the branches, only a recurrent state reaches these tokens. A convolution is too short.
_DISTANT = slice(0, 64)


def carried_state_problem(runner: Runner) -> str | None:
    """Say why the mixers must start every path from its first token, if they must."""
    try:
        one_of_each = {type(mixer): mixer for mixer in runner.mixers}.values()
        exact = all(_is_exact(runner, mixer) for mixer in one_of_each)
    except Exception as error:
        return f"starting from a state {probe_failure(error)}"
    return None if exact else "starting from a state changes their results"


def _is_exact(runner: Runner, mixer: nn.Module) -> bool:
    shape = 2, 1, 103, runner.module.config.get_text_config().hidden_size
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    hidden, grad_output = noise.to(runner.device)
    results = []
    fused = runner.layer_patches().forwards(None, ()).get(mixer, mixer.forward)
    for carries_state, forward in ((False, mixer.forward), (True, fused)):
        paths = MixerPaths(_SEGMENTS, carries_state, runner.device)
        with torch.enable_grad(), reporting_float32():
            inputs = hidden.clone().requires_grad_()
            output = paths.forward(mixer, forward, nullcontext, inputs)
            (grad,) = torch.autograd.grad(output[:, 70:], inputs, grad_output[:, 70:])
        results.append((output.detach(), grad, grad[:, _DISTANT]))
    return all((b - a).norm() <= 1e-3 * a.norm() + 1e-12 for a, b in zip(*results, strict=True))
