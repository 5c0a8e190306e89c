"""Departures from the paper's code: noise levels are drawn independently, not stratified over the
batch, and the mask token's logit is left as it is in the loss."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from objectives_core import Demonstrations, Loss, Model, Schema, Setup, Tokens
from objectives_diffusion.blocks import Blocks
from objectives_diffusion.common import Denoising, closing_stop
from objectives_diffusion.unmasking import Unmasker


class Noised(Schema):
    tokens: Tokens
    scale: Tensor
    """`[rows, tokens]`: 1/t where a token is masked, else 0."""


class BlockDiffusion(Denoising):
    """Masked block diffusion (BD3-LM) on a causal model, with all blocks of a row in one pass.

    Each block draws a noise level t, and each of its scored tokens is masked with probability t.
    loss = Σ_masked -log π(token | its noisy block, earlier clean blocks) / t, over the number
    of scored tokens, masked or not. arXiv:2503.09573.
    """

    name = "block-diffusion"
    block_size: int = Field(default=16, ge=1, description="Tokens that are denoised together.")
    min_noise: float = Field(default=0.001, gt=0, le=1, description="The lowest t.")
    max_noise: float = Field(default=1.0, gt=0, le=1, description="The highest t.")
    shift_logits: bool = Field(
        default=True, description="Predict a token from the output before it, as in pre-training."
    )
    tokens_per_step: int = Field(
        default=1, ge=1, description="For `generate` only: tokens to unmask in each pass."
    )

    def setup(self, policy: Setup) -> None:
        policy.need_token("mask", "<|mask|>")

    def prepare(self, batch: Demonstrations, policy: Model) -> Noised:
        field, blocks = batch.completion, Blocks(self.block_size, self.shift_logits)
        patterns, scales = [], []
        for row, (ids, random) in enumerate(
            zip(field.tolist(context=True), batch.generators(), strict=True)
        ):
            clean, places = self._whole_blocks(
                ids, field.places[row][field.mask[row]].cpu(), policy
            )
            levels = torch.empty(len(clean) // self.block_size + 1)
            levels.uniform_(self.min_noise, self.max_noise, generator=random)
            t = levels[places // self.block_size]
            masked = torch.rand(len(places), generator=random) < t
            noisy = clean.index_fill(0, places[masked], policy.tokenizer.mask_token_id)
            patterns.append(blocks.pattern(clean, noisy, places))
            scales.append(masked / t)
        tokens, scale = Tokens.from_patterns(patterns), pad_sequence(scales, batch_first=True)
        return Noised(index=batch.index, tokens=tokens, scale=scale)

    def loss(self, batch: Noised, policy: Model) -> Loss:
        nll = -policy.logprobs(batch.tokens)  # [rows, tokens]
        return Loss.per_token(batch.scale * nll, batch.tokens, masked=batch.scale > 0)

    def generate(
        self, prompts: Tokens, policy: Model, *, max_new_tokens: int, temperature: float
    ) -> Tokens:
        blocks = Blocks(self.block_size, self.shift_logits)
        unmasker = Unmasker(policy, blocks, self.tokens_per_step, temperature)
        replies = [unmasker.write(ids, max_new_tokens) for ids in prompts.tolist(context=True)]
        return prompts.followed_by(replies)

    def _whole_blocks(self, ids: list[int], places: Tensor, policy: Model) -> tuple[Tensor, Tensor]:
        """Fill the last block with scored stop tokens, unless the reply was cut before its own."""
        ids = ids[: int(places[-1]) + 1]
        fill = closing_stop(ids, policy) * min(
            -len(ids) % self.block_size, policy.max_length - len(ids)
        )
        return torch.tensor(ids + fill), torch.cat([places, len(ids) + torch.arange(len(fill))])
