"""A pretrained vision-language model, against its own processor and forward."""

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForImageTextToText, AutoProcessor

from objectives_core.models.packing import Layout
from objectives_core.models.vision import ImagePlan
from support import assert_matches, start
from tiny import nudged, user
from tiny_vlm import picture

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = [user([{"type": "image"}, {"type": "text", "text": "What is it?"}])]
REPLIES = {
    side: [{"role": "assistant", "content": text}]
    for side, text in (("chosen", "A cat."), ("rejected", "A dog, or not."))
}
# The text is equal, so only the images keep the rows apart in the tree.
ROWS = [{"prompt": PROMPT, "images": [picture(seed)]} | REPLIES for seed in (0, 1)]


@pytest.mark.real_model
def test_smolvlms_loss_and_gradients_equal_its_own_forward():
    tile = {"longest_edge": 128}  # The tower's work on its usual 512 pixels is 20 times this.
    processor = AutoProcessor.from_pretrained(
        MODEL, do_image_splitting=False, size=tile, max_image_size=tile, image_seq_len=4
    )

    def own_inputs(messages, images, **options):
        text = processor.apply_chat_template(messages, **options)
        return processor(text=[text], images=[images], return_tensors="pt")

    def logprob(model, images, reply):
        inputs = own_inputs(PROMPT + reply, images)
        first = own_inputs(PROMPT, images, add_generation_prompt=True)["input_ids"].shape[1]
        logprobs = model(**inputs, use_cache=False).logits[0, first - 1 : -1].log_softmax(-1)
        return logprobs.gather(1, inputs["input_ids"][0, first:, None]).sum()

    def margins(model):
        pairs = [[logprob(model, row["images"], row[side]) for side in REPLIES] for row in ROWS]
        return torch.stack([chosen - rejected for chosen, rejected in pairs])

    with torch.no_grad():
        baseline = margins(AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32))
    engine, batch = start("dpo-sigmoid", MODEL, ROWS, tokenizer=processor, lora=True)
    plan = engine.policy.runner.plan
    assert (plan.layout, plan.images) == (Layout.TREE, ImagePlan())
    nudged(engine.policy.module)
    assert_matches(engine, batch, lambda m: -logsigmoid(0.1 * (margins(m) - baseline)).mean(), 1e-4)
