"""A run's folder loads as `run.model`, however its weights came to be trained."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import objectives_core as oc
from support import assert_close, start
from tiny import COMPLETIONS, PAIRS, make_model, nudged


def config(**options):
    return LoraConfig(**{"target_modules": ["v_proj"], "task_type": "CAUSAL_LM"} | options)


def adapted(model, **options):
    return get_peft_model(model, config(**options))


def unfreeze_norm(model):
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    base.model.norm.requires_grad_(True)
    return model


def second_adapter(model):
    model = adapted(model)
    model.add_adapter("second", config(target_modules=["up_proj"], modules_to_save=["norm"]))
    model.set_adapter("second")
    return model


def by_transformers(model):
    model.add_adapter(config())
    return model


def other_rope(model):
    model.config.rope_parameters["rope_theta"] = 50.0
    return adapted(type(model).from_pretrained(model.name_or_path, config=model.config))


def resized(model):
    model.resize_token_embeddings(280, mean_resizing=False)
    return adapted(model, modules_to_save=["lm_head"])


# How to make the model, and whether the folder must then hold its base.
WAYS = {
    "adapter": (adapted, False),
    "second adapter": (second_adapter, False),
    "transformers' adapter": (by_transformers, False),
    "unfrozen": (lambda model: unfreeze_norm(adapted(model)), True),
    "unfrozen under transformers' adapter": (lambda m: unfreeze_norm(by_transformers(m)), True),
    "injected": (lambda model: inject_adapter_in_model(config(), model), True),
    "changed base": (lambda model: adapted(nudged(model)), True),
    "changed config": (other_rope, True),
    "resized": (resized, True),
    "pissa": (lambda model: adapted(model, init_lora_weights="pissa"), True),
    "replicated": (lambda model: adapted(model, layer_replication=[(0, 2), (1, 2)]), True),
    "no name": (lambda _: adapted(make_model(seed=3)), True),
}


def assert_reloads(run):
    trained, saved = (
        oc.evaluate("sft", model=model, data=COMPLETIONS, precision="fp32", quiet=True)["loss"]
        for model in ((run.model, run.tokenizer), run.output)
    )
    assert_close(saved, trained)
    assert trained < run.metrics[0]["loss"] - 1e-3


@pytest.fixture
def tune(train_sft):
    return lambda **options: train_sft(**{"steps": 2, "learning_rate": 0.02} | options)


@pytest.mark.parametrize("way", WAYS)
def test_a_loaded_model_reloads(way, tune, model_folder, tokenizer):
    prepare, has_base = WAYS[way]
    model = prepare(AutoModelForCausalLM.from_pretrained(model_folder))
    run = tune(model=model, tokenizer=tokenizer)
    assert_reloads(run)
    assert (run.output / "model.safetensors").exists() == has_base


def test_a_base_that_a_callback_writes_to_is_saved(tune, capsys):
    class Decay(oc.Callback):
        def measure(self, step):
            step.model.get_input_embeddings().weight.data[:, 0] *= 0.5
            return {}

    assert_reloads(tune(lora=True, callback=Decay))
    assert "saved beside the adapter" in capsys.readouterr().err


def test_two_active_adapters_are_refused_unless_merged(tune, tokenizer, tmp_path):
    model = adapted(make_model())
    model.add_adapter("second", config())
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(oc.UsageError, match="2 active adapters"):
        tune(model=model, tokenizer=tokenizer)
    assert not (tmp_path / "run").exists()
    assert_reloads(tune(model=model, tokenizer=tokenizer, lora=True, merge=True))


def test_a_config_that_cannot_be_saved_is_refused_before_training(tune, tokenizer, tmp_path):
    model = make_model()
    model.config.note = object()
    with pytest.raises(oc.UsageError, match="could not be saved"):
        tune(model=model, tokenizer=tokenizer)
    assert not (tmp_path / "run").exists()


def test_a_layer_that_the_config_lacks_gets_a_warning(tune, tokenizer, capsys):
    model = make_model()
    model.model.layers[0].mlp.up_proj.bias = torch.nn.Parameter(torch.zeros(48))
    tune(model=model, tokenizer=tokenizer)
    assert "does not describe its weight model.layers.0.mlp.up_proj.bias" in capsys.readouterr().err


@pytest.mark.parametrize("lora", [False, True])
def test_a_multimodal_model_keeps_its_processor_and_its_tower(lora, tune, tokenizer, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 8}
    vision |= {"num_attention_heads": 2, "patch_size": 4}
    parts = {"text_config": make_model("gemma3_text").config, "vision_config": vision}
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model("gemma3", mm_tokens_per_image=4, **parts)
    )
    model.save_pretrained(base := tmp_path / "base")
    (base / "preprocessor_config.json").write_text('{"size": 8}')
    (base / "generation_config.json").write_text('{"temperature": 0.6}')  # Loads, with a warning.
    run = tune(model=base, tokenizer=tokenizer, lora=lora)
    assert_reloads(run)
    assert (run.output / "preprocessor_config.json").read_text() == '{"size": 8}'
    assert json.loads((run.output / "generation_config.json").read_text())["temperature"] == 0.6
    adapters = [name for name, _ in run.model.named_parameters() if "lora_A" in name]
    assert len(adapters) == 14 * lora
    assert all("language_model" in name for name in adapters)


def test_frozen_experts_get_a_warning_whose_advice_works(tune, tokenizer, capsys):
    model = make_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    tune(model=model, tokenizer=tokenizer, lora=True, steps=1)
    assert "pass --lora-experts" in capsys.readouterr().err
    run = tune(folder="b", model=model, tokenizer=tokenizer, lora_experts=True)
    assert "leaves them frozen" not in capsys.readouterr().err
    experts = [p for name, p in run.model.named_parameters() if "experts" in name and "_B" in name]
    assert [bool(weight.any()) for weight in experts] == [True] * 4
    assert_reloads(run)


def test_a_new_adapter_does_not_replace_one_from_transformers():
    with pytest.raises(oc.UsageError, match="has an adapter already"):
        start("dpo-sigmoid", by_transformers(make_model()), PAIRS, lora=True)
