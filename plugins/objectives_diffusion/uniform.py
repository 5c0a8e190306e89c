"""Departures from the published recipe: there is no `mean_loo`, sliding layers show the decoder
the window that it has at inference, and past the end of a cut reply the canvas is pure noise."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from objectives_core import (
    Demonstrations,
    Loss,
    Model,
    Schema,
    Setup,
    Tokens,
    UsageError,
)
from objectives_diffusion.common import Denoising, closing_stop
from objectives_diffusion.tiny_gemma import TINY_CONFIG


class Canvases(Schema):
    whole: Tokens
    """The clean row, scored from its second token on."""
    block: Tokens
    """The canvas's targets, after all that comes before them."""
    canvas: Tensor
    """`[rows, canvas length]`: the block with noise."""
    conditioned: Tensor
    """`[rows]`: whether the decoder is shown its own first guess."""


class UniformBlockDiffusion(Denoising):
    """DiffusionGemma's recipe: uniform noise, self-conditioning and an autoregressive co-loss.

    Each row draws one block of its last reply and a noise level t. Each token of the block is
    replaced by a random one with probability t, which gives the canvas.
    loss = mean -log π(block token | canvas, all before the block), replaced or not,
    + ar_weight · mean -log π(token | earlier tokens), by the encoder, prompt included.

    It has been tested on a tiny random config only, never on the real weights.
    """

    name = "block-diffusion-uniform"
    min_noise: float = Field(default=0.0001, ge=0, le=1, description="The lowest t.")
    max_noise: float = Field(default=0.9999, gt=0, le=1, description="The highest t.")
    self_conditioning: float = Field(
        default=0.5, ge=0, le=1, description="The chance that a row is shown its own first guess."
    )
    ar_weight: float = Field(default=1.0, ge=0, description="Weight of the autoregressive loss.")

    def setup(self, policy: Setup) -> None:
        from transformers import DiffusionGemmaForBlockDiffusion

        policy.use_class(DiffusionGemmaForBlockDiffusion, tiny_config=TINY_CONFIG)
        policy.freeze("router", "vision_tower", "embed_vision")

    def prepare(self, batch: Demonstrations, policy: Model) -> Canvases:
        config: Any = policy.module.config
        if config.text_config.use_bidirectional_attention == "all":
            raise UsageError(
                f"{self.name} needs a causal encoder, but this model's config has "
                "use_bidirectional_attention='all', which shows it the tokens to predict."
            )
        field, size = batch.completion, config.canvas_length
        rows, prefixes, blocks, canvases, draws = field.tolist(context=True), [], [], [], []
        for row, (ids, random) in enumerate(zip(rows, batch.generators(), strict=True)):
            start, reply = _last_reply(ids, field.places[row][field.mask[row]].tolist())
            offset = size * int(torch.randint(-(-len(reply) // size), (), generator=random))
            block = (reply[offset:] + closing_stop(reply, policy) * size)[:size]
            prefixes.append(ids[: start + offset])
            blocks.append(block)
            canvases.append(self._noised(block, size, config.text_config.vocab_size, random))
            draws.append(torch.rand((), generator=random))
        return Canvases(
            index=batch.index,
            whole=Tokens(rows, [[False] + [True] * (len(ids) - 1) for ids in rows]),
            block=Tokens(prefixes, [[False] * len(ids) for ids in prefixes]).followed_by(blocks),
            canvas=torch.stack(canvases),
            conditioned=torch.stack(draws) < self.self_conditioning,
        )

    def loss(self, batch: Canvases, policy: Model) -> Loss:
        diffusion_rows, ar_rows = [], []
        for row, ids in enumerate(batch.whole.tolist(context=True)):
            start, conditioned = int(batch.block.places[row, 0]), bool(batch.conditioned[row])
            denoised, following = _logits(policy.module, ids, start, batch.canvas[row], conditioned)
            diffusion_rows.append(_nll(denoised, batch.block, row))
            ar_rows.append(_nll(following, batch.whole, row))
        diffusion, ar = torch.stack(diffusion_rows), torch.stack(ar_rows)  # [rows, tokens]
        co_loss = Loss.per_token(ar, batch.whole, ar=ar)
        return (
            Loss.per_token(diffusion, batch.block, diffusion=diffusion) + self.ar_weight * co_loss
        )

    def generate(
        self, prompts: Tokens, policy: Model, *, max_new_tokens: int, temperature: float
    ) -> Tokens:
        """The model's own sampler, which ends each block on the likeliest tokens of its last pass.

        `temperature` is that of the drafts before it. 0 leaves them on the model's own schedule:
        the sampler keeps tokens by their entropy, so greedy drafts would all be kept at once.
        """
        module: Any = policy.module
        # The sampler refuses a schedule whose ends are equal.
        schedule = {"t_min": temperature, "t_max": temperature * 1.000001} if temperature else {}
        replies = []
        for ids in prompts.tolist(context=True):
            most = min(max_new_tokens, policy.max_length - len(ids))
            written = module.generate(
                input_ids=torch.tensor([ids], device=module.device),
                max_new_tokens=most,
                max_length=len(ids) + most,  # Or the checkpoint's own would apply.
                eos_token_id=sorted(policy.stop_ids) or None,
                return_dict_in_generate=False,
                **schedule,
            )
            reply = written[0, len(ids) :][:most].tolist()  # It writes whole blocks.
            ends = (n + 1 for n, token in enumerate(reply) if token in policy.stop_ids)
            replies.append(reply[: next(ends, most)])
        return prompts.followed_by(replies)

    def _noised(self, block: list[int], size: int, tokens: int, random: torch.Generator) -> Tensor:
        t = torch.empty(()).uniform_(self.min_noise, self.max_noise, generator=random)
        canvas = torch.randint(tokens, (size,), generator=random)
        kept = torch.rand(len(block), generator=random) >= t
        canvas[: len(block)][kept] = torch.tensor(block)[kept]
        return canvas


def _last_reply(ids: list[int], places: list[int]) -> tuple[int, list[int]]:
    """Where the last unbroken span of scored tokens starts, and its ids."""
    scored = set(places)
    start = max(place for place in places if place - 1 not in scored)
    return start, ids[start : places[-1] + 1]


def _logits(
    module: Any, ids: list[int], start: int, canvas: Tensor, conditioned: bool
) -> tuple[Tensor, Tensor]:
    """The decoder's logits for a canvas at `start`, and the encoder's for each next token.

    Sliding layers cache only their last window, so the encoder pauses while the decoder reads.
    """
    encoder, row = module.get_encoder(), canvas.new_tensor([ids])
    prefix = encoder(input_ids=row[:, :start])
    inputs = {"cache": prefix.cache, "decoder_input_ids": canvas[None]}
    with torch.no_grad():
        guess = module(**inputs).logits if conditioned else None
    denoised = module(**inputs, self_conditioning_logits=guess).logits[0]
    rest = encoder(input_ids=row[:, start:], cache=prefix.cache)
    states = torch.cat([prefix.last_hidden_state[0], rest.last_hidden_state[0]])
    cap = module.final_logit_softcapping
    return denoised, cap * torch.tanh(module.lm_head(states).float() / cap)


def _nll(logits: Tensor, field: Tokens, row: int) -> Tensor:
    """Of a row's scored tokens under the first of `logits`, padded to the field's width."""
    targets = field.ids[row][field.mask[row]]
    nll = cross_entropy(logits[: len(targets)], targets, reduction="none")
    return pad(nll, (0, field.mask.shape[1] - len(nll)))
