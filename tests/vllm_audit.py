"""A vLLM sampler that compares every sample with transformers, on the weights that it was sent."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from objectives_vllm import VLLMSampler


def logprobs(model, request, ids):
    with torch.no_grad():
        logits = model(torch.tensor([[*request.prompt, *ids]])).logits[0, -1 - len(ids) : -1]
    return (logits / request.temperature).log_softmax(-1)[range(len(ids)), ids]


class Audited(VLLMSampler):
    """`gap` is the largest from those weights, and `gap_to_base` from the untrained model."""

    def start(self, setup):
        super().start(setup)
        self.setup, self.versions, self.gap, self.gap_to_base = setup, [], 0.0, 0.0
        self.base = AutoModelForCausalLM.from_pretrained(setup.model)

    def update_weights(self, folder, version):
        super().update_weights(folder, version)
        self.versions.append(version)
        has_adapter = self.setup.lora_rank is not None
        model = AutoModelForCausalLM.from_pretrained(self.setup.model if has_adapter else folder)
        self.model = PeftModel.from_pretrained(model, folder) if has_adapter else model

    def generate(self, requests):
        samples = super().generate(requests)
        for request, sample in zip(requests, samples, strict=True):
            ours, base = (logprobs(model, request, sample.ids) for model in (self.model, self.base))
            theirs = torch.tensor(sample.logprobs)
            self.gap = max(self.gap, float((theirs - ours).abs().max()))
            self.gap_to_base = max(self.gap_to_base, float((theirs - base).abs().max()))
        return samples
