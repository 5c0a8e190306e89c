"""Images in the engine, against each model's own processor and forward."""

from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import logsigmoid
from transformers import AutoModelForImageTextToText

import objectives_core as oc
from objectives_core.contract.tokens import sequences_of
from objectives_core.generation.decoders import HFCacheDecoder, NoCacheDecoder
from objectives_core.generation.kv_cache import StaticKVCacheDecoder
from objectives_core.models.packing import Layout, count_tokens
from objectives_core.models.vision import ImagePlan, Vision
from support import assert_close, assert_matches, start
from tiny import Echo, nudged
from tiny_vlm import FAMILIES, make_vlm, own_processor, picture

# Equal text with other images, two images of two sizes, none, and an image that comes again.
IMAGES = [[picture(0)], [picture(1)], [picture(2, (32, 16)), picture(0)], [], [picture(0)]]


def asking(images, text="What is it?"):
    parts = [*[{"type": "image"}] * len(images), {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def saying(text):
    return [{"role": "assistant", "content": [{"type": "text", "text": text}]}]


PROMPTS = [{"prompt": asking(images), "images": images, "turns": 2} for images in IMAGES]
PAIRS = [
    row | {"chosen": saying("A cat."), "rejected": saying("A dog, or not.")} for row in PROMPTS
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    class Folders(dict):
        def __missing__(self, family):
            return self.setdefault(family, make_vlm(family, tmp_path_factory.mktemp(family)))

    return Folders()


def own_inputs(processor, messages, images, **options):
    text = processor.apply_chat_template(messages, **options)

    return processor(
        text=[text],
        images=[images] if images else None,
        add_special_tokens=not text.startswith("<s>"),
        return_tensors="pt",
    )


def own_logprob(model, processor, row, side):
    inputs = own_inputs(processor, row["prompt"] + row[side], row["images"])
    prompt = own_inputs(processor, row["prompt"], row["images"], add_generation_prompt=True)
    first, ids = prompt["input_ids"].shape[1], inputs["input_ids"][0]
    logprobs = model(**inputs, use_cache=False).logits[0, first - 1 : -1].log_softmax(-1)
    return logprobs.gather(1, ids[first:, None]).sum()


def check_dpo(folder, rows=PAIRS, **options):
    engine, batch = start("dpo-sigmoid", folder, rows, tokenizer=None, **options)
    processor = engine.engine.policy.runner.vision.processor.hf
    reference = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    nudged(engine.policy.module)

    def margin(model, row):
        return own_logprob(model, processor, row, "chosen") - own_logprob(
            model, processor, row, "rejected"
        )

    def plain_loss(policy):
        with torch.no_grad():
            baseline = torch.stack([margin(reference, row) for row in rows])
        margins = torch.stack([margin(policy, row) for row in rows])
        return -logsigmoid(0.1 * (margins - baseline)).mean()

    assert_matches(engine, batch, plain_loss, 3e-5)
    return engine, batch


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"layout": "plain", "lora": True}], ids=["tree", "plain"])
def test_loss_and_gradients_equal_the_models_own(family, options, folders):
    engine, _ = check_dpo(folders[family], **options)
    plan = engine.policy.runner.plan
    assert plan.layout == options.get("layout", "tree")
    assert plan.images == ImagePlan(bidirectional=family == "gemma3" and not options)


def test_a_window_that_is_shorter_than_an_image_and_a_small_budget_stay_exact(tmp_path):
    check_dpo(make_vlm("gemma3", tmp_path, sliding_window=3), token_budget=20)


@pytest.mark.parametrize(
    ("spoilt", "wrong", "said"),
    [
        ("add_to_row", lambda _, row, *__: row, "not packed"),
        ("positions", lambda *_: 1 / 0, "encoded at every use"),
    ],
)
def test_the_self_check_falls_back_and_says_so(spoilt, wrong, said, folders, monkeypatch, capsys):
    monkeypatch.setattr(Vision, spoilt, wrong)
    engine, _ = check_dpo(folders["qwen2_5_vl"])
    assert engine.policy.runner.plan.layout is Layout.PLAIN
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options", "most"),
    [
        ("dpo-sigmoid", {"lora": True, "token_budget": 30}, 1),
        ("dpo-sigmoid", {"token_budget": 9999}, 2),
        ("grpo", {"lora": True, "environment": Echo, "set": {"beta": 0.1, "max_new_tokens": 3}}, 1),
    ],
)
def test_an_image_is_encoded_once_for_each_tower(name, options, most, folders, monkeypatch):
    rows = [row | {"system": f"No cache has seen {options}."} for row in PAIRS]
    engine, batch = start(name, folders["idefics3"], rows, tokenizer=None, **options)
    engine.policy.model.rollouts.native.kv_cache_decoder(engine.policy.model)
    counts, encode = Counter(), Vision._encode
    monkeypatch.setattr(Vision, "_encode", lambda s, x: counts.update([x.digest]) or encode(s, x))
    engine.accumulate(batch, step=1)
    assert list(counts.values()) == [most] * 3


def test_the_tree_shares_an_image_but_not_equal_text_after_another(folders):
    _, batch = start("dpo-sigmoid", folders["llava"], PAIRS, tokenizer=None)
    first, other, *_, same = sequences_of(batch.chosen)
    assert count_tokens([first, same], Layout.TREE) == len(first.inputs)
    assert (
        count_tokens([first, other], Layout.TREE) == 2 * len(first.inputs) - first.images[0].start
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("layout", ["tree", "plain"])
def test_sampling_with_a_kv_cache_equals_the_models_own_generate(family, layout, folders):
    engine, batch = start("dpo-sigmoid", folders[family], PAIRS, tokenizer=None, layout=layout)
    policy, processor = engine.policy, own_processor(folders[family])
    decoder = policy.model.rollouts.native.decoder(policy, 99)
    assert type(decoder) is (StaticKVCacheDecoder if layout == "tree" else HFCacheDecoder)
    banned = list(policy.model.vocabulary.media_ids)
    for row, ids in zip(
        PAIRS, policy.sample(batch.prompt, max_new_tokens=4, temperature=0).tolist(), strict=True
    ):
        inputs = own_inputs(processor, row["prompt"], row["images"], add_generation_prompt=True)
        own = policy.module.generate(**inputs, max_new_tokens=4, suppress_tokens=banned)
        assert ids == own[0, inputs["input_ids"].shape[1] :].tolist()


def test_an_episode_on_images_goes_on_from_its_cache_at_the_right_positions(folders):
    class Seeing(Echo):
        def reset(self, turns, images):
            self.left = turns
            return f" {len(images)} of them."

    options = {"environment": Seeing, "max_turn_tokens": 4, "top_k": 1, "tokenizer": None}
    engine, batch = start(
        oc.get("grpo", num_generations=2), folders["qwen3_vl"], PROMPTS, **options
    )
    episodes = engine.prepare(batch).completion
    for sequence in sequences_of(episodes)[::2]:
        last = sequence.scored[-1]
        before = type(sequence)(sequence.ids[:last], sequence.scored[:0], images=sequence.images)
        with torch.no_grad():
            logits = NoCacheDecoder(engine.policy.runner).start([before])[0]
        assert logits.index_fill(0, torch.tensor([3, 4]), -99).argmax() == sequence.ids[last]


def test_lists_of_ids_carry_their_images_and_tensors_are_refused(folders):
    engine, batch = start("dpo-sigmoid", folders["llava"], PAIRS[:2], tokenizer=None)
    rows, lengths = batch.chosen.tolist(context=True), batch.chosen.lengths.tolist()
    flags = [[False] * (len(ids) - n) + [True] * n for ids, n in zip(rows, lengths, strict=True)]
    rebuilt = oc.Tokens([ids[:2] + ids[2:] for ids in rows], flags)
    assert_close(engine.policy.logprobs(rebuilt), engine.policy.logprobs(batch.chosen))
    with pytest.raises(oc.UsageError, match="without their image"):
        engine.policy.logprobs(oc.Tokens(torch.tensor(rows).tolist(), flags))
    end = sequences_of(rebuilt)[0].images[0].end - 1
    with pytest.raises(oc.UsageError, match="cut through an image"):
        oc.Tokens([rows[0][:end]], [flags[0][:end]])


def test_a_plugin_cannot_run_the_module_on_images_that_it_leaves_out(folders, train):
    class Direct(oc.Objective):
        name, schema = "direct", oc.Pairs

        def loss(self, batch, policy):
            module, rows = policy.module, batch.chosen.tolist(context=True)
            losses = [module(input_ids=torch.tensor([ids])).logits.mean() for ids in rows]
            return oc.Loss.per_row(torch.stack(losses) - policy.logprobs(batch.chosen).sum(-1))

    with pytest.raises(oc.UsageError, match="ran `module` on image tokens"):
        train(Direct(), model=folders["qwen3_vl"], data=PAIRS, steps=1)


@pytest.mark.parametrize("name", ["sft", "kto", "orpo", "gkd", "ppo"])
def test_objectives_train_on_images_unchanged(name, folders, train):
    rows = [row | {"completion": row["chosen"], "label": n % 2} for n, row in enumerate(PAIRS)]
    options = {
        "gkd": {"teacher": folders["qwen3_vl"], "set": {"max_new_tokens": 3}},
        "ppo": {"reward": lambda images: list(map(len, images)), "set": {"max_new_tokens": 3}},
    }.get(name, {})
    run = train(name, model=folders["qwen3_vl"], data=rows, steps=2, lora=True, **options)
    assert run.metrics[-1]["grad_norm"] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reward_model_scores_images_and_loads_again(family, folders, train):
    run = train("reward", model=folders[family], data=PAIRS, steps=2, eval_data=PAIRS)
    engine, batch = start("reward", str(run.output), PAIRS, tokenizer=None)
    scores = engine.policy.scores(batch.chosen)
    assert (scores[0] - scores[1]).abs() > 1e-4
    assert_close(scores[0], scores[4])
    assert_close(engine.accumulate(batch)["loss"], run.metrics[-1]["eval_loss"])


@pytest.mark.parametrize(
    ("options", "trains"),
    [
        ({}, True),
        ({"vision_tower": "freeze"}, False),
        ({"lora": True}, False),
        ({"lora": True, "vision_tower": "train"}, True),
    ],
)
def test_which_runs_train_the_tower(options, trains, folders):
    engine, _ = check_dpo(folders["idefics3"], PAIRS[:2], **options)
    assert engine.policy.runner.vision.is_trained is trains


def test_a_frozen_tower_includes_the_newline_that_llava_next_adds_to_its_features(folders):
    engine, _ = check_dpo(folders["llava_next"], PAIRS[:2], vision_tower="freeze")
    assert not engine.policy.module.model.image_newline.requires_grad


def test_a_hook_on_a_callers_tower_reaches_the_policy_alone(folders):
    model = AutoModelForImageTextToText.from_pretrained(folders["llava"])
    adapted = get_peft_model(model, LoraConfig(target_modules=["down_proj"]))
    engine, batch = start("dpo-sigmoid", adapted, PAIRS[:2], tokenizer=None)
    models = engine.models
    before = models["policy"].logprobs(batch.chosen)
    model.model.multi_modal_projector.register_forward_hook(lambda *call: -call[-1])
    assert (models["policy"].logprobs(batch.chosen) - before).abs().max() > 1e-3
    models = engine.models
    assert (models["policy"].logprobs(batch.chosen) - before).abs().max() > 1e-3
    assert_close(models["reference"].logprobs(batch.chosen), before)


def test_an_adapter_of_the_language_model_alone_can_become_a_reward_model(folders, train):
    adapter = str(train(model=folders["qwen3_5"], lora=True, steps=1).output)
    assert train("reward", "scorer", model=adapter, steps=1).metrics[-1]["grad_norm"] > 0
    with pytest.raises(oc.UsageError, match="for the language model alone"):
        train("reward", "seeing", model=adapter, data=PAIRS)


def test_a_run_is_saved_with_its_processor_and_generates_from_an_image(folders, train):
    options = {"model": folders["idefics3"], "data": PAIRS, "lora": True, "steps": 1}
    run = train(processor_option={"do_image_splitting": False}, **options)
    assert own_processor(run.output).image_processor.do_image_splitting is False
    replies = {
        oc.generate(model=str(run.output), prompt="What?", image=[picture(n)], max_new_tokens=8)
        for n in range(3)
    }
    assert len(replies) > 1
