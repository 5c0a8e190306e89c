"""Each model family is exact, on a packed layout or by fallback, also beyond its sliding window."""

import copy

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
)

import objectives_core as oc
import plain
from objectives_core.models.packing import (
    Layout,
)
from support import (
    ROOT,
    assert_close,
    assert_matches,
    start,
)
from tiny import (
    COMPLETIONS,
    PAIRS,
    make_model,
    nudged,
)

WINDOW = {"sliding_window": 4}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_EXPERTS |= {"router_aux_loss_coef": 0.0}
LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 16,
    **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
}
GRANITE_HYBRID = EXPERTS | {
    "layer_types": ["linear_attention", "full_attention"],
    "shared_intermediate_size": 16,
    **{"mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 16},
}
NEMOTRON = {
    "layers_block_type": ["linear_attention", "moe", "full_attention"],
    "num_hidden_layers": 3,
    **{"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 2},
    **{"n_routed_experts": 4, "moe_intermediate_size": 16, "chunk_size": 16},
    "moe_shared_expert_intermediate_size": 16,
}
CHUNKED_ATTENTION = EXPERTS | {
    "attention_chunk_size": 20,
    "intermediate_size_mlp": 48,
    "no_rope_layers": [1, 0],
}
# The layout that each family runs on, and its changes to the tiny config.
FAMILIES = {
    "gemma2": (
        "tree",
        WINDOW | {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 1.5},
    ),
    "gemma3_text": ("tree", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "mistral": ("tree", WINDOW),
    "granite": ("tree", {"logits_scaling": 0.3, "attention_multiplier": 0.5}),
    "cohere": ("tree", {"logit_scale": 3.0}),
    "gpt2": ("tree", {}),
    "opt": ("tree", {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.1}),
    "phi": ("tree", {}),
    "qwen2": ("tree", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("tree", {}),
    "mixtral": ("tree", WINDOW | EXPERTS),
    "llama4_text": ("tree", CHUNKED_ATTENTION | {"attn_temperature_tuning": False}),
    "llama": ("tree", {}),
    "phi3": ("tree", WINDOW),
    "gpt_neox": ("tree", {}),
    "olmo2": ("tree", {}),
    "olmo3": ("tree", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3_moe": ("tree", QWEN_EXPERTS),
    "qwen2_moe": ("tree", QWEN_EXPERTS | {"shared_expert_intermediate_size": 16}),
    "olmoe": ("tree", QWEN_EXPERTS),
    "granitemoe": ("tree", EXPERTS | {"logits_scaling": 0.3}),
    "smollm3": ("tree", {"no_rope_layers": [1, 0]}),
    "gemma": ("tree", {}),
    "cohere2": ("tree", WINDOW | {"logit_scale": 3.0}),
    "starcoder2": ("tree", WINDOW),
    "stablelm": ("plain", {}),
    "glm4": ("tree", {}),
    "gpt_bigcode": ("tree", {}),
    "qwen3_next": ("tree", QWEN_EXPERTS | LINEAR_ATTENTION),
    "qwen3_5_text": ("tree", LINEAR_ATTENTION),
    "qwen3_5_moe_text": ("tree", QWEN_EXPERTS | LINEAR_ATTENTION),
    "granitemoehybrid": ("tree", GRANITE_HYBRID),
    "nemotron_h": ("tree", NEMOTRON),
    "bloom": ("plain", {}),
    "mamba": ("plain", {"state_size": 4}),
    "falcon": ("plain", {}),
    "gpt_oss": ("tree", WINDOW | EXPERTS),
    "lfm2": ("tree", {"layer_types": ["conv", "full_attention"]}),
}


@pytest.mark.parametrize(("budget", "lora"), [(30, False), (9999, False), (90, True)])
@pytest.mark.parametrize("family", FAMILIES)
def test_family_equals_its_own_forward(family, budget, lora, tokenizer, capsys):
    layout, changes = FAMILIES[family]
    reference = make_model(family, **changes)
    engine, batch = start(
        "dpo-sigmoid", copy.deepcopy(reference), PAIRS, token_budget=budget, lora=lora
    )
    nudged(engine.policy.module)
    assert_matches(
        engine, batch, lambda policy: plain.loss("dpo-sigmoid", policy, reference, tokenizer, PAIRS)
    )
    assert engine.policy.runner.plan.layout == layout
    assert engine.policy.runner.plan.logit_transform is not None
    assert ("not tree or packed, as " in capsys.readouterr().err) == (layout == "plain")


def test_the_docs_list_these_families():
    for layout in ("tree", "plain"):
        names = ", ".join(sorted(name for name, (best, _) in FAMILIES.items() if best == layout))
        assert f"| `{layout}` | {names} |" in (ROOT / "docs" / "architecture.md").read_text()


@pytest.mark.parametrize("budget", [1, 9999])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "gpt_oss"])
def test_the_router_loss_is_added_for_each_micro_batch(family, budget, tokenizer):
    model = make_model(family, **FAMILIES[family][1] | {"router_aux_loss_coef": 0.5})
    rows = [{"prompt": "ab", "completion": "cdefg"}, {"prompt": "12", "completion": "345"}]
    engine, batch = start("sft", model, rows, token_budget=budget, layout="plain")

    def router_loss(rows):
        texts = [row["prompt"] + row["completion"] + "</s>" for row in rows]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return 0.5 * model(**inputs, output_router_logits=True).aux_loss

    def expected(model):
        micro_batches = [rows] if budget > 1 else [rows[:1], rows[1:]]
        mean_router_loss = sum(map(router_loss, micro_batches)) / len(micro_batches)
        return plain.loss("sft", model, None, tokenizer, rows) + mean_router_loss

    assert assert_matches(engine, batch, expected)["router_loss"] > 0.5


def test_the_router_loss_covers_the_tokens_of_a_packed_row(tokenizer):
    model = make_model("mixtral", **EXPERTS | {"router_aux_loss_coef": 0.5})
    rows = [{"prompt": "ab", "completion": "cde"}, {"prompt": "12", "completion": "345"}]
    engine, batch = start("sft", model, rows)
    ids = torch.tensor(tokenizer(["abcde", "12345"])["input_ids"])

    def expected(model):
        router_loss = 0.5 * model(ids, output_router_logits=True).aux_loss
        return plain.loss("sft", model, None, tokenizer, rows) + router_loss

    assert_matches(engine, batch, expected)


def make_multimodal(family, text):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 8}
    vision |= {"num_attention_heads": 2, "patch_size": 4}
    extra = {"mm_tokens_per_image": 4} if family == "gemma3" else {}
    text_config = make_model(text, **FAMILIES[text][1]).config
    config = AutoConfig.for_model(family, text_config=text_config, vision_config=vision, **extra)
    return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("families", [("gemma3", "gemma3_text"), ("llava", "llama")], ids=str)
def test_a_multimodal_checkpoint_trains_on_text(families, lora, tokenizer, tmp_path):
    make_multimodal(*families).save_pretrained(tmp_path)
    engine, batch = start("sft", tmp_path, COMPLETIONS, lora=lora)
    nudged(engine.policy.module)
    assert_matches(engine, batch, lambda m: plain.loss("sft", m, None, tokenizer, COMPLETIONS))


def test_a_multimodal_checkpoint_warns_of_what_is_left_out(tmp_path, capsys):
    make_multimodal("llama4", "llama4_text").save_pretrained(tmp_path / "llama4")
    start("sft", tmp_path / "llama4", COMPLETIONS)
    assert "Only the language model" in capsys.readouterr().err


def test_a_checkpoint_without_a_head_is_refused(tmp_path):
    make_model().model.save_pretrained(tmp_path)
    with pytest.raises(oc.UsageError, match="no weights for lm_head"):
        start("sft", tmp_path, COMPLETIONS)


@pytest.mark.parametrize("layout", ["tree", "packed", "plain"])
def test_a_sliding_window_longer_than_the_self_checks_probe_is_exact(layout, tokenizer):
    engine, batch = start(
        "sft", make_model("mistral", sliding_window=20), COMPLETIONS, layout=layout
    )
    assert_matches(engine, batch, lambda m: plain.loss("sft", m, None, tokenizer, COMPLETIONS))
    assert engine.policy.runner.plan.layout == layout


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "original_max_position_embeddings": 24,
            "short_factor": [1.0] * 4,
            "long_factor": [5.0] * 4,
            "factor": 4.0,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_rope_that_depends_on_length_is_exact(rope, tokenizer):
    def fresh_model():
        parameters = rope | {"rope_theta": 100.0}
        return make_model(rope_parameters=parameters, max_position_embeddings=24)

    engine, batch = start("sft", fresh_model(), COMPLETIONS[::-1], max_length=100)
    actual = engine.policy.logprobs(batch.completion)
    for values, row in zip(actual, COMPLETIONS[::-1], strict=True):
        expected = plain.logprobs(fresh_model(), tokenizer, row["prompt"], row["completion"])
        assert_close(values[: len(expected)].detach(), expected)


def test_attention_temperature_tuning_rules_out_packed_layouts(tokenizer):
    model = make_model(
        "llama4_text", **CHUNKED_ATTENTION, attn_temperature_tuning=True, floor_scale=40
    )
    engine, batch = start("sft", model, COMPLETIONS)
    assert engine.policy.runner.plan.layout is Layout.PLAIN
    assert_matches(engine, batch, lambda m: plain.loss("sft", m, None, tokenizer, COMPLETIONS))


def test_top_k_sparse_attention_is_not_padded_beyond_k_tokens(tokenizer):
    sizes = {"index_topk": 20, "index_n_heads": 2, "index_head_dim": 16, "num_key_value_heads": 4}
    sizes |= {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    model = make_model("deepseek_v32", v_head_dim=8, first_k_dense_replace=2, **sizes)
    engine, batch = start("sft", model, COMPLETIONS)
    assert_matches(engine, batch, lambda m: plain.loss("sft", m, None, tokenizer, COMPLETIONS))
