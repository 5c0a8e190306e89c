"""The self-check: find the fastest plan whose values and gradients equal the model's own."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from objectives_core.contract.tokens import TokenSequence
from objectives_core.errors import UsageError, one_line
from objectives_core.hf_utils import unwrap_peft
from objectives_core.models import heap
from objectives_core.models.activation_checkpoint import adapted_experts, checkpoint_layers
from objectives_core.models.attention import MaskRule, NotSupported
from objectives_core.models.compact import reporting_float32
from objectives_core.models.lm_head import LogitTransform, measure_logit_transform
from objectives_core.models.packing import PACKED_LAYOUTS, Layout
from objectives_core.models.quantized import is_quantized
from objectives_core.models.runner import ExecutionPlan, Runner, RuntimeConfig
from objectives_core.models.scorer import ScoreRunner, classifier_forward, token_head
from objectives_core.models.verify.mixers import carried_state_problem
from objectives_core.models.verify.varlen import probe_failure, varlen_problem

# Relative to the largest value. Rounding in float32 stays well below both.
_VALUE_TOLERANCE = 3e-5
_GRADIENT_TOLERANCE = 1e-3
FLOAT32 = RuntimeConfig(torch.float32, token_budget=2**31, checkpointing="off")


class _Probe:
    """Compares plans with the model's own forward, on three short sequences.

    Two of them share a prefix. Bystander tokens, which the loss must not depend on, have ids of
    their own, so any gradient on those ids is a leak, however small. They fill the first sequence,
    and for a language model they end the other two.
    """

    NUM_BYSTANDERS = 4

    def __init__(self, runner: Runner, name: str) -> None:
        self.runner, self.scoring = replace(runner, runtime=FLOAT32), type(runner) is ScoreRunner
        self._ids = ids = probe_ids(runner.module)
        pad = runner.module.config.get_text_config().pad_token_id if self.scoring else None
        rng = np.random.default_rng(0)

        def words(count: int) -> list[int]:
            return list(rng.choice([n for n in ids[self.NUM_BYSTANDERS :] if n != pad], count))

        bystanders = [n for n in ids[: self.NUM_BYSTANDERS] if n != pad]
        prefix, ending = words(5), [] if self.scoring else bystanders[:1]
        self._sequences = [
            TokenSequence.of((bystanders * 3)[:8], range(1, 8)),
            TokenSequence.of(prefix + words(6) + ending, range(5, 11)),
            TokenSequence.of(prefix + words(4) + ending, [3, 5, 6, 7, 8]),
        ]
        try:
            # Or autograd would save peft's merged copy of all experts, once for each sequence.
            with checkpoint_layers(adapted_experts(runner.layers), reporting_float32):
                self._values, self._grad = self._measure(self._own_forward)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            reason = one_line(error)
            raise UsageError(f"{name} does not run on token ids alone: {reason}.") from error
        if not (self._values.isfinite().all() and self._grad.isfinite().all()):
            raise UsageError(f"{name} gives NaN or infinite values. Its weights may be damaged.")
        if self._grad[: self.NUM_BYSTANDERS].any():
            raise UsageError(f"{name} lets tokens see later ones. Use a causal language model.")

    def mismatch(self, plan: ExecutionPlan) -> str | None:
        """Say how `plan` differs from the model's own forward, if it does."""
        try:
            values, grad = self._measure(replace(self.runner, plan=plan))
        except NotSupported as reason:
            return str(reason)
        except Exception as error:
            if MaskRule.__name__ in str(error):
                return "its layers work on the attention mask themselves"
            return f"its forward {probe_failure(error)}"
        if grad[: self.NUM_BYSTANDERS].any():
            return "its state crosses from one sequence into the next"
        if values_differ(values, self._values):
            what = "scores" if self.scoring else "log-probs"
            return (
                f"{what} differ from its own forward by {(values - self._values).abs().max():.2g}"
            )
        gap = (grad - self._grad).abs().max()
        if not gap <= _GRADIENT_TOLERANCE * self._grad.abs().max():
            return f"gradients differ from its own forward by {gap:.2g}"
        return None

    def _measure(self, run: Callable[[list[TokenSequence]], list[Tensor]]) -> tuple[Tensor, Tensor]:
        """Return the log-probs or scores, and the gradient on each probe id's embedding."""
        offsets: list[Tensor] = []  # Zeros added to the embeddings, which may be frozen.

        def add_offsets(_: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if not offsets:
                offsets.append(output.new_zeros(len(self._ids), output.shape[-1]).requires_grad_())
            return output + offsets[0][(inputs[0] - self._ids[0]) % len(self._ids)]

        embedding = self.runner.module.get_input_embeddings()
        with torch.enable_grad(), embedding.register_forward_hook(add_offsets):
            ignored, *counted = run(self._sequences)
            values = torch.cat(counted)
            weights = torch.linspace(0.5, 1.5, len(values), device=self.runner.device)
            (grad,) = torch.autograd.grad(values @ weights, offsets)
        return torch.cat([ignored, values]).detach(), grad

    def _own_forward(self, sequences: list[TokenSequence]) -> list[Tensor]:
        module, results = self.runner.module, []
        for sequence in sequences:
            ids, scored = self.runner.tensor(sequence.ids), self.runner.tensor(sequence.scored)
            if self.scoring:
                results.append(classifier_forward(module, input_ids=ids[None])[0].float())
            else:
                logits = module(input_ids=ids[None], use_cache=False).logits[0]
                results.append(logits.float().log_softmax(-1)[scored - 1, ids[scored]])
        return results


def choose_plan(runner: Runner, name: str) -> tuple[ExecutionPlan, list[str]]:
    """Return the fastest plan that equals the model's own forward, and why no faster one does."""
    dequantises = runner.device.type == "cpu" and is_quantized(runner.module)
    bounded = heap.trimming_in_autograd() if dequantises else nullcontext()
    with true_float32(runner.device), _noise_in_zero_weights(runner), bounded:
        return _fastest_exact_plan(_Probe(runner, name), name)


def _fastest_exact_plan(probe: _Probe, name: str) -> tuple[ExecutionPlan, list[str]]:
    module, obstacle = probe.runner.module, packing_obstacle(probe.runner.module)
    if not probe.scoring:
        transform = measure_logit_transform(module, module.get_output_embeddings())
    elif token_head(module):
        transform = LogitTransform()
    else:
        transform, obstacle = None, "it scores a sequence as a whole, not at its last token"
    refused: dict[str, list[Layout]] = {}
    for layout in list(Layout)[list(Layout).index(probe.runner.plan.layout) :]:
        problem = obstacle if layout in PACKED_LAYOUTS else None
        # A classifier's own pooling cannot read a packed row.
        heads = [transform] if probe.scoring and layout in PACKED_LAYOUTS else [transform, None]
        for plan in [] if problem else dict.fromkeys(ExecutionPlan(layout, head) for head in heads):
            # Fused layers first: they are nearly always exact, and then one probe is enough.
            fused = replace(plan, fused_layers=probe.runner.fused.has_fused_layers)
            problem = fused_problem = probe.mismatch(fused)
            if fused_problem and fused != plan:
                problem = probe.mismatch(plan)
            if problem is None:
                plan, varlen_reasons = _add_varlen(probe, plan if fused_problem else fused)
                plan, state_reasons = _add_carried_state(probe, plan)
                plan = replace(plan, unbatched_from=_length_matters_from(module.config))
                reasons = _explain(refused, plan, probe.scoring)
                if fused_problem:
                    reasons.append(f"no shortcuts, as with them {fused_problem}")
                return plan, reasons + varlen_reasons + state_reasons
        refused.setdefault(str(problem), []).append(layout)
    raise UsageError(f"{name} cannot be run exactly: {problem}. Use another model.")


def _add_varlen(probe: _Probe, plan: ExecutionPlan) -> tuple[ExecutionPlan, list[str]]:
    """Return the plan with each varlen attention kernel that is exact, and why any other is not."""
    runner = replace(probe.runner, plan=plan)
    offered = runner.fused.varlen_dtypes if plan.layout in PACKED_LAYOUTS else ()
    problems = {dtype: varlen_problem(runner, dtype) for dtype in offered}
    fused = replace(plan, varlen_dtypes=frozenset(d for d, why in problems.items() if why is None))
    if fused.varlen_dtypes and (problem := probe.mismatch(fused)):
        return plan, [f"no fused attention, as with it {problem}"]
    return fused, [f"no fused attention in {d}, as {why}" for d, why in problems.items() if why]


def _add_carried_state(probe: _Probe, plan: ExecutionPlan) -> tuple[ExecutionPlan, list[str]]:
    """Let recurrent layers hand their state across forks if that is exact, or say why not."""
    if plan.layout is not Layout.TREE or not probe.runner.mixers:
        return plan, []
    carrying = replace(plan, carries_state=True)
    runner = replace(probe.runner, plan=plan)
    if problem := carried_state_problem(runner) or probe.mismatch(carrying):
        return plan, [f"its recurrent layers read a shared prefix for each branch, as {problem}"]
    return carrying, []


def _explain(refused: dict[str, list[Layout]], plan: ExecutionPlan, scoring: bool) -> list[str]:
    reasons = [f"not {' or '.join(layouts)}, as {why}" for why, layouts in refused.items()]
    if plan.logit_transform is None and not scoring:
        reasons.append("full logits, as its head is more than a linear layer, scale and soft cap")
    if (length := plan.unbatched_from) is not None:
        reasons.append(f"sequences from {length} tokens run alone, as their length matters")
    return reasons


def run_probe(runner: Runner, probe: Callable[[Runner], str | None]) -> str | None:
    """Run `probe` in true float32, and return the problem that it reports or runs into."""
    plan = replace(runner.plan, unbatched_from=None)
    try:
        with torch.no_grad(), true_float32(runner.device):
            runner = replace(runner, plan=plan, runtime=FLOAT32, router_losses=None)
            image_cache = runner.vision.probe_cache if runner.vision else None
            return probe(replace(runner, image_cache=image_cache))
    except Exception as error:
        return f"its forward {probe_failure(error)}"


def probe_ids(module: Any) -> list[int]:
    """Pick ordinary token ids, away from the special ones at either end of a vocabulary."""
    vocab_size = module.config.get_text_config().vocab_size
    count = min(24, vocab_size)
    first = min(1000, (vocab_size - count) // 2)
    return list(range(first, first + count))


def values_differ(actual: Tensor, expected: Tensor) -> bool:
    tolerance = _VALUE_TOLERANCE * expected.abs().max().clamp(min=1)
    return not (actual - expected).abs().max() <= tolerance  # True for NaN too.


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """Disable the caller's autocast and TF32, which round by more than the tolerances."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        matmul.fp32_precision = before


@contextmanager
def _noise_in_zero_weights(runner: Runner) -> Iterator[None]:
    """Randomise `lora_B` or a score head that is still zero, as zeros would hide differences."""
    backbone = set(unwrap_peft(runner.module).base_model.parameters())
    scoring = type(runner) is ScoreRunner
    zeros = [
        parameter
        for name, parameter in runner.module.named_parameters()
        if (".lora_B." in name or (scoring and parameter not in backbone)) and not parameter.any()
    ]
    originals = [parameter.data for parameter in zeros]
    for parameter in zeros:
        noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
        parameter.data = noise.to(parameter) / 50
    try:
        yield
    finally:
        for parameter, original in zip(zeros, originals, strict=True):
            parameter.data = original


def packing_obstacle(module: Any) -> str | None:
    """Name what rules out a packed layout, although a short probe could miss it."""
    base = unwrap_peft(module)
    if "position_ids" not in inspect.signature(base.forward).parameters:
        return "its forward takes no position ids"
    if getattr(base.config.get_text_config(), "attn_temperature_tuning", False):
        return "it scales attention by a token's place in the row"
    return None


def _length_matters_from(config: Any) -> int | None:
    """Find the length from which outputs depend on the longest sequence in the forward pass."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    # Sparse attention keeps the top k keys, and how ties fall depends on the padded width.
    top_k = getattr(config, "index_topk", None)
    lengths = [top_k] if isinstance(top_k, int) else []
    if getattr(config, "attn_temperature_tuning", False):
        lengths.append(config.floor_scale - 1)  # From here, left padding would scale attention.
    # There is either one set of RoPE parameters, or one per layer type.
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        rope_type = str(parameters.get("rope_type", ""))
        if "dynamic" in rope_type:
            lengths.append(config.max_position_embeddings)
        elif rope_type == "longrope":
            lengths.append(parameters["original_max_position_embeddings"])
    return min(lengths, default=None)
