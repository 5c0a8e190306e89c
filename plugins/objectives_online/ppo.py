"""PPO with a value head and GAE.

Unlike TRL's PPO, the value head shares the policy's backbone, and the score is added at the
completion's last token, not at the position after it.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from objectives_core import Loss, Model, Rewards, Schema, Tokens
from objectives_online.common import Online, Prompts, clipped_surrogate, fill_missing_rewards, k3
from objectives_online.correction import CorrectionOptions, correction


class Episodes(Schema):
    """A batch of PPO rollouts, with one completion per prompt."""

    completion: Tokens
    reward: Tensor
    """`[rows]`: the score, before the KL and missing-EOS penalties."""
    truncated: Tensor
    """`[rows]`, bool: the completion has no stop token."""
    old: Tensor
    """`[rows, tokens]`: old log-probs, from the sampling policy."""
    old_value: Tensor
    """`[rows, tokens]`: the value head's estimates at sampling time."""
    kl: Tensor
    """`[rows, tokens]`: the estimated KL from the sampling policy to the reference."""
    advantage: Tensor
    """`[rows, tokens]`: whitened GAE advantages."""
    target: Tensor
    """`[rows, tokens]`: the returns, which the value head is regressed on."""


class PPO(Online, CorrectionOptions):
    """Proximal policy optimisation, with a value head and generalised advantage estimation (GAE).

    Each token's reward is -kl_coef·KL, and the last token also gets the completion's score.
    loss = -min(r·A, clip(r, 1-ε, 1+ε)·A) + vf_coef·½·clipped squared value error per token, with
    the importance ratio r = π / π_old and whitened GAE advantages A. arXiv:1909.08593.
    """

    name = "ppo"
    max_new_tokens: int = Field(default=53, ge=1, description="Maximum tokens in a completion.")
    temperature: float = Field(
        default=0.7, gt=0, description="Temperature for sampling and for log-probs in the loss."
    )
    passes: int = Field(
        default=4, ge=1, description="Optimizer steps per batch of rollouts (TRL's num_ppo_epochs)."
    )
    kl_coef: float = Field(
        default=0.05, ge=0, description="Coefficient of the KL penalty in the reward."
    )
    kl_estimator: Literal["k1", "k3"] = Field(
        default="k1", description="`k1` is the log-ratio to the reference; `k3` is never negative."
    )
    gamma: float = Field(default=1.0, ge=0, le=1, description="Discount factor.")
    lam: float = Field(default=0.95, ge=0, le=1, description="GAE's λ.")
    cliprange: float = Field(default=0.2, ge=0, description="Clip range ε of the importance ratio.")
    cliprange_value: float = Field(
        default=0.2, ge=0, description="Clip range of the value estimate."
    )
    vf_coef: float = Field(default=0.1, ge=0, description="Weight of the value loss.")
    whiten_rewards: bool = Field(default=False, description="Scale per-token rewards to std 1.")
    missing_eos_penalty: float = Field(
        default=0.0, ge=0, description="Subtracted from the reward of a truncated completion."
    )

    def build_parameters(self, policy: Model) -> nn.Module:
        """Build the value head, initialised to zero."""
        head = nn.Linear(policy.hidden_size, 1)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        return head

    def prepare(
        self,
        batch: Prompts,
        policy: Model,
        reference: Model,
        rewards: Rewards,
        parameters: nn.Module,
    ) -> Episodes:
        completion = self.roll_out(policy, batch.prompt)
        score = fill_missing_rewards(rewards(completion, batch.index))  # [rows]
        truncated = policy.truncated(completion)
        old_logprobs = self.logprobs(policy, completion)  # [rows, tokens]
        ref_logprobs = self.logprobs(reference, completion)
        value = _predict_values(parameters, policy, completion)
        if self.kl_estimator == "k1":
            kl = old_logprobs - ref_logprobs
        else:
            kl = k3(old_logprobs, ref_logprobs)
        token_rewards = -self.kl_coef * kl
        final_reward = score - self.missing_eos_penalty * truncated
        token_rewards[range(len(batch)), completion.lengths - 1] += final_reward
        if self.whiten_rewards:
            mean = token_rewards[completion.mask].mean()
            token_rewards = (_whiten(token_rewards, completion) + mean) * completion.mask

        # GAE. Values and rewards are 0 on padding, so each row starts from its own last token.
        next_value = nn.functional.pad(value[:, 1:], (0, 1))
        td_errors = token_rewards + self.gamma * next_value - value
        advantage = td_errors.clone()
        for t in reversed(range(td_errors.shape[1] - 1)):
            advantage[:, t] += self.gamma * self.lam * advantage[:, t + 1]
        return Episodes(
            index=batch.index,
            completion=completion,
            reward=score,
            truncated=truncated,
            old=old_logprobs,
            old_value=value,
            kl=kl,
            advantage=_whiten(advantage, completion),
            target=advantage + value,
        )

    def loss(self, batch: Episodes, policy: Model, parameters: nn.Module) -> Loss:
        completion, value_clip = batch.completion, self.cliprange_value
        logprobs = self.logprobs(policy, completion)
        ratio = (logprobs - batch.old).exp()
        weights, mismatch = correction(self, logprobs, batch.old, completion)
        surrogate, clipped = clipped_surrogate(
            ratio, batch.advantage, self.cliprange, self.cliprange
        )
        value = _predict_values(parameters, policy, completion)
        clipped_value = value.clamp(batch.old_value - value_clip, batch.old_value + value_clip)
        returns = batch.target
        value_loss = torch.maximum((value - returns) ** 2, (clipped_value - returns) ** 2) / 2
        return Loss.per_token(
            self.vf_coef * value_loss - weights * surrogate,
            completion,
            reward=batch.reward,
            completion_length=completion.lengths,
            truncated=batch.truncated,
            ratio=ratio,
            clipped=clipped,
            kl=batch.kl,
            value=value,
            value_loss=value_loss,
            **mismatch,
        )


def _predict_values(head: nn.Module, policy: Model, field: Tokens) -> Tensor:
    """Return the value head's estimates, `[rows, tokens]`, with 0 on padding."""
    values: Tensor = head(policy.hidden_states(field))[..., 0]
    return values * field.mask


def _whiten(values: Tensor, field: Tokens) -> Tensor:
    """Normalise `[rows, tokens]` to mean 0 and std 1 over the batch's scored tokens."""
    centred = (values - values[field.mask].mean()) * field.mask
    variance = centred.square().sum() / (field.lengths.sum() - 1).clamp(min=1)
    return centred * (variance + 1e-8).rsqrt()
