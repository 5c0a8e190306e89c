"""On a GPU: the kernels equal the plain forward, and the objectives train as on the CPU."""

import pytest
import torch

import objectives_core as oc
import plain
from objectives_core.kernels import varlen_attention
from objectives_core.testing.tiny import tiny_reward
from support import assert_close, assert_matches, flat_gradient, metric_values, needs_cuda, start
from tiny import COMPLETIONS, PAIRS, PROMPTS, make_model, make_tokenizer, nudged, soon_stopping

pytestmark = needs_cuda
# On CUDA, `auto` uses varlen attention alone, and `on` adds the fused layers.
with_and_without_fused_layers = pytest.mark.parametrize("kernels", ["auto", "on"])
# Longer than a kernel's tiles.
LONG = [row | {"prompt": row["prompt"] * 5, "chosen": row["chosen"] * 3} for row in PAIRS]
LABELLED = [row | {"label": n % 3 == 0} for n, row in enumerate(COMPLETIONS)]


@pytest.fixture
def varlen_calls(monkeypatch):
    """Record the dtype of each call to a varlen attention kernel."""
    calls = []

    def recording(kernel):
        return lambda *args, **kwargs: calls.append(args[0].dtype) or kernel(*args, **kwargs)

    for table in (varlen_attention.KERNELS, varlen_attention.WINDOW_KERNELS):
        for key, kernel in table.items():
            monkeypatch.setitem(table, key, recording(kernel))
    return calls


@with_and_without_fused_layers
@pytest.mark.parametrize("checkpointing", ["off", "on"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("family", "changes", "varlen"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("qwen3", {}, True),
        ("mistral", {"sliding_window": 256}, True),
        ("mistral", {"sliding_window": 5}, False),  # Only the kernel for bf16 takes a window.
        ("gemma2", {"sliding_window": 5}, False),
    ],
)
def test_varlen_attention_equals_the_models_own_forward(
    family, changes, varlen, lora, checkpointing, kernels, varlen_calls, tokenizer
):
    options = {"device": "cuda", "lora": lora, "gradient_checkpointing": checkpointing}
    engine, batch = start(
        "dpo-sigmoid", make_model(family, **changes), LONG, kernels=kernels, **options
    )
    assert engine.policy.runner.plan.fused_layers == (kernels == "on")
    dtypes = set() if family == "gemma2" else {torch.float32, torch.bfloat16}
    assert engine.policy.runner.plan.varlen_dtypes == dtypes
    nudged(engine.policy.module)
    reference = make_model(family, **changes).cuda()
    if family == "gemma2":  # Only eager attention applies its soft cap.
        engine.policy.module.set_attn_implementation("eager")
        reference.set_attn_implementation("eager")
    varlen_calls.clear()
    assert_matches(
        engine, batch, lambda m: plain.loss("dpo-sigmoid", m, reference, tokenizer, LONG), 3e-5
    )
    assert bool(varlen_calls) == varlen


@with_and_without_fused_layers
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("window", [None, 5, 150])
def test_bf16_is_as_near_to_float32_as_the_plain_forward_in_bf16(
    window, lora, kernels, varlen_calls, tokenizer
):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in LONG]
    options = {"device": "cuda", "precision": "bf16", "lora": lora, "kernels": kernels}
    engine, batch = start("sft", make_model("mistral", sliding_window=window), rows, **options)
    policy = nudged(engine.policy.module)
    varlen_calls.clear()
    loss, actual = engine.accumulate(batch, step=1)["loss"], flat_gradient(policy)
    assert set(varlen_calls) == {torch.bfloat16}
    plain_results = []
    for autocast in (False, True):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            plain_loss = plain.loss("sft", policy, None, tokenizer, rows)
        plain_loss.backward()
        plain_results.append((plain_loss.item(), flat_gradient(policy)))
    (exact_loss, exact), (_, rounded) = plain_results
    assert_close(loss, exact_loss, 2e-3)
    assert (actual - exact).norm() < 1.5 * (rounded - exact).norm()


@with_and_without_fused_layers
def test_a_head_dim_that_a_varlen_kernel_refuses_runs_without_it(kernels, capsys, tokenizer):
    engine, batch = start(
        "sft", make_model(head_dim=6), COMPLETIONS, device="cuda", kernels=kernels
    )
    assert "no fused attention in torch.bfloat16, as the kernel raised" in capsys.readouterr().err
    assert_matches(engine, batch, lambda m: plain.loss("sft", m, None, tokenizer, COMPLETIONS))


@with_and_without_fused_layers
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_sampling_with_a_kv_cache_equals_sampling_without(lora, kernels, capsys):
    engine, batch = start(
        "sft", make_model(), COMPLETIONS, device="cuda", lora=lora, kernels=kernels
    )
    nudged(engine.policy.module)
    cached = engine.policy.sample(batch.prompt, max_new_tokens=8, temperature=0).tolist()
    assert "samples slowly" not in capsys.readouterr().err
    engine.policy.model.rollouts.native.kv_cache_decoder = lambda _: None
    assert cached == engine.policy.sample(batch.prompt, max_new_tokens=8, temperature=0).tolist()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_decoding_replays_as_a_cuda_graph(lora, capsys):
    engine, batch = start("sft", make_model(), COMPLETIONS, device="cuda", lora=lora, kernels="on")
    engine.policy.sample(batch.prompt[[0, 0, 1, 1]], max_new_tokens=8)
    assert "no CUDA graph" not in capsys.readouterr().err
    assert engine.policy.model.rollouts.native._graphs["policy"].checked


def train(name, folder, **options):
    defaults = {"tokenizer": make_tokenizer(), "steps": 4, "batch_size": 3, "quiet": True}
    defaults |= {"optimizer": "sgd", "learning_rate": 0.05, "schedule": "constant"}
    return oc.train(name, output=folder, **defaults | options)


@pytest.mark.parametrize("layout", ["tree", "plain"])
def test_a_run_in_bf16_never_calls_cudnn_attention(layout, tmp_path):
    options = {"device": "cuda", "precision": "bf16", "kernels": "off", "layout": layout}
    options |= {"gradient_checkpointing": "on", "steps": 1, "batch_size": 1}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train("grpo", tmp_path, model=make_model(head_dim=64), **options | ONLINE)
    ops = {event.key for event in profile.key_averages() if "_scaled_dot_product" in event.key}
    assert ops
    assert not [op for op in ops if "cudnn" in op]


@with_and_without_fused_layers
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sft", {"data": COMPLETIONS}),
        ("dpo-sigmoid", {"data": PAIRS, "eval_data": PAIRS}),
        ("dpo-aot", {"data": PAIRS}),
        ("orpo", {"data": PAIRS}),
        ("kto", {"data": LABELLED}),
        ("gkd", {"data": COMPLETIONS, "teacher": make_model(seed=1), "set": {"lmbda": 0}}),
        ("dpo-hinge", {"data": PAIRS, "backend": "transformers"}),
    ],
)
def test_a_run_equals_that_on_the_cpu(name, options, kernels, tmp_path):
    options = options | {"precision": "fp32", "kernels": kernels}
    on_cuda, on_cpu = (
        train(name, tmp_path / device, model=make_model(), device=device, **options)
        for device in ("cuda", "cpu")
    )
    assert_close(metric_values(on_cuda, "loss"), metric_values(on_cpu, "loss"), 1e-4)
    for actual, expected in zip(on_cuda.model.parameters(), on_cpu.model.parameters(), strict=True):
        assert actual.is_cuda
        assert_close(actual, expected, 1e-4)


SHORT = {"max_new_tokens": 4}
ONLINE = {"data": PROMPTS, "reward": tiny_reward, "set": SHORT}
DISTILLATION = {
    "data": COMPLETIONS,
    "teacher": (make_model(seed=1), make_tokenizer()),
    "set": SHORT,
}
# Random draws differ by device, so these cannot be compared with a run on the CPU.
STOCHASTIC_JOBS = (
    dict.fromkeys(["grpo", "grpo-replay", "gmpo", "rloo", "ppo", "online-dpo", "xpo"], ONLINE)
    | dict.fromkeys(["gkd", "gold", "minillm"], DISTILLATION)
    | {"nash-md": ONLINE, "reward": {"data": PAIRS}}
    | {"block-diffusion": {"data": COMPLETIONS, "set": {"block_size": 4}}}
)


@pytest.mark.parametrize("name", STOCHASTIC_JOBS)
def test_a_run_in_bf16_resumes_to_the_same_losses(name, tmp_path):
    def run(folder, **overrides):
        options = {"device": "cuda", "precision": "bf16", "lora": True, "warmup_steps": 0}
        return train(
            name,
            tmp_path / folder,
            model=soon_stopping(),
            **options | STOCHASTIC_JOBS[name] | overrides,
        )

    expected = run("uninterrupted")
    run("resumed", steps=2, save_every=2)
    resumed = run("resumed", resume=True)
    assert max(metric_values(expected, "grad_norm")) > 0
    assert_close(metric_values(resumed, "loss"), metric_values(expected, "loss"), 2e-2)
