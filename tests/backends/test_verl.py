"""The verl plugin against the native loop. Tests that use the fixture `verl` skip without it."""

import asyncio
import importlib
import json
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from click.testing import CliRunner

import objectives_core as oc
from objectives_core import registry
from objectives_core.cli.main import cli
from objectives_core.testing import run_loss
from objectives_online import GRPO, PolicyGradient, Rollouts, group_advantages
from support import ROOT, assert_close
from tiny import make_model, user
from tiny_vlm import make_vlm, picture

PLUGIN = ROOT / "plugins" / "objectives-verl"
STRANGER = """
import objectives_core as oc
from objectives_online import PolicyGradient, log_ratio

class Stranger(PolicyGradient):
    name = "stranger"
    power: float = 2.0

    def advantages(self, rewards):
        return rewards - rewards.amin(-1, keepdim=True)

    def loss(self, batch, policy):
        logprobs = self.logprobs(policy, batch.completion)
        losses = -batch.advantage[:, None] * log_ratio(logprobs, batch.old).exp() ** self.power
        later = losses * batch.completion.mask.cumsum(-1)  # Gaps must not count as positions.
        return self.make_loss(batch, logprobs, later) + 0.1 * oc.Loss.per_row(logprobs.sum(-1))

@oc.hookimpl
def objectives():
    return [Stranger]
"""
REWARDS = """
def matches(completions, answer):
    return [None if a is None else float(str(a) in c) for c, a in zip(completions, answer)]

def tokens(completion_ids):
    return [len(ids) for ids in completion_ids]

def logs(completions, log_metric):
    return [0] * len(completions)
"""
ROWS = [{"prompt": f"{n}+1=", "answer": [n + 1, f"'{n}'", None][n % 3]} for n in range(6)]


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    """Put the plugin, with the entry points that it declares, and a stranger's on the path."""
    site = tmp_path_factory.mktemp("site")
    (site / "verl_stranger.py").write_text(STRANGER)
    ours = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]["entry-points"]
    theirs = {"objectives_core": {"stranger": "verl_stranger"}}
    for name, groups in {"objectives_verl": ours, "verl_stranger": theirs}.items():
        (info := site / f"{name}-0.1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0.1.0\n")
        lines = [f"[{g}]\n{k} = {v}\n" for g, points in groups.items() for k, v in points.items()]
        (info / "entry_points.txt").write_text("".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.syspath_prepend(PLUGIN)
        registry.catalogue.cache_clear()
        yield
    registry.catalogue.cache_clear()


@pytest.fixture(scope="module")
def verl(installed):
    return pytest.importorskip("verl")


@pytest.fixture
def launch(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(REWARDS)

    def run(objective="grpo", **options):
        defaults = {"model": model_folder, "data": ROWS, "reward": "rewards.py:matches"}
        defaults |= {"output": "run", "batch_size": 2, "backend": "verl", "dry_run": True}
        return oc.train(objective, **defaults | options).output

    return run


def composed(folder, *overrides):
    """Read the config as verl's main does, and validate it."""
    from hydra import compose, initialize_config_dir
    from verl.utils.config import validate_config

    with initialize_config_dir(str(folder), version_base=None):
        config = compose("verl", list(overrides))
    validate_config(config, use_reference_policy=False, use_critic=False)
    return config


def written_rows(path):
    return [json.loads(x["row"]) for x in pq.read_table(path)["extra_info"].to_pylist()]


# Two groups of three, interleaved as verl's balancing leaves them. 0 inside a row is a tool's text.
MASKS = [[1, 1, 0, 0, 1], [1], [1, 0, 1, 1], [1, 1], [0, 1, 1, 1, 0, 1], [1, 1, 1]]
GROUPS = np.array(list("abbaba"), dtype=object)
SCORES = torch.tensor([1.0, 0.5, 3.0, -1.0, 0.0, 0.25])


def actor_config(name, hyperparameters):
    from omegaconf import OmegaConf
    from verl.utils.config import omega_conf_to_dataclass

    loss = {
        "_target_": "objectives_verl.config.PolicyLossConfig",
        "loss_mode": f"objectives/{name}",
    }
    actor = {"_target_": "verl.workers.config.ActorConfig", "strategy": "fsdp", "rollout_n": 3}
    actor |= {"use_dynamic_bsz": True, "policy_loss": loss | {"hyperparameters": hyperparameters}}
    return omega_conf_to_dataclass(OmegaConf.create(actor))


def worker_loss(config, rows, ranks, logprobs, **tensors):
    """Call verl's `ppo_loss` on a micro-batch, in the jagged layout of its workers."""
    from verl.utils import tensordict_utils
    from verl.workers.utils.losses import ppo_loss

    def jagged(values):
        return torch.nested.as_nested_tensor(values, layout=torch.jagged)

    fields = {k: jagged([x[row, : len(MASKS[row])] for row in rows]) for k, x in tensors.items()}
    fields |= {"responses": fields["response_mask"], "prompts": jagged([torch.ones(1)] * len(rows))}
    counts = {"dp_size": ranks, "global_batch_size": 6, "batch_num_tokens": sum(map(sum, MASKS))}
    flat = torch.cat([torch.cat([logprobs[r, : len(MASKS[r])], torch.zeros(1)]) for r in rows])
    return ppo_loss(config, {"log_probs": flat}, tensordict_utils.get_tensordict(fields, counts))


def padded_mask():
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, MASKS)), batch_first=True)


def at_one_token(scores, mask):
    return torch.zeros(mask.shape).index_put((torch.arange(6), mask.argmax(-1)), scores)


def verl_advantages(name, hyperparameters, mask, scores=SCORES):
    from omegaconf import OmegaConf
    from verl.trainer.ppo.core_algos import get_adv_estimator_fn

    tensors = {"token_level_rewards": at_one_token(scores, mask), "response_mask": mask}
    config = OmegaConf.create({"hyperparameters": hyperparameters})
    return get_adv_estimator_fn(f"objectives/{name}")(**tensors, index=GROUPS, config=config)[0]


@pytest.mark.parametrize(
    ("name", "hyperparameters", "advantages"),
    [
        ("grpo", {}, group_advantages),
        ("grpo", {"loss_type": "grpo", "epsilon_high": 0.1, "delta": 1.3}, group_advantages),
        ("grpo", {"loss_type": "cispo", "temperature": 0.7}, group_advantages),
        (
            "grpo",
            {"loss_type": "dr_grpo", "scale_rewards": "none", "max_new_tokens": 7},
            lambda r: r - r.mean(-1, keepdim=True),
        ),
        (
            "grpo",
            {"importance_sampling_level": "sequence", "scale_rewards": "batch"},
            lambda r: (r - r.mean(-1, keepdim=True)) / (r.std() + 1e-4),
        ),
        ("gmpo", {}, group_advantages),
        ("sapo", {"sapo_temperature_neg": 2}, group_advantages),
        ("vespo", {}, group_advantages),
        ("rloo", {"beta": 0}, lambda r: r - (r.sum(-1, keepdim=True) - r) / 2),
        ("stranger", {"power": 3}, lambda r: r - r.amin(-1, keepdim=True)),
    ],
)
def test_verls_worker_gives_our_loss_and_gradient(name, hyperparameters, advantages, verl):
    mask, generator = padded_mask(), torch.Generator().manual_seed(0)
    logprobs = -2 * torch.rand(mask.shape, generator=generator)
    old = logprobs + 0.3 * torch.randn(mask.shape, generator=generator)
    order, advantage = torch.tensor([[0, 3, 5], [1, 2, 4]]), torch.empty(6)
    advantage[order] = advantages(SCORES[order])

    def scored(values):
        rows = [row[flags.bool()] for row, flags in zip(values, mask, strict=True)]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    completion = oc.Tokens([[5] * (len(m) + 1) for m in MASKS], [[0, *m] for m in MASKS])
    logged = dict.fromkeys(["reward", "spread", "truncated", "length"], torch.zeros(6))
    given = {"completion": completion, "advantage": advantage, "old": scored(old)}
    batch = Rollouts(index=torch.arange(6), reference=None, **given, **logged)
    native = run_loss(name, batch, policy={"completion": scored(logprobs)}, set=hyperparameters)
    assert native.gradient["completion"].abs().max() > 1e-2

    tensors = {"response_mask": mask, "old_log_probs": old}
    tensors["advantages"] = verl_advantages(name, hyperparameters, mask)
    config = actor_config(name, hyperparameters)
    for ranks, micro_batches in [(1, [range(6)]), (2, [[4], [0, 1], [5, 3, 2]])]:
        leaf = logprobs.clone().requires_grad_()
        results = [worker_loss(config, rows, ranks, leaf, **tensors) for rows in micro_batches]
        loss = sum(part for part, _ in results) / ranks  # FSDP averages over the ranks.
        loss.backward()
        assert_close(loss.detach(), native.loss, name="loss")
        assert_close(scored(leaf.grad), native.gradient["completion"], name="gradient")
        assert not leaf.grad[mask == 0].any()
        metrics = results[0][1]
        assert "actor/reward" not in metrics
        if ranks == 1:
            assert metrics["actor/ratio"].aggregate() == pytest.approx(native.metrics["ratio"])


def test_the_loss_corrects_for_verls_sampler(verl, launch):
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch
    from verl.utils.config import omega_conf_to_dataclass

    config = composed(launch(set={"vllm_importance_sampling_clip_max": 2.5}))
    mask, generator = padded_mask(), torch.Generator().manual_seed(0)
    old, sampled = -3 * torch.rand((2, *mask.shape), generator=generator)
    tensors = {"response_mask": mask, "old_log_probs": old, "advantages": SCORES[:, None] * mask}
    data = verl.DataProto.from_dict(tensors | {"rollout_log_probs": sampled})
    data, _ = compute_rollout_correction_and_add_to_batch(data, config.algorithm.rollout_correction)
    actor, leaf = omega_conf_to_dataclass(config.actor_rollout_ref.actor), old.clone()
    tensors["rollout_is_weights"] = data.batch["rollout_is_weights"]
    loss, _ = worker_loss(actor, range(6), 1, leaf.requires_grad_(), **tensors)
    loss.backward()
    assert tensors["rollout_is_weights"].max() > 2.5
    expected = -(old - sampled).exp().clamp(max=2.5) * tensors["advantages"] / mask.sum()
    assert_close(leaf.grad, expected)
    assert_close(loss.detach(), expected.sum())


def test_verl_refuses_what_it_cannot_give(verl):
    mask = padded_mask()
    zeros = torch.zeros(mask.shape)
    tensors = {"response_mask": mask, "old_log_probs": zeros, "advantages": zeros}
    with pytest.raises(Exception, match=r"grpo cannot run in verl.*KL penalty.*beta=0"):
        actor_config("grpo", {"beta": 0.1})
    config = actor_config("grpo", {})
    with pytest.raises(oc.UsageError, match="rollout_is_weights"):
        worker_loss(config, range(6), 1, zeros, **tensors, rollout_is_weights=zeros)
    with pytest.raises(oc.UsageError, match="vary within a response"):
        worker_loss(config, range(6), 1, zeros, **tensors | {"advantages": mask.cumsum(-1)})
    with pytest.raises(oc.TrainingError, match="missing or empty"):
        verl_advantages("grpo", {}, mask * torch.tensor([1, 1, 1, 1, 1, 0])[:, None])
    with pytest.raises(oc.UsageError, match=r"samples 4 .* is 3"):
        verl_advantages("grpo", {"num_generations": 4}, mask)
    without_reward = verl_advantages("grpo", {}, mask, SCORES / (SCORES != 0) * 1.0)
    assert without_reward.isfinite().all()
    assert not without_reward[4].any()


def test_verls_own_losses_stay_and_a_failure_to_register_is_logged(verl, monkeypatch, caplog):
    from verl.trainer.ppo.core_algos import get_policy_loss_fn

    assert get_policy_loss_fn("sapo").__module__.startswith("verl.")
    monkeypatch.setattr(oc, "names", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        importlib.reload(sys.modules["objectives_verl.plugin"])
    assert "could not register" in caplog.text


def test_verl_reads_samples_and_rewards_what_the_backend_wrote(
    verl, launch, tokenizer, monkeypatch
):
    pytest.importorskip("aiohttp")
    pytest.importorskip("torchdata")
    from verl.experimental.agent_loop.agent_loop import DictConfigWrap
    from verl.trainer.ppo.ray_trainer import compute_advantage
    from verl.trainer.ppo.reward import load_reward_manager
    from verl.trainer.ppo.utils import create_rl_dataset
    from verl.utils.config import omega_conf_to_dataclass

    rewards = ["2*rewards.py:matches", "0.5*rewards.py:tokens", "regex:^${|1"]
    options = {"set": {"num_generations": 3, "temperature": 0.7, "scale_rewards": "none"}}
    options["set"]["top_p"] = 0.9
    options |= {"max_length": 12, "top_p": 0.5, "top_k": 7, "min_p": 0.1}
    folder = launch(reward=rewards, shuffle=False, eval_data=ROWS[:1], **options)
    monkeypatch.chdir(folder)  # Workers start elsewhere.
    config = composed(folder)
    rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    assert (rollout.n, rollout.temperature, rollout.max_model_len) == (3, 0.7, 12)
    assert (rollout.top_p, rollout.top_k) == (0.9, 7)
    model = omega_conf_to_dataclass(config.actor_rollout_ref.model)
    dataset = create_rl_dataset(config.data.train_files, config.data, model.tokenizer, None)
    assert [row["index"] for row in dataset] == list(range(6))

    requests, reply = [], [*tokenizer.encode(" 1"), tokenizer.eos_token_id]

    async def generate(request_id, prompt_ids, sampling_params):
        requests.append((prompt_ids, sampling_params))
        return SimpleNamespace(token_ids=reply, log_probs=[-1.0] * 3, extra_fields={})

    async def score(row):
        from hydra.utils import instantiate

        [entry] = yaml.safe_load(Path(rollout.agent.agent_loop_config_path).read_text())
        assert entry["name"] == rollout.agent.default_agent_loop
        loop = instantiate(
            entry,
            trainer_config=DictConfigWrap(config),
            data_config=DictConfigWrap(config.data),
            server_manager=SimpleNamespace(generate=generate),
            **{"tokenizer": model.tokenizer, "processor": None, "dataset_cls": type(dataset)},
        )
        output = await loop.run({"temperature": 0.7}, **row)
        responses = output.as_dict()["responses"][None]
        others = row | {"tool_extra_fields": output.extra_fields}
        names = ("data_source", "reward_model", "extra_info", "tool_extra_fields")
        data = verl.DataProto.from_dict(
            {"responses": responses, "attention_mask": torch.ones_like(responses)},
            {name: np.array([others[name]]) for name in names},
        )
        return await load_reward_manager(config, model.tokenizer).run_single(data)

    results = [asyncio.run(score(dataset[row])) for row in range(3)]
    assert [x["reward_score"] for x in results] == [2 + 1.5 + 1, 1.5 + 1, 1.5 + 1]
    assert results[0]["reward_extra_info"]["reward/tokens"] == 3
    sampling = {"temperature": 0.7, "stop_token_ids": [1], "min_p": 0.1, "max_tokens": 8}
    assert requests[0] == (tokenizer.encode("0+1="), sampling)

    mask = padded_mask()
    tensors = {"token_level_rewards": at_one_token(SCORES, mask), "response_mask": mask}
    data = verl.DataProto.from_dict(tensors, {"uid": GROUPS})
    compute_advantage(data, config.algorithm.adv_estimator, config=config.algorithm)
    assert_close(data.batch["advantages"][0], (1 - 0.25 / 3) * mask[0])


def test_verls_optimizer_takes_our_steps(verl, launch, train_sft):
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.config.optimizer import build_optimizer

    options = {"steps": 4, "warmup_steps": 1, "learning_rate": 0.01, "weight_decay": 0.5}
    folder = launch(set={"passes": 2}, optimizer_option={"betas": (0.8, 0.9)}, **options)
    config = composed(folder)
    assert config.trainer.total_training_steps == 2
    actor, rates = omega_conf_to_dataclass(config.actor_rollout_ref.actor), []
    matrix, bias = weights = [torch.ones(shape, requires_grad=True) for shape in [(2, 2), (2,)]]
    matrix.grad, bias.grad = torch.zeros(2, 2), torch.zeros(2)
    state = build_optimizer(weights, actor.optim).state_dict()
    for _ in range(4):  # Resume at each step.
        (optimizer := build_optimizer(weights, actor.optim)).load_state_dict(state)
        optimizer.step()
        rates.append(optimizer.param_groups[0]["lr"])
        state = optimizer.state_dict()
    assert rates == [step["learning_rate"] for step in train_sft("native", **options).metrics]
    assert list(optimizer.param_groups[0]["betas"]) == [0.8, 0.9]
    assert (matrix < 1).all()
    assert (bias == 1).all()


def test_an_objectives_file_reaches_verl(verl, launch, monkeypatch):
    Path("mine.py").write_text(STRANGER.replace('"stranger"', '"mine"'))
    folder = launch("./mine.py", set={"power": 4})
    monkeypatch.chdir(folder)
    config = composed(folder)
    from objectives_verl.algorithms import bridge_for

    for section in (config.algorithm, config.actor_rollout_ref.actor.policy_loss):
        assert bridge_for(None, section).objective.power == 4


def test_rows_come_in_the_native_order_with_the_native_ids(launch, model_folder):
    seen = []

    class Watching(GRPO):
        def roll_out(self, model, prompts, **options):
            seen.extend(prompts.tolist(context=True)[::2])
            return super().roll_out(model, prompts, **options)

    rows = [row | {"prompt": [user(row["prompt"])]} for row in ROWS]
    options = {"data": rows, "steps": 4, "seed": 3, "system_prompt": "Add."}
    options["set"] = {"num_generations": 2, "max_new_tokens": 1}
    written = written_rows(launch(**options) / "train.parquet")
    options |= {"reward": "rewards.py:tokens", "backend": "native", "dry_run": False}
    launch(Watching, output="native", **options)
    assert [row["ids"] for row in written] == seen
    assert all(row["columns"] == {"answer": ROWS[row["index"]]["answer"]} for row in written)


def test_the_reward_function_calls_our_rewards(launch):
    from objectives_verl.reward import compute_score

    folder = launch(reward="2*rewards.py:matches", shuffle=False)
    rows = pq.read_table(folder / "train.parquet")["extra_info"].to_pylist()
    scores = [compute_score("is 1", row, str(folder / "rewards.json")) for row in rows[:3]]
    assert scores[:2] == [{"score": 2, "reward/matches": 1}, {"score": 0, "reward/matches": 0}]
    assert np.isnan(scores[2]["score"])


def test_the_command_is_quoted_and_launched(launch, model_folder, tmp_path, monkeypatch):
    words = ["train", "grpo", "--model", model_folder, "--backend", "verl", "--dry-run"]
    words += ["--data", str(ROOT / "examples" / "sums.jsonl"), "--reward", "final_answer"]
    assert CliRunner().invoke(cli, words).exit_code == 0
    assert [path.name for path in tmp_path.glob("*.*")] == ["rewards.py"]
    printed = CliRunner().invoke(cli, [*words, "--output", "it's; a run"]).stdout
    command = [sys.executable, "-m", "verl.trainer.main_ppo", "--config-path"]
    command += [str(tmp_path / "it's; a run"), "--config-name", "verl"]
    assert shlex.split(printed)[:7] == command

    started, real = [], {"dry_run": False, "output": "it's; a run"}
    monkeypatch.setattr("objectives_verl.launch.find_spec", lambda _: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(oc.UsageError, match="needs a GPU"):
        launch(**real)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    def run(words):
        started.append(words)
        return subprocess.CompletedProcess(words, len(started) - 1)

    monkeypatch.setattr("objectives_verl.launch.subprocess", SimpleNamespace(run=run))
    (launch(**real) / "checkpoints" / "global_step_1").mkdir(parents=True)
    assert started == [[*command, "trainer.n_gpus_per_node=2"]]
    with pytest.raises(oc.UsageError, match="Pass --resume"):
        launch(**real)
    with pytest.raises(oc.UsageError, match=r"would change .*verl\.yaml"):
        launch(**real, resume=True, set={"epsilon": 0.1})
    with pytest.raises(oc.TrainingError, match="status 1"):
        launch(**real, resume=True)


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        ("dpo-sigmoid", {}, "dpo-sigmoid cannot run in verl"),
        ("ppo", {}, "ppo cannot run in verl"),
        ("online-dpo", {}, "online-dpo cannot run in verl"),
        ("grpo-replay", {}, "grpo-replay cannot run in verl.*Use the native"),
        ("grpo + sapo", {}, "cannot run in verl"),
        ("rloo", {}, "KL penalty.*Use beta=0,"),
        ("grpo", {"set": {"mask_truncated_completions": True}}, "mask_truncated_completions=False"),
        ("grpo", {"precision": "fp32", "optimizer": "sgd"}, "of --precision, --optimizer"),
        ("grpo", {"set": {"dynamic_sampling": True}}, "further prompts.*dynamic_sampling=False"),
        ("grpo", {"set": {"entropy_coef": 0.1}}, "logits.*entropy_coef=0"),
        ("sapo", {"set": {"top_entropy_quantile": 0.2}}, "logits.*top_entropy_quantile=1"),
        ("grpo", {"set": {"multi_objective_aggregation": "normalize_then_sum"}}, "sum_then_norm"),
        ("grpo", {"set": {"stop": "."}}, "`stop`"),
        ("grpo", {"stop": ".", "sampler": "vllm:x"}, "of --stop, --sampler"),
        ("grpo", {"tracker": "comet_ml"}, "--tracker comet_ml"),
        ("grpo", {"set": {"passes": 2}, "steps": 3}, "--steps to be a multiple"),
        ("grpo", {"steps": 10**7}, "up to 10,000,000"),
        ("grpo", {"reward": len}, "give each --reward as text"),
        ("grpo", {"reward": "rewards.py:logs"}, "logs takes `log_metric`"),
        ("grpo", {"data": [ROWS[0] | {"answer": {1: 2}}]}, "'answer' in row 1"),
        ("grpo", {"data": [ROWS[0] | {"weight": 2}]}, "cannot weight rows"),
        ("grpo", {"output": "${run}"}, "would not keep"),
        ("grpo", {"output": "."}, "holds other files"),
        (type("Unlisted", (GRPO,), {"__module__": __name__}), {}, "install it, or pass its file"),
    ],
)
def test_the_backend_refuses_by_name(objective, options, message, launch):
    with pytest.raises(oc.UsageError, match=message):
        launch(objective, **options)
    assert not Path("run").exists()


def test_a_loaded_model_and_images_are_refused(launch, tokenizer, tmp_path_factory):
    with pytest.raises(oc.UsageError, match="folder or hub name"):
        launch(model=make_model(), tokenizer=tokenizer)
    row = {"prompt": [user([{"type": "image", "image": picture(1)}])], "answer": 1}
    with pytest.raises(oc.UsageError, match="no images, as in row 1"):
        launch(model=make_vlm("idefics3", tmp_path_factory.mktemp("vlm")), data=[row])


@pytest.mark.parametrize(
    ("weight", "need"),
    [
        (lambda batch, policy: batch.reward[:, None], "batch.reward"),
        (lambda batch, policy: 2 if batch.truncated.any() else 1, "batch.truncated"),
        (lambda batch, policy: torch.ones(len(batch)).mul_(batch.spread)[0], "batch.spread"),
        (lambda batch, policy: batch.completion.ids, "ids"),
        (lambda batch, policy: policy.map_logits(torch.sum, batch.completion), "logits"),
        (lambda batch, policy: policy.hidden_states(batch.completion), "hidden states"),
        (lambda batch, policy: policy.logprobs(batch.completion, temperature=2), "temperature"),
        (lambda batch, policy: policy.tokenizer, "policy.tokenizer"),
    ],
)
def test_a_loss_that_needs_more_is_refused_at_launch(weight, need, launch):
    class Needy(PolicyGradient):
        name = "needy"

        def loss(self, batch, policy):
            logprobs = self.logprobs(policy, batch.completion)
            return self.make_loss(batch, logprobs, -logprobs * weight(batch, policy))

    with pytest.raises(oc.UsageError, match=f"needy cannot run in verl: it needs .*{need}"):
        launch(Needy)
