"""Unlike TRL's PPO, the value head sits on the policy's own backbone, and the score is added at
the completion's last token, not in a slot after it."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from objectives_core import Loss, Model, Rewards, Schema, Tokens
from objectives_online.common import Online, Prompts, clipped_gain, filled, k3


class Episodes(Schema):
    completion: Tokens
    reward: Tensor
    truncated: Tensor
    # The rest are [rows, tokens].
    old: Tensor
    old_value: Tensor
    kl: Tensor
    advantage: Tensor
    target: Tensor


class PPO(Online):
    """Proximal policy optimisation, with a value head and generalised advantage estimation.

    Each token earns -kl_coef·KL, and the last one the reward too. With A from GAE, whitened, a
    token costs -min(r·A, clip(r, 1-ε, 1+ε)·A) + vf_coef·½·the clipped squared error of its value.
    arXiv:1909.08593.
    """

    name = "ppo"
    max_new_tokens: int = Field(default=53, ge=1, description="Of each completion.")
    temperature: float = Field(
        default=0.7, gt=0, description="Of sampling, and of every log-probability in the loss."
    )
    passes: int = Field(default=4, ge=1, description="Optimizer steps on each batch of rollouts.")
    kl_coef: float = Field(default=0.05, ge=0, description="Of the KL term in the reward.")
    kl_estimator: Literal["k1", "k3"] = Field(
        default="k1", description="`k1` is the log-ratio to the reference; `k3` is never negative."
    )
    gamma: float = Field(default=1.0, ge=0, le=1, description="The discount.")
    lam: float = Field(default=0.95, ge=0, le=1, description="GAE's λ.")
    cliprange: float = Field(default=0.2, ge=0, description="ε.")
    cliprange_value: float = Field(default=0.2, ge=0, description="How far a value may move.")
    vf_coef: float = Field(default=0.1, ge=0, description="Of the value loss.")
    whiten_rewards: bool = Field(default=False, description="Scale the tokens' rewards to std 1.")
    missing_eos_penalty: float = Field(
        default=0.0, ge=0, description="Taken from the reward of an unfinished completion."
    )

    def build_parameters(self, policy: Model) -> nn.Module:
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
        field = self.roll_out(policy, batch.prompt)
        score, truncated = filled(rewards(field, batch.index)), policy.truncated(field)
        old, frozen = self.logprobs(policy, field), self.logprobs(reference, field)
        value = _values(parameters, policy, field)
        kl = old - frozen if self.kl_estimator == "k1" else k3(old, frozen)
        earned = -self.kl_coef * kl
        earned[range(len(batch)), field.lengths - 1] += score - self.missing_eos_penalty * truncated
        if self.whiten_rewards:
            earned = (_whitened(earned, field) + earned[field.mask].mean()) * field.mask

        # Values and rewards are 0 past a row's end, so GAE starts from its own last token.
        errors = earned + self.gamma * nn.functional.pad(value[:, 1:], (0, 1)) - value
        advantage = errors.clone()
        for t in reversed(range(errors.shape[1] - 1)):
            advantage[:, t] += self.gamma * self.lam * advantage[:, t + 1]
        return Episodes(
            index=batch.index,
            completion=field,
            reward=score,
            truncated=truncated,
            old=old,
            old_value=value,
            kl=kl,
            advantage=_whitened(advantage, field),
            target=advantage + value,
        )

    def loss(self, batch: Episodes, policy: Model, parameters: nn.Module) -> Loss:
        field, room = batch.completion, self.cliprange_value
        ratio = (self.logprobs(policy, field) - batch.old).exp()
        gain, clipped = clipped_gain(ratio, batch.advantage, self.cliprange, self.cliprange)
        value = _values(parameters, policy, field)
        held = value.clamp(batch.old_value - room, batch.old_value + room)
        error = torch.maximum((value - batch.target) ** 2, (held - batch.target) ** 2) / 2
        return Loss.per_token(
            self.vf_coef * error - gain,
            field,
            reward=batch.reward,
            completion_length=field.lengths,
            truncated=batch.truncated,
            ratio=ratio,
            clipped=clipped,
            kl=batch.kl,
            value=value,
            value_loss=error,
        )


def _values(head: nn.Module, policy: Model, field: Tokens) -> Tensor:
    values: Tensor = head(policy.hidden_states(field))[..., 0]
    return values * field.mask


def _whitened(values: Tensor, field: Tokens) -> Tensor:
    centred = (values - values[field.mask].mean()) * field.mask
    variance = centred.square().sum() / (field.lengths.sum() - 1).clamp(min=1)
    return centred * (variance + 1e-8).rsqrt()
