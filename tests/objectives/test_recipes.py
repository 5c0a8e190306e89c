"""Sampling options, the GRPO family's options, the sampler's correction, and episodes."""

import copy
import statistics
from dataclasses import replace

import numpy as np
import pytest
import torch

import objectives_core as oc
from objectives_core.contract.rollout import Rollout
from objectives_core.contract.tokens import rows_of, tokens_from_rows
from objectives_core.models.language_model import ModelView
from objectives_core.testing.tiny import tiny_reward
from objectives_online import final_answer, length_penalty, regex
from objectives_online.scoring import soft_overlong_punishment
from support import assert_close, flat_gradient, start
from tiny import COMPLETIONS, PROMPTS, make_model, make_tokenizer, nudged, soon_stopping

SMALL = {"max_new_tokens": 5, "temperature": 0.7}
IS = "vllm_importance_sampling_"


def start_online(name, changes, model=None, data=PROMPTS, **options):
    fields = type(oc.get(name)).model_fields
    changes = SMALL | ({"num_generations": 3} if "num_generations" in fields else {}) | changes
    if name in ("gkd", "gold", "minillm"):
        options["teacher"] = (make_model(seed=3), make_tokenizer())
    if name not in ("gkd", "gold", "sdft"):
        options.setdefault("reward", tiny_reward)
    return start(oc.get(name, **changes), model or soon_stopping(), data, **options)


def plain_rows(model, field):
    """Yield each row's log-probs and entropies, from the model's own forward pass."""
    for (sequence,) in rows_of(field):
        logits = model(torch.tensor(sequence.ids)[None]).logits[0, sequence.scored - 1] / 0.7
        distribution = torch.distributions.Categorical(logits=logits, validate_args=False)
        yield distribution.log_prob(torch.tensor(sequence.targets)), distribution.entropy()


def assert_same_update(engine, prepared, expected_loss):
    metrics = engine.accumulate(prepared, 1, prepared=True)
    actual = flat_gradient(engine.policy.module)
    expected_loss.backward()
    expected = flat_gradient(engine.policy.module)
    assert expected.abs().max() > 1e-3
    assert_close(actual, expected, 3e-5)
    return metrics


@pytest.mark.parametrize("name", ["grpo", "ppo", "nash-md", "gkd", "gold", "sdft", "minillm"])
def test_sampling_options_reach_the_verb(name, monkeypatch):
    calls, sample = [], ModelView.sample

    def spy(self, prompts, **options):
        calls.append(options)
        return sample(self, prompts, **options)

    monkeypatch.setattr(ModelView, "sample", spy)
    filters = {"top_p": 0.9, "top_k": 4, "min_p": 0.01}
    changes = filters | {"stop": '["a", "\\n"]'} | ({"lmbda": 1} if name in ("gkd", "gold") else {})
    engine, batch = start_online(name, changes, data=COMPLETIONS[:2])
    assert engine.accumulate(batch, 1).get("ratio", 1) == pytest.approx(1, abs=1e-5)
    assert calls
    assert all(call.items() >= (filters | {"stop": ("a", "\n")}).items() for call in calls)


def test_stop_takes_a_string_or_a_list():
    for given, expected in [("[INST]", ("[INST]",)), ("a,b", ("a,b",)), (["a", "b"], ("a", "b"))]:
        assert oc.get("grpo", stop=given).stop == expected
    with pytest.raises(oc.UsageError, match="cannot be empty"):
        oc.get("grpo", stop="")
    with pytest.raises(oc.UsageError, match="starts as a list"):
        oc.get("grpo", stop='["a", "b"')


@pytest.mark.parametrize("name", ["grpo", "gmpo", "sapo", "vespo"])
@pytest.mark.parametrize(("share", "budget"), [(1.0, 4096), (0.3, 30)])
def test_entropy_bonus_and_mask_equal_the_plain_formulas(name, share, budget):
    changes = {"entropy_coef": 0.5, "top_entropy_quantile": share}
    engine, batch = start_online(name, changes, token_budget=budget)
    model = nudged(engine.policy.module)
    prepared = engine.prepare(batch)
    logprobs, entropies = zip(*plain_rows(model, prepared.completion), strict=True)
    entropy = torch.cat(entropies)
    # A group's first tokens have the same entropy, up to rounding.
    threshold = entropy.detach().quantile(1 - share)
    high = entropy >= threshold
    if share < 1:
        ours = prepared.high_entropy[prepared.completion.mask]
        assert ((entropy - threshold).abs()[ours != high] < 1e-5).all()
        high = ours
    masks = high.split(list(map(len, logprobs)))
    rows = [-a * (x * m).sum() for a, x, m in zip(prepared.advantage, logprobs, masks, strict=True)]
    divisors = {
        "gmpo": [max(m.sum(), 1) * len(rows) for m in masks],
        "sapo": [len(m) * len(rows) for m in masks],
    }.get(name, [len(entropy)] * len(rows))
    loss = sum(row / n for row, n in zip(rows, divisors, strict=True)) - 0.5 * entropy[high].mean()
    metrics = assert_same_update(engine, prepared, loss)
    assert_close(metrics["entropy"], entropy.mean())


def test_gdpo_normalises_each_reward_in_its_group_and_the_sum_over_the_batch():
    big, small = [0, 100, 300, 5, 5, 5, None, 2, 9], [1, 0, None, 0, 1, 1, None, 3, 3]

    def first(completions):
        return big

    def second(completions):
        return small

    def standard(values):
        known = [x for x in values if x is not None]
        mean, std = statistics.mean(known), statistics.stdev(known)
        return [0 if x is None else (x - mean) / (std + 1e-4) for x in values]

    changes = {"multi_objective_aggregation": "normalize_then_sum"}
    engine, batch = start_online("sapo", changes, data=PROMPTS[:3], reward=[first, (2, second)])
    a, b = ([x for n in (0, 3, 6) for x in standard(v[n : n + 3])] for v in (big, small))
    summed = [None if n == 6 else a[n] + 2 * b[n] for n in range(9)]
    prepared = engine.prepare(batch)
    assert_close(prepared.advantage, standard(summed))
    assert prepared.reward[:3].tolist() == [2, 100, 300]


def varies_on_some_rows(completions, varies):
    return [n % 3 * flag for n, flag in enumerate(varies)]


@pytest.mark.parametrize(
    ("flags", "max_refills", "expected"),
    [
        ("100111", 8, {"refills": 1, "kept_groups": 2, "dropped_groups": 2, "surplus_groups": 0}),
        ("101100", 8, {"refills": 1, "kept_groups": 2, "dropped_groups": 1, "surplus_groups": 1}),
        ("000111", 1, {"refills": 1, "kept_groups": 1, "dropped_groups": 3, "reward": 1}),
        ("000011", 1, {"skipped": 1, "dropped_groups": 4, "sampled_reward": 0}),
    ],
)
def test_dynamic_sampling_refills_up_to_its_bound(
    flags, max_refills, expected, tmp_path, monkeypatch
):
    scored, logprobs = [], ModelView._logprobs

    def spy(self, fields, temperature):
        if self.context.phase == "prepare" and self.context.num_updates:
            scored.append(len(fields[0]))
        return logprobs(self, fields, temperature)

    monkeypatch.setattr(ModelView, "_logprobs", spy)
    rows = [{"prompt": f"{n}:", "varies": int(flag)} for n, flag in enumerate(flags)]
    changes = {"dynamic_sampling": True, "max_refills": max_refills, "beta": 0.1}
    run = oc.train(
        oc.get("grpo", num_generations=3, **SMALL, **changes),
        **{"model": soon_stopping(), "tokenizer": make_tokenizer(), "output": tmp_path},
        **{"data": rows, "eval_data": rows, "reward": varies_on_some_rows, "shuffle": False},
        **{"batch_size": 2, "steps": 1, "quiet": True, "device": "cpu"},
    )
    (line,) = run.metrics
    assert line.items() >= expected.items()
    assert scored == [3 * line["kept_groups"]] * (not line.get("skipped"))
    assert line.get("flat_groups", 0) == 0
    assert line["eval_flat_groups"] == pytest.approx(flags.count("0") / 6)


def with_sampler_logprobs(field, logprobs):
    """Give each row but the first these log-probs, as a sampler would have."""
    rows = [rows_of(field)[0]]
    for (sequence,), values in zip(rows_of(field)[1:], logprobs[1:], strict=True):
        rollout = Rollout(sequence.ids[:1], True, values.detach().numpy().astype(np.float32))
        rows.append((replace(sequence, rollout=rollout if len(values) else None),))
    return tokens_from_rows(tuple(rows), grouped=False, device=torch.device("cpu"))


@pytest.mark.filterwarnings("ignore:.*without a --sampler")
@pytest.mark.parametrize(
    ("name", "mode", "changes"),
    [
        ("grpo", "token_truncate", {"mask_truncated_completions": True}),
        ("grpo", "sequence_mask", {"passes": 2}),
        ("sapo", "token_mask", {}),
        ("vespo", "token_mask", {}),
        ("gmpo", "token_truncate", {}),
        ("rloo", "token_truncate", {"beta": 0}),
        ("rloo", "sequence_truncate", {"beta": 0}),
        ("ppo", "token_truncate", {"vf_coef": 0}),
        ("minillm", "token_truncate", {"single_step_decomposition": False}),
    ],
)
def test_the_gradient_is_weighted_for_a_stale_sampler(name, mode, changes):
    changes = changes | {f"{IS}mode": mode, f"{IS}clip_max": 1.1, f"{IS}clip_min": 0.8}
    engine, batch = start_online(name, changes, token_budget=12)
    model = engine.policy.module
    prepared = engine.prepare(batch)
    field = prepared.completion
    logprobs = [x for x, _ in plain_rows(model, field)]
    stale = [x for x, _ in plain_rows(nudged(copy.deepcopy(model)), field)]
    prepared = prepared.replace(completion=with_sampler_logprobs(field, stale))

    gaps = [(x - y).detach() for x, y in zip(logprobs, stale, strict=True)]
    gaps[0] = torch.zeros_like(gaps[0])
    ratios = [gap.sum().exp().expand_as(gap) if "sequence" in mode else gap.exp() for gap in gaps]
    weights = [r * (r >= 0.8) * (r <= 1.1) if "mask" in mode else r.clamp(0.8, 1.1) for r in ratios]
    if name == "minillm":
        teacher = [x.detach() for x, _ in plain_rows(make_model(seed=3), field)]
        parts = zip(prepared.task_advantage, teacher, logprobs, strict=True)
        advantages = [a + p - q.detach() for a, p, q in parts]
    else:
        parts = zip(prepared.advantage, logprobs, strict=True)
        advantages = [a[: len(x)] if a.ndim else a for a, x in parts]
    loss = 0
    for x, w, a in zip(logprobs, weights, advantages, strict=True):
        if name == "vespo":
            k, decay, whole = *((3, 2) if a < 0 else (2, 3)), w[w > 0].prod()
            w = (w > 0) * whole**k * (decay * (1 - whole)).exp()
        by_row = {"sapo": len(x), "gmpo": len(x), "rloo": 1}.get(name)
        loss = loss - (w * a * x).sum() / (by_row * len(field) if by_row else field.lengths.sum())
    metrics = assert_same_update(engine, prepared, loss)
    assert_close(metrics["sampler_gap"], torch.cat(gaps).abs().mean())
    assert_close(metrics["sampler_weight"], torch.cat(weights).mean())
    assert 0 < metrics["sampler_clipped"] < 1


class Biased(oc.Sampler):
    """Writes two fixed tokens, and reports log-probs 0.01 under the model's."""

    def generate(self, requests):
        model, samples = soon_stopping(), []
        for number, request in enumerate(requests):
            ids = [10 + number % 3, 1]
            logits = model(torch.tensor([request.prompt + ids])).logits[0, -3:-1]
            samples.append(oc.Sample(ids, (logits.log_softmax(-1)[[0, 1], ids] - 0.01).tolist()))
        return samples


def test_a_samplers_logprobs_are_corrected_for_with_no_old_logprobs(tmp_path, capsys):
    def first_step(folder, **changes):
        return oc.train(
            oc.get("grpo", num_generations=3, **changes),
            **{
                "model": soon_stopping(),
                "tokenizer": make_tokenizer(),
                "output": tmp_path / folder,
            },
            **{"data": PROMPTS, "reward": lambda completions: list(range(len(completions)))},
            **{"sampler": Biased(), "steps": 1, "quiet": True, "device": "cpu"},
        ).metrics[0]

    on, off = first_step("on"), first_step("off", top_k=9, **{f"{IS}correction": False})
    assert capsys.readouterr().err.count("narrowed distribution") == 1
    assert on["sampler_gap"] == off["sampler_gap"] == pytest.approx(0.01, abs=1e-5)
    assert on["grad_norm"] / off["grad_norm"] == pytest.approx(np.exp(0.01), abs=1e-4)


@pytest.mark.parametrize(
    ("sample", "message"), [("text", "list of `Sample`"), (oc.Sample([5], [0.3]), "at most 0")]
)
def test_a_samplers_wrong_answer_stops_the_run(sample, message, train):
    sampler = type("Wrong", (oc.Sampler,), {"generate": lambda _, asked: [sample] * len(asked)})
    with pytest.raises(oc.TrainingError, match=message):
        train("grpo", data=PROMPTS, reward=tiny_reward, sampler=sampler)


def test_nash_md_refuses_a_sampler_before_any_weights_load(model_folder, tmp_path, monkeypatch):
    monkeypatch.delattr("objectives_core.api.build_engine")
    options = {"model": model_folder, "data": PROMPTS, "reward": tiny_reward, "output": tmp_path}
    with pytest.raises(oc.UsageError, match="mix"):
        oc.train("nash-md", sampler=Biased(), **options)


class TwoTurns(oc.Environment):
    def reset(self, **row):
        self.turns = 0

    def step(self, action):
        self.turns += 1
        return "go on", 0.0, self.turns == 2


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("grpo", {"mask_truncated_completions": True, "top_entropy_quantile": 0.5}),
        ("grpo-replay", {"top_entropy_quantile": 0.5}),
        ("ppo", {}),
        ("online-dpo", {}),
        ("minillm", {}),
        ("sdft", {}),
    ],
)
def test_episodes_keep_their_unscored_observations(name, changes):
    rows = [{"prompt": [{"role": "user", "content": c}], "completion": "x"} for c in "abc"]
    batches = []

    def flat_after_the_first_batch(completions):
        batches.append(completions)
        return [n * (len(batches) == 1) for n in range(len(completions))]

    options = {} if name == "sdft" else {"reward": flat_after_the_first_batch}
    changes = changes | {"max_new_tokens": 12}
    engine, batch = start_online(name, changes, data=rows, environment=TwoTurns, **options)
    prepared = engine.prepare(batch)
    if name == "grpo-replay":
        prepared = engine.prepare(batch, step=2)
        assert prepared.advantage.any()
    names = {"online-dpo": ["first", "second"], "sdft": ["sampled", "teacher_prompt"]}
    for field in (getattr(prepared, key) for key in names.get(name, ["completion"])):
        gaps = [
            make_tokenizer().decode(np.delete(s.ids, s.scored)[s.scored[0] :])
            for (s,) in rows_of(field)
            if len(s.scored)
        ]
        assert any(gaps)
        assert all("go on" in gap for gap in gaps if gap)
    metrics = engine.accumulate(prepared, 1, prepared=True)
    assert metrics.get("ratio", 1) == pytest.approx(1, abs=1e-5)
    assert metrics["completion_length"] <= 12


def test_built_in_rewards_read_only_the_policys_turns():
    turns = [("assistant", "try 3"), ("tool", "secret 4"), ("assistant", None), ("user", "again")]
    turns += [("assistant", "5"), ("user", "it was 7")]
    episode = [{"role": role, "content": content} for role, content in turns]
    assert final_answer([episode] * 2, ["5", "7"]) == [1, 0]
    assert [regex(pattern)([episode]) for pattern in ("try.*5$", "secret")] == [[1], [0]]
    assert length_penalty()([episode]) == [-0.006]


def test_the_overlong_penalty_falls_linearly_to_minus_one():
    completions = [[0] * length for length in (5, 6, 7, 10, 11)]
    assert soft_overlong_punishment(10, 4)(completions) == [0, 0, -0.25, -1, -1]
    assert soft_overlong_punishment(10, 0)(completions) == [0, 0, 0, 0, -1]
