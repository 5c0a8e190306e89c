"""Config files written for TRL."""

import json
import os
import re

import pytest
import torch
import yaml
from click.testing import CliRunner
from transformers import Trainer, TrainingArguments

import objectives_core as oc
from objectives_core.cli.main import cli
from objectives_core.config.files import apply_config_file
from objectives_core.config.settings import TrainSettings
from objectives_core.distributed.context import DistContext
from objectives_core.models.hub import Hub
from objectives_core.rewards.spec import find_rewards
from objectives_core.training.optimizer import Optimizer, ScheduleConfig
from tiny import COMPLETIONS, PAIRS, PROMPTS


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


COMMON = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
COMMON |= {"use_peft": True, "lora_r": 4, "lora_dropout": 0.05, "logging_steps": 1, "bf16": False}
LABELLED = [row | {"label": n % 2 == 0} for n, row in enumerate(COMPLETIONS)]


@pytest.mark.parametrize(
    ("command", "rows", "keys", "objective", "steps"),
    [
        (["sft"], COMPLETIONS, {"packing": True}, "sft", 4),
        (["dpo"], PAIRS, {"beta": 0.2}, "dpo-sigmoid", 4),
        ([], PAIRS, {"loss_type": "apo_zero", "beta": 0.2}, "dpo-apo-zero", 4),
        ([], LABELLED, {"desirable_weight": 2, "beta": 0.2}, "kto", 4),
        (["reward"], PAIRS, {}, "reward", 4),
        (
            [],
            PROMPTS,
            {"num_generations": 2, "max_completion_length": 2, "num_iterations": 2, "beta": 0.2}
            | {"reward_funcs": ["think_format_reward", "mine.reward"], "reward_weights": [1, 2]},
            "grpo",
            12,
        ),
        (
            ["rloo"],
            PROMPTS,
            {"max_completion_length": 2, "reward_funcs": "mine.reward", "beta": 0.2},
            "rloo",
            6,
        ),
    ],
)
def test_a_trl_config_runs(
    command, rows, keys, objective, steps, model_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def reward(prompts, **kwargs): return [1.0] * len(prompts)")
    paths = {
        "model_name_or_path": model_folder,
        "dataset_name": write_jsonl(tmp_path / "a.jsonl", rows),
        "output_dir": "run",
    }
    (tmp_path / "trl.yaml").write_text(yaml.safe_dump(paths | COMMON | keys))
    result = CliRunner().invoke(cli, ["train", *command, "--config", "trl.yaml", "--seed", "7"])
    assert result.exit_code == 0, result.output
    # TRL's other trainers switch dropout off themselves.
    has_dropout = objective in ("sft", "grpo", "rloo")
    ignored = "logging_steps" + ("" if has_dropout else ", lora_dropout")
    assert f"These keys have no effect here: {ignored}." in result.stderr
    assert ("'lora_dropout' differs from TRL" in result.stderr) == has_dropout
    assert ("'packing' differs from TRL" in result.stderr) == ("packing" in keys)
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert (record["objective"]["name"], record["chosen"]["steps"]) == (objective, steps)
    assert record["objective"]["hyperparameters"].get("beta") == keys.get("beta")
    assert (record["settings"]["seed"], record["chosen"]["warmup_steps"]) == (7, 0)
    adapter = json.loads((tmp_path / "run" / "adapter_config.json").read_text())
    assert (adapter["r"], sorted(adapter["target_modules"])) == (4, ["q_proj", "v_proj"])


def translate(tmp_path, name=None, flags=(), **keys):
    """Return the objective, the settings and the warnings that a TRL config with `keys` gives."""
    (tmp_path / "a.yaml").write_text(
        yaml.safe_dump({"model_name_or_path": "m", "output_dir": "o"} | keys)
    )
    notes = []
    objective, values = apply_config_file(
        name, {"config": tmp_path / "a.yaml", **dict(flags)}, TrainSettings, notes.append
    )
    return objective, TrainSettings.of(**{"data": "d"} | values), " ".join(notes)


def test_trl_keys_translate_to_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    objective, settings, notes = translate(
        tmp_path,
        loss_type=["sigmoid", "bco_pair", "sft"],
        loss_weights=[0.8, 0.2, 1.0],
        dataset_name="owner/set",
        dataset_config="main",
        eval_strategy="steps",
        eval_steps=50,
        max_steps=100,
        warmup_ratio=0.1,
        lr_scheduler_type="cosine",
        adam_beta2=0.95,
        optim="galore_adamw",
        gradient_checkpointing=False,
        save_steps=0.25,
        report_to="none",
        lora_r=8,
    )
    assert objective == "0.8*dpo-sigmoid + 0.2*dpo-bco-pair + dpo-sft"
    expected = {
        "data": "owner/set:main:train",
        "eval_data": "owner/set:main:test",
        "eval_every": 50,
    }
    expected |= {"steps": 100, "warmup_share": 0.1, "schedule": "cosine", "batch_size": 16}
    expected |= {"learning_rate": 1e-6, "gradient_checkpointing": "off", "lora": False, "seed": 42}
    assert dict(settings).items() >= expected.items()
    assert settings.optimizer_option["betas"] == (0.9, 0.95)
    assert "'optim' differs from TRL, which changes the result: AdamW is used" in notes
    assert "no effect here: lora_r, save_steps." in notes


def test_qlora_and_hub_keys_translate(tmp_path, hub, monkeypatch):
    _, settings, notes = translate(tmp_path, "sft", push_to_hub=True)
    assert (settings.push_to_hub, "you are not logged in" in notes) == (None, True)
    monkeypatch.setenv("HF_TOKEN", "can-write")
    _, settings, notes = translate(tmp_path, "sft", push_to_hub=True, hub_model_revision="v1")
    assert (settings.push_to_hub, "is for another branch" in notes) == (None, True)

    keys = {"use_peft": True, "load_in_4bit": True, "load_in_8bit": False, "model_revision": "v2"}
    keys |= {
        "lora_dropout": 0,
        "bnb_4bit_quant_type": "nf4",
        "push_to_hub": True,
        "hub_private_repo": True,
    }
    _, settings, notes = translate(tmp_path, "sft", hub_model_id="me/tuned", **keys)
    expected = {"base_precision": "nf4", "revision": "v2", "push_to_hub": "me/tuned"}
    assert dict(settings).items() >= expected.items()
    assert notes.endswith("and trains sft.")

    keys = {"model_name_or_path": str(tmp_path), "model_revision": "v2", "output_dir": "runs/a/"}
    _, settings, notes = translate(tmp_path, "sft", push_to_hub=True, load_in_4bit=False, **keys)
    assert (settings.revision, settings.push_to_hub, settings.base_precision) == (None, "a", "auto")
    assert "A new repository is private" in notes

    keys = {"hub_model_id": "me/tuned", "trust_remote_code": True, "use_bnb_nested_quant": True}
    _, settings, notes = translate(tmp_path, "sft", push_to_hub=False, **keys)
    assert (settings.push_to_hub, settings.trust_remote_code) == (None, False)
    assert "pass --trust-remote-code" in notes
    assert "no effect here: hub_model_id, use_bnb_nested_quant." in notes


def differences(notes):
    return set(re.findall(r"'(\S+)' differs from TRL", notes))


GRPO = {"reward_funcs": ["length_penalty"]}
LORA = {"use_peft": True, "lora_dropout": 0}


@pytest.mark.parametrize(
    ("name", "keys", "expected", "differing"),
    [
        ("sft", {}, {"train_on": "completions"}, ""),
        ("sft", {"assistant_only_loss": True}, {"train_on": "replies"}, ""),
        ("sft", {"completion_only_loss": False}, {"train_on": "all"}, ""),
        ("sft", {"packing": "no", "max_seq_length": 9}, {"max_length": 9}, ""),
        (
            "sft",
            {"packing": True, "packing_strategy": "wrapped"},
            {"long_rows": "split"},
            "packing",
        ),
        ("sft", {"dataset_kwargs": {"add_special_tokens": False}}, {}, ""),
        ("sft", {"max_length": None}, {"max_length": None}, "max_length"),
        (
            "sft",
            {"chat_template": "{{ a }}", "eos_token": "$"},
            {"chat_template": "{{ a }}", "eos_token": "$"},
            "",
        ),
        ("sft", {"activation_checkpointing": False}, {"gradient_checkpointing": "off"}, ""),
        ("sft", {"torch_dtype": "bfloat16"}, {"save_precision": "bf16"}, ""),
        ("sft", {"model_init_kwargs": '{"revision": "v2"}'}, {"revision": "v2"}, ""),
        ("sft", {"report_to": ["tensorboard", "absent"]}, {"tracker": ["tensorboard"]}, ""),
        ("sft", {"use_peft": True}, {"lora": True}, "lora_dropout"),
        (
            "sft",
            LORA | {"lora_target_modules": [".*[qv]_proj"]},
            {"peft_config": {"target_modules": ".*[qv]_proj"}},
            "",
        ),
        (
            "sft",
            LORA | {"lora_target_modules": "all-linear", "use_dora": "no"},
            {"peft_config": None},
            "",
        ),
        (
            "dpo",
            {
                "use_peft": True,
                "load_in_4bit": True,
                "bnb_4bit_quant_type": "fp4",
                "use_bnb_nested_quant": True,
            },
            {"base_precision": "nf4"},
            "bnb_4bit_quant_type use_bnb_nested_quant",
        ),
        ("dpo", {"loss_type": "robust"}, {"set": {"label_smoothing": 0}}, ""),
        (
            "dpo",
            {"loss_type": "aot", "gradient_accumulation_steps": 2},
            {"batch_size": 16},
            "per_device_train_batch_size",
        ),
        (
            "dpo",
            {"sync_ref_model": True, "ref_model_mixup_alpha": 0.5},
            {"reference_sync": 512, "reference_mix": 0.5},
            "",
        ),
        ("grpo", GRPO | {"sync_ref_model": True}, {"reference_sync": None}, ""),
        ("kto", {}, {"shuffle": False}, ""),
        ("reward", {}, {"long_rows": "drop", "shuffle": True}, ""),
        ("grpo", GRPO | {"use_bias_correction_kl": False, "top_p": 1.0}, {"set": {}}, ""),
        (
            "grpo",
            GRPO | {"loss_type": "cispo", "epsilon": 0.1},
            {"set": {"loss_type": "cispo"}},
            "",
        ),
        (
            "grpo",
            GRPO | {"per_device_train_batch_size": 4, "generation_batch_size": 8},
            {"batch_size": 1},
            "generation_batch_size num_generations",
        ),
        (
            "grpo",
            GRPO
            | {"system_prompt": "Be brief.", "chat_template_kwargs": {"enable_thinking": False}},
            {"system_prompt": "Be brief.", "chat_template_option": {"enable_thinking": False}},
            "",
        ),
        ("grpo", GRPO | {"max_prompt_length": 9, "beta": 0}, {}, "loss_type max_prompt_length"),
        (
            "rloo",
            {"reward_funcs": ["trl.rewards.accuracy_reward", "a.b"], "reward_weights": [1, 2]},
            {"reward": ["1.0*trl.rewards.accuracy_reward", "2.0*a.b"], "batch_size": 4},
            "",
        ),
    ],
)
def test_a_key_applies_or_is_named_as_a_difference(name, keys, expected, differing, tmp_path):
    _, settings, notes = translate(tmp_path, name, **keys)
    assert {key: getattr(settings, key) for key in expected} == expected
    assert differences(notes) == set(differing.split())
    assert "are not applied" not in notes


@pytest.mark.parametrize(
    ("trainer", "loss", "options"),
    [("sft", "dft", {}), ("grpo", "sapo", {"sapo_temperature_neg": "2"}), ("grpo", "vespo", {})],
)
def test_a_loss_type_may_be_an_objective_of_its_own(trainer, loss, options, tmp_path):
    for name in (trainer, loss):
        objective, settings, notes = translate(tmp_path, name, loss_type=loss, **options)
        assert (objective, settings.set, "the result" in notes) == (loss, options, False)


def test_nested_keys_are_reported_by_name_and_never_by_value(tmp_path):
    keys = {"env": {"KEY": "hunter2"}, "hub_token": "hunter2"}
    keys |= {"model_init_kwargs": {"token": "hunter2"}, "generation_kwargs": {"num_beams": 2}}
    _, _, notes = translate(tmp_path, "grpo", **keys)
    assert "change the result: generation_kwargs.num_beams, model_init_kwargs.token." in notes
    assert (differences(notes), "hunter2" in notes) == ({"env"}, False)


def test_an_open_r1_config_gets_its_columns_rewards_and_older_defaults(tmp_path):
    keys = {"dataset_prompt_column": "problem", "code_language": "cpp", "beta": 0.01}
    names = ["accuracy", "format", "tag_count", "code_format"]
    _, settings, notes = translate(tmp_path, reward_funcs=names, **keys)
    assert (settings.chat, settings.column) == ("on", {"prompt": "problem"})
    assert settings.set.items() >= {"beta": "0.01", "loss_type": "bnpo"}.items()
    assert settings.reward[3] == "open_r1.rewards.get_code_format_reward:'cpp'"
    assert differences(notes) == {"reward_funcs"}
    texts = ["<think>\na\n</think>\n<answer>\n7\n</answer>", "<think>\n<think>\n\n</answer>"]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    accuracy, *rewards = find_rewards(settings.reward[:3], Hub())
    assert accuracy.source(completions, solution=["7", "7"]) == [1, 0]
    assert [reward.source(completions) for reward in rewards] == [[1, 0], [1, 0.25]]


@pytest.mark.parametrize(
    ("keys", "data", "held_out"),
    [
        (
            {"dataset_name": "o/a", "dataset_train_split": "x+y[:5]"},
            ["o/a:x", "o/a:y[:5]"],
            "o/a:test",
        ),
        (
            {
                "test_split_size": 0.1,
                "datasets": [
                    {"path": "o/a", "name": "en", "columns": ["text"], "fraction": 1},
                    {
                        "path": "json",
                        "data_dir": "d",
                        "data_files": {"x": "b.jsonl"},
                        "split": "x[:9]",
                        "fraction": 3,
                    },
                ],
            },
            [
                {"dataset": "o/a:en:train", "share": 1, "columns": ["text"]},
                {"dataset": os.path.join("d", "b.jsonl[:9]"), "share": 3},
            ],
            0.1,
        ),
        (
            {
                "dataset_mixture": {
                    "seed": 5,
                    "test_split_size": 20,
                    "datasets": [
                        {"id": "o/a", "config": "en", "split": "x", "weight": 1.0},
                        {"id": "o/b", "weight": 0.25},
                        {"id": "o/c", "weight": 0},
                    ],
                }
            },
            [{"dataset": "o/a:en:x"}, {"dataset": "o/b:train", "fraction": 0.25, "seed": 5}],
            20,
        ),
        (
            {"dataset_mixer": {"o/a": 1, "o/b": 0.125}, "dataset_splits": ["train_x", "test_x"]},
            ["o/a:train_x", "o/b:train_x[:12.5%]"],
            ["o/a:test_x", "o/b:test_x"],
        ),
    ],
)
def test_mixtures_translate_and_give_way_to_the_data_flag(keys, data, held_out, tmp_path):
    keys |= {"eval_strategy": "steps", "eval_steps": 2}
    _, settings, notes = translate(tmp_path, "sft", **keys)
    assert (settings.data, settings.eval_data or settings.eval_split) == (data, held_out)
    assert (settings.eval_every, "are not applied" in notes) == (2, False)
    _, settings, notes = translate(tmp_path, "sft", {"data": "mine.jsonl"}, **keys)
    assert (settings.data, settings.eval_data, settings.eval_split) == ("mine.jsonl", None, None)
    assert "and so its held-out rows too" in notes


def test_a_mixture_of_files_trains_on_the_rows_that_it_names(model_folder, tmp_path):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", PAIRS[:4]) for name in "ab"]
    datasets = [{"id": files[0], "split": "train_prefs"}, {"id": files[1], "weight": 0.5}]
    config = {"dataset_mixture": {"datasets": datasets, "test_split_size": 2}, "max_steps": 1}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config))
    run = oc.train("dpo", config=tmp_path / "a.yaml", model=model_folder, output=tmp_path / "run")
    assert json.loads((run.output / "run.json").read_text())["rows"]["trained_on"] == 4 + 2 - 2


@pytest.mark.parametrize("optim", ["paged_adamw_8bit", "lion_8bit", "ademamix", "rmsprop_bnb_8bit"])
def test_a_bitsandbytes_optimizer_is_built_as_transformers_builds_it(optim, tmp_path):
    keys = {"optim": optim, "adam_beta1": 0.8, "learning_rate": 0.1}
    _, settings, _ = translate(tmp_path, "sft", **keys)
    weights = {"weight": torch.nn.Parameter(torch.zeros(2, 2))}
    ours = Optimizer(weights, settings, ScheduleConfig(1, 0, 0.1), DistContext()).inner
    cls, options = Trainer.get_optimizer_cls_and_kwargs(TrainingArguments(use_cpu=True, **keys))
    theirs = cls(weights.values(), weight_decay=0.0, **options)
    assert (type(ours), ours.args.optim_bits) == (cls, theirs.args.optim_bits)
    for name in ("lr", "betas", "eps", "weight_decay"):
        assert ours.param_groups[0][name] == theirs.param_groups[0][name], name


def test_an_ambiguous_trl_config_is_refused(tmp_path):
    with pytest.raises(oc.UsageError, match="does not show for which trainer"):
        translate(tmp_path, beta=0.1)
    with pytest.raises(oc.UsageError, match="'max_steps' must be a number"):
        translate(tmp_path, "sft", max_steps="many")
    for name, keys, message in [
        ("sft", {"loss_type": "new"}, "has no 'loss_type' new"),
        ("dpo", {"lora": True}, "beside this project's lora"),
        ("dpo", {"loss_weights": ["x"]}, "'loss_weights' must be a number"),
        ("ppo", {}, "but not for ppo"),
        ("sft", {"warmup_steps": "inf"}, "'warmup_steps' must be a number"),
        ("sft", {"datasets": ["o/a"]}, "a mapping for each dataset"),
        ("sft", {"datasets": [{"path": "o/a", "data_files": "b"}]}, "not for o/a"),
        ("sft", {"dataset_mixture": {"datasets": [{"id": "o/a", "weight": 2}]}}, "from 0 to 1"),
    ]:
        with pytest.raises(oc.UsageError, match=message):
            translate(tmp_path, name, **keys)
    keys = {"shuffle_dataset": False, "lr_scheduler_type": "constant", "warmup_steps": 3}
    _, settings, _ = translate(tmp_path, "sft", **keys)
    assert (settings.shuffle, settings.warmup_steps) == (True, 0)
    assert "change the result: loss_type." in translate(tmp_path, "dpo-hinge", loss_type="ipo")[2]


SERVER = {"use_vllm": True, "vllm_mode": "server"}
IS = "vllm_importance_sampling_"
RECIPE = {"top_p": "0.9", "entropy_coef": "0.1", "top_entropy_quantile": "0.2"}
RECIPE |= {"multi_objective_aggregation": "normalize_then_sum"}


@pytest.mark.parametrize(
    ("keys", "expected", "note"),
    [
        (RECIPE | {"top_k": -1, "scale_rewards": "none"}, {"set": RECIPE}, "here: scale_rewards"),
        ({"generation_kwargs": {"stop_strings": ["a"]}}, {"set": {"stop": ["a"]}}, ""),
        ({"max_tool_calling_iterations": 3, "flags": {"tool": ["a.py:f"]}}, {"max_turns": 4}, ""),
        ({"max_tool_calling_iterations": 3}, {"max_turns": 10}, "no effect without --tool"),
        ({"use_vllm": True, f"{IS}cap": 2}, {"sampler": "native", "set": {}}, "starts no vLLM"),
        (
            SERVER | {f"{IS}cap": 2, "vllm_server_timeout": 9},
            {"sampler": "vllm:http://127.0.0.1:8000", "sampler_option": {"wait": 9}}
            | {"set": {f"{IS}mode": "sequence_mask", f"{IS}clip_max": "2"}},
            "",
        ),
        (
            SERVER | {"vllm_server_base_url": "http://localhost:1", "top_k": 5},
            {"sampler": "vllm:http://localhost:1", "set": {"top_k": "5"}},
            "not renormalised",
        ),
        (
            {"reward_funcs": ["get_soft_overlong_punishment"]},
            {"reward": ["soft_overlong_punishment:1280,256"]},
            "",
        ),
    ],
)
def test_keys_of_sampling_and_recipes_translate(keys, expected, note, tmp_path):
    objective, settings, notes = translate(tmp_path, "grpo", **GRPO | keys)
    assert {key: getattr(settings, key) for key in expected} == expected
    assert note in notes
    assert "not applied" not in notes
    assert oc.get(objective, **settings.set).name == "grpo"
    assert find_rewards(settings.reward, Hub())
