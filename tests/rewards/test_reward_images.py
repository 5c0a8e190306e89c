"""A vision-language reward model is shown the row's images."""

import json

import pytest
import torch

import objectives_core as oc
from objectives_core.data.images.reader import ImageReader
from objectives_core.distributed.context import DistContext
from objectives_core.errors import RewardError
from objectives_core.models.classes import classifier_class
from objectives_core.models.hub import Hub
from objectives_core.rewards.reward_model import RewardModel
from support import assert_close
from tiny import make_model
from tiny_vlm import make_processor, make_vlm, make_vlm_model, picture

IMAGES = [[picture(0)], [], [picture(1)], [picture(2, (32, 16)), picture(0)]]


def asking(images):
    parts = [*[{"type": "image"}] * len(images), {"type": "text", "text": "What is it?"}]
    return [{"role": "user", "content": parts}]


def make_scorer(family):
    model = make_vlm_model(family, pad_token_id=2)
    model.config.num_labels = 1
    scorer = classifier_class(model.config)(model.config).eval()
    scorer.model = model.model
    return scorer, make_processor(family)


def own_score(scorer, images, reply):
    model, processor = scorer
    text = processor.apply_chat_template([*asking(images), {"role": "assistant", "content": reply}])
    options = {"add_special_tokens": not text.startswith("<s>"), "return_tensors": "pt"}
    inputs = processor(text=[text], images=[images] if images else None, **options)
    return model(**inputs, use_cache=False).logits.item()


def loaded(scorer):
    """Return the reward model, and a function that scores one reply after each list of images."""
    reward = RewardModel(scorer, None, Hub())
    reward.load(torch.device("cpu"), "auto", DistContext(), lambda *_: None)
    reward.token_budget, reader = 999, ImageReader(reward._processor)

    def score(reply, images=IMAGES, prompt=asking):
        files = [[reader.read(image, print) for image in row] for row in images]
        return reward.score(
            list(map(prompt, images)), [reply] * len(files), [0] * len(files), files
        )

    return reward, score


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "llava"])
def test_rewards_equal_the_classifiers_own_forward(family):
    _, score = loaded(scorer := make_scorer(family))
    assert_close(score("A cat.")[0], [own_score(scorer, x, "A cat.") for x in IMAGES])
    first, _, other, _ = score(" A cat.", prompt=lambda _: "It is")[0]
    assert abs(first - other) > 1e-4


def test_a_long_text_keeps_its_images_and_a_reply_cannot_write_one():
    reward, score = loaded(scorer := make_scorer("llava"))
    assert_close(score("<image>")[0], [own_score(scorer, x, "< image>") for x in IMAGES])
    reward.limit = 40
    (first, other), cut = score("A cat." * 9, IMAGES[::2])
    assert cut == [True, True]
    assert abs(first - other) > 1e-4
    reward.limit = 12
    with pytest.raises(RewardError, match="leave no room"):
        score("A cat.")


def test_a_run_shows_each_rows_images_to_a_model_that_can_see(train, tmp_path):
    rows = [{"prompt": asking(images), "images": images} for images in IMAGES]
    options = {"model": make_vlm("qwen3_vl", tmp_path / "policy"), "data": rows, "steps": 1}
    options["set"] = {"max_new_tokens": 3, "num_generations": 2}
    run = train("grpo", reward=(scorer := make_scorer("llava")), **options)
    lines = list(map(json.loads, (run.output / "completions.jsonl").read_text().splitlines()))
    expected = [own_score(scorer, IMAGES[x["row"] - 1], x["completion"]) for x in lines]
    assert_close([line["reward"] for line in lines], expected)

    config = make_model(num_labels=1).config
    with pytest.raises(oc.UsageError, match=r"reward model .* reads only text"):
        train(
            "grpo", "b", reward=(classifier_class(config)(config), scorer[1].tokenizer), **options
        )
