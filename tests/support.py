"""Drive the engine for one batch, and compare results."""

import multiprocessing
import os
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

import plain
from objectives_core.config.settings import TrainSettings
from objectives_core.contract.schema import data_fields
from objectives_core.contract.tokens import sequences_of
from objectives_core.data.columns import ColumnMap
from objectives_core.data.dataset import TokenDataset
from objectives_core.data.mixture import open_sources
from objectives_core.data.preprocess import Options
from objectives_core.kernels import FusedAttention
from objectives_core.models.context import StepContext
from objectives_core.models.language_model import ModelView
from objectives_core.testing.harness import Stepper
from objectives_core.testing.tiny import tiny_reward
from objectives_core.training.build import build_engine
from objectives_core.training.run_spec import Process, RunSpec
from objectives_core.training.sampling_setup import started_sampler
from objectives_core.training.state import TrainState
from tiny import COMPLETIONS, PAIRS, make_model, make_tokenizer, nudged

ROOT = Path(__file__).parent.parent
REAL_DATA = Path(os.environ.get("OBJECTIVES_TEST_DATA", ""))
needs_real_data = pytest.mark.skipif(
    Path() == REAL_DATA, reason="set OBJECTIVES_TEST_DATA to a folder of the public data files"
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class _Inspected(ModelView):
    """Gives a test the module without turning the caches off, as a plugin's access does."""

    @property
    def module(self):
        return self.runner.module


@dataclass(frozen=True)
class Driver(Stepper):
    """Computes a batch's gradient without an update, and gives the models as hooks see them."""

    @property
    def models(self):
        context = StepContext(self.state.token_budget, self.engine.dist)
        return {role: ModelView(model, context) for role, model in self.engine.models.items()}

    @property
    def policy(self):
        return _Inspected(
            self.engine.policy, StepContext(self.state.token_budget, self.engine.dist)
        )

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def with_objective(self, objective):
        return replace(self, engine=replace(self.engine, objective=objective))

    def split(self, batch):
        """Return the row numbers of each micro-batch."""
        return self.engine.split_batch(batch, self.state.token_budget)[0]


def start(objective, model, data, **options):
    """Return a `Driver` for the engine that `train` would build, and all of `data` as one batch."""
    options = {"precision": "fp32", "device": "cpu", "tokenizer": make_tokenizer()} | options
    settings = TrainSettings.of(model=model, data=data, output="unused", **options)
    spec = RunSpec.resolve(objective, settings, Process.start(settings))
    with started_sampler(spec) as spec:
        dataset, engine = spec.read(data), build_engine(spec)
    driver = Driver(engine, TrainState(engine.token_budget), dataset)
    return driver, dataset.batch(range(len(dataset)), engine.device)


def forked(function, *arguments):
    """Run `function` in a fork, which need not import anything again, and return its exit code."""

    def run():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        function(*arguments)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(120)
    process.kill()
    return process.exitcode


def spoil_shared_prefixes(monkeypatch):
    """Make attention wrong on the tree layout alone."""
    original = FusedAttention.attend

    def wrong_with_a_shared_prefix(self, inputs):
        return original(self, inputs) * (1 if self.key_index is None else 1.1)

    monkeypatch.setattr(FusedAttention, "attend", wrong_with_a_shared_prefix)


def take_gradients(model):
    """Return each trainable parameter's gradient by name, and clear `.grad`."""
    gradients = {
        name: torch.zeros_like(p) if p.grad is None else p.grad
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    model.zero_grad()
    return gradients


def flat_gradient(model):
    """Return all gradients as one vector, and clear `.grad`."""
    return torch.cat([gradient.flatten() for gradient in take_gradients(model).values()])


def assert_close(actual, expected, tolerance=1e-5, name=""):
    """Assert closeness: the tolerance is absolute, or relative if the largest value is above 1."""
    actual, expected = torch.as_tensor(actual).cpu(), torch.as_tensor(expected).detach().cpu()
    assert actual.shape == expected.shape, name
    gap = (actual - expected).abs().max().item()
    assert gap <= tolerance * max(1.0, expected.abs().max().item()), f"{name} is off by {gap}"


def assert_matches(engine, batch, plain_loss, tolerance=1e-5):
    """Assert that the engine's loss and every gradient equal those of `plain_loss(module)`."""
    policy = engine.policy.module
    metrics = engine.accumulate(batch, step=1)
    actual = take_gradients(policy)
    expected_loss = plain_loss(policy)
    expected_loss.backward()
    expected = take_gradients(policy)
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-3
    assert_close(metrics["loss"], expected_loss, tolerance, "loss")
    for name, gradient in expected.items():
        assert_close(actual[name], gradient, tolerance, name)
    return metrics


def check_sft(engine, batch, tokenizer):
    """Perturb the policy, and compare with plain SFT on `COMPLETIONS`."""
    nudged(engine.policy.module)
    assert_matches(engine, batch, lambda m: plain.loss("sft", m, None, tokenizer, COMPLETIONS))


def check_dpo(engine, batch, reference, tokenizer):
    """Perturb the policy, and compare with plain DPO on `PAIRS`."""
    nudged(engine.policy.module)
    assert_matches(
        engine, batch, lambda m: plain.loss("dpo-sigmoid", m, reference, tokenizer, PAIRS)
    )


def check_objective(name, tokenizer, model=None, **options):
    """Start an engine, perturb its policy, and compare with the objective's plain loss."""
    rows = COMPLETIONS if name == "sft" else PAIRS
    engine, batch = start(name, model or make_model(), rows, **options)
    nudged(engine.policy.module)
    reference = make_model().to(engine.device)
    assert_matches(engine, batch, lambda m: plain.loss(name, m, reference, tokenizer, rows))
    return engine, batch


def policy_and_prompts(model=None, **options):
    engine, batch = start("sft", model or make_model(), COMPLETIONS, **options)
    return engine.policy, batch.prompt


def greedy_decode(model, prompt_ids, max_new_tokens):
    """Decode with no KV cache, up to the tiny tokenizer's EOS id of 1."""
    completion = []
    while len(completion) < max_new_tokens and completion[-1:] != [1]:
        logits = model(torch.tensor([prompt_ids + completion]), use_cache=False).logits
        completion.append(int(logits[0, -1].argmax()))
    return completion


def reward_with_flat_groups(prompts, completions):
    """Give 0 to every rollout of some prompts, so that their groups have no advantage."""
    pairs = zip(prompts, tiny_reward(completions), strict=True)
    return [value if "c" in prompt else 0 for prompt, value in pairs]


def metric_values(run, name):
    return [line[name] for line in run.metrics]


def read(schema, data, tokenizer=None, max_length=1024, **renames):
    """Return the rows as one batch, and the report on them."""
    sources = open_sources(data, renames, known_columns=ColumnMap(data_fields(schema), {}).names)
    dataset = TokenDataset(sources, schema, tokenizer or make_tokenizer(), Options(max_length))
    return dataset.batch(range(len(dataset)), torch.device("cpu")), dataset.report


def marked(field, tokenizer=None):
    """Decode each sequence, with [brackets] around the tokens in its loss mask."""
    tokenizer = tokenizer or make_tokenizer()
    texts = []
    for sequence in sequences_of(field):
        pieces = [tokenizer.decode([token]) for token in sequence.ids]
        for position in sequence.scored:
            pieces[position] = f"[{pieces[position]}]"
        texts.append("".join(pieces).replace("][", ""))
    return texts
