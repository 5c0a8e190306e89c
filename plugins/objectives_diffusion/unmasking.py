"""Write block after block, each by unmasking its most confident tokens first."""

from dataclasses import dataclass

import torch
from torch import Tensor

from objectives_core import Model, Tokens
from objectives_diffusion.blocks import Blocks


@dataclass(frozen=True)
class Unmasker:
    policy: Model
    blocks: Blocks
    tokens_per_step: int
    temperature: float

    def write(self, prompt: list[int], most: int) -> list[int]:
        """The prompt's tail stays in the first block, so the blocks lie as they did in training."""
        ids, size = torch.tensor(prompt), self.blocks.size
        while len(ids) < min(len(prompt) + most, self.policy.max_length):
            ids = self._filled(ids, min((len(ids) // size + 1) * size, self.policy.max_length))
            reply = ids[len(prompt) :].tolist()
            if stops := [n for n, token in enumerate(reply) if token in self.policy.stop_ids]:
                return reply[: min(stops[0] + 1, most)]
        return ids[len(prompt) :][:most].tolist()

    def _filled(self, known: Tensor, length: int) -> Tensor:
        masked = torch.arange(len(known), length)
        ids = torch.cat([known, torch.full_like(masked, self.policy.tokenizer.mask_token_id)])
        while len(masked):
            field = Tokens.from_patterns([self.blocks.pattern(ids, ids, masked)])
            proposals, confidence = self.policy.map_logits(self._propose, field)[0].cpu().unbind(-1)
            order = confidence.argsort(descending=True, stable=True)
            settled, rest = order[: self.tokens_per_step], order[self.tokens_per_step :]
            ids[masked[settled]] = proposals[settled].long()
            masked = masked[rest].sort().values
        return ids

    def _propose(self, logits: Tensor) -> Tensor:
        """`[tokens, 2]`: a token for each place, and its probability at temperature 1."""
        logits = logits.clone()
        logits[:, self.policy.tokenizer.mask_token_id] = -torch.inf
        if self.temperature:
            tokens = (logits / self.temperature).softmax(-1).multinomial(1)
        else:
            tokens = logits.argmax(-1, keepdim=True)
        return torch.cat([tokens.float(), logits.softmax(-1).gather(1, tokens)], dim=1)
