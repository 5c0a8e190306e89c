"""The online losses written the slow way: a rollout at a time, on the model's own forward."""

import statistics
from dataclasses import dataclass

import torch
from torch.nn.functional import softplus


@dataclass
class Rollout:
    prompt: list[int]
    completion: list[int]
    reward: float
    truncated: bool

    def logprobs(self, model, temperature):
        ids = torch.tensor(self.prompt + self.completion)
        logits = model(ids[None]).logits[0, len(self.prompt) - 1 : -1] / temperature
        return logits.log_softmax(-1)[range(len(self.completion)), self.completion]

    def values(self, model, head):
        ids = torch.tensor(self.prompt + self.completion)
        states = model(ids[None], output_hidden_states=True).hidden_states[-1]
        return head(states[0, len(self.prompt) - 1 : -1])[:, 0]


@dataclass
class Models:
    policy: object
    sampler: object
    reference: object
    head: object = None
    sampler_head: object = None

    def logprobs(self, rollout, temperature):
        with torch.no_grad():
            old, frozen = (rollout.logprobs(m, temperature) for m in (self.sampler, self.reference))
        return rollout.logprobs(self.policy, temperature), old, frozen


def k3(logprobs, reference):
    return (reference - logprobs).exp() - (reference - logprobs) - 1


def advantages(o, groups):
    every = [rollout.reward for group in groups for rollout in group]
    for group in groups:
        rewards = [rollout.reward for rollout in group]
        spread = statistics.stdev(every if o.scale_rewards == "batch" else rewards)
        for rollout in group:
            scale = 1 if o.scale_rewards == "none" else spread + 1e-4
            yield rollout, (rollout.reward - statistics.mean(rewards)) / scale


def grpo(o, groups, models):
    costs, rows = [], sum(map(len, groups))
    high = o.epsilon if o.epsilon_high is None else o.epsilon_high
    for rollout, a in advantages(o, groups):
        if o.mask_truncated_completions and rollout.truncated:
            continue
        new, old, frozen = models.logprobs(rollout, o.temperature)
        ratio = (new - old).exp()
        if o.importance_sampling_level == "sequence":
            ratio = (new - old).mean().exp().expand(len(new))
        if o.loss_type == "cispo":
            cost = -ratio.detach().clamp(max=o.epsilon_high or 5) * a * new
        else:
            free = ratio.clamp(max=o.delta or 1e9)
            cost = -torch.min(free * a, ratio.clamp(1 - o.epsilon, 1 + high) * a)
        weight = (new - old).exp() if o.use_bias_correction_kl else 1
        costs.append(cost + o.beta * weight * k3(new, frozen))
    if o.loss_type == "grpo":
        return sum(cost.mean() for cost in costs) / rows
    if o.loss_type == "dr_grpo":
        return torch.cat(costs).sum() / (rows * o.max_new_tokens)
    return torch.cat(costs).mean()


def gmpo(o, groups, models):
    costs, high = [], o.epsilon if o.epsilon_high is None else o.epsilon_high
    for rollout, a in advantages(o, groups):
        new, old, frozen = models.logprobs(rollout, o.temperature)
        held = (new - old).clamp(max=high) if a > 0 else (new - old).clamp(min=-o.epsilon)
        costs.append(-a * held.mean().exp() + o.beta * k3(new, frozen).mean())
    return torch.stack(costs).mean()


def rloo(o, groups, models):
    ratios, found = [], []
    for group in groups:
        shaped = []
        for rollout in group:
            new, old, frozen = models.logprobs(rollout, o.temperature)
            low, high = o.reward_clip_range or (-1e9, 1e9)
            shaped.append(min(max(rollout.reward, low), high) - o.beta * (old - frozen).sum())
            ratios.append((new - old).sum().exp())
        found += [own - (sum(shaped) - own) / (len(group) - 1) for own in shaped]
    a, ratio = torch.stack(found), torch.stack(ratios)
    if o.normalize_advantages:
        a = (a - a.mean()) / (a.std() + 1e-4)
    high = o.epsilon if o.epsilon_high is None else o.epsilon_high
    return -torch.min(ratio * a, ratio.clamp(1 - o.epsilon, 1 + high) * a).mean()


def ppo(o, groups, models):
    def whiten(x):
        return (x - x.mean()) / (x.var() + 1e-8).sqrt()

    rollouts = [only for (only,) in groups]
    ratios, earned = [], []
    for rollout in rollouts:
        new, old, frozen = models.logprobs(rollout, o.temperature)
        ratios.append((new - old).exp())
        earned.append(-o.kl_coef * (old - frozen if o.kl_estimator == "k1" else k3(old, frozen)))
        earned[-1][-1] += rollout.reward - o.missing_eos_penalty * rollout.truncated
    if o.whiten_rewards:
        flat = torch.cat(earned)
        earned = (whiten(flat) + flat.mean()).split([len(each) for each in earned])
    old_values = [each.values(models.sampler, models.sampler_head).detach() for each in rollouts]
    found = []
    for r, v in zip(earned, old_values, strict=True):
        errors = [
            r[t] + o.gamma * (v[t + 1] if t + 1 < len(v) else 0) - v[t] for t in range(len(v))
        ]
        for t in range(len(v)):
            found.append(sum((o.gamma * o.lam) ** k * e for k, e in enumerate(errors[t:])))
    old_value, ratio = torch.cat(old_values), torch.cat(ratios)
    target, a = torch.stack(found) + old_value, whiten(torch.stack(found))
    gain = torch.min(ratio * a, ratio.clamp(1 - o.cliprange, 1 + o.cliprange) * a)
    value = torch.cat([each.values(models.policy, models.head) for each in rollouts])
    held = old_value + (value - old_value).clamp(-o.cliprange_value, o.cliprange_value)
    error = torch.max((value - target) ** 2, (held - target) ** 2)
    return -gain.mean() + o.vf_coef * 0.5 * error.mean()


def _score(o, rollout):
    return rollout.reward - o.missing_eos_penalty * rollout.truncated


def online_dpo(o, groups, models):
    def h(rollout):
        new, _, frozen = models.logprobs(rollout, o.temperature)
        return (new - frozen).sum()

    costs = []
    for first, second in groups:
        chosen, rejected = (
            (first, second) if _score(o, first) >= _score(o, second) else (second, first)
        )
        margin = h(chosen) - h(rejected)
        ipo = o.loss_type == "ipo"
        costs.append((margin - 1 / (2 * o.beta)) ** 2 if ipo else softplus(-o.beta * margin))
    return torch.stack(costs).mean()


def xpo(o, groups, models):
    explored = [second.logprobs(models.policy, o.temperature).sum() for _, second in groups]
    return online_dpo(o, groups, models) + o.alpha * torch.stack(explored).mean()


def nash_md(o, groups, models):
    costs = []
    for own, rival in groups:
        new, old, frozen = models.logprobs(own, o.temperature)
        win = torch.tensor(_score(o, own) - _score(o, rival)).sigmoid()
        costs.append(-(win - 0.5) * new.sum() + o.beta * ((old - frozen) * new).sum())
    return torch.stack(costs).mean()
