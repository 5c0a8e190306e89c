"""Decode a batch's completions, score them with every reward, and keep the results for the logs."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from objectives_core.contract.model import Model
from objectives_core.contract.rewards import Rewards
from objectives_core.contract.rollout import Episode
from objectives_core.contract.tokens import Tokens, sequences_of
from objectives_core.data.dataset import TokenDataset
from objectives_core.distributed.context import DistContext
from objectives_core.errors import RewardError, UsageError, name_rows
from objectives_core.models.tokenizer import decode_reply
from objectives_core.rewards.functions import (
    ENVIRONMENTS,
    Inputs,
    Output,
    TrainerState,
    call_functions,
)
from objectives_core.rewards.reward_model import RewardModel
from objectives_core.rewards.spec import RUN_ARGUMENTS, Reward, from_environment

# The loop's own keys in metrics.jsonl.
_COUNTERS = ("step", "epoch", "pass", "learning_rate", "grad_norm", "seconds")


def check_columns(rewards: Sequence[Reward], columns: Collection[str], source: str) -> None:
    for reward in rewards:
        arguments = ",".join(f"{name}=VALUE" for name in reward.required)
        for name in reward.required:
            if name not in (*RUN_ARGUMENTS, *columns):
                raise UsageError(
                    f"The reward {reward.label} takes `{name}`, which is not a column of "
                    f"{source}. A reward gets {', '.join(RUN_ARGUMENTS)} and the columns: "
                    f"{', '.join(sorted(columns))}. Name a column with --column {name}=COLUMN."
                    + (f" If it makes a reward, add :{arguments}." if reward.is_blind else "")
                )


class RewardRunner(Rewards):
    """Computes one batch's rewards, and keeps them for the metrics and completions.jsonl."""

    def __init__(
        self,
        rewards: Sequence[Reward],
        dataset: TokenDataset,
        policy: Model,
        dist: DistContext,
        warn_once: Callable[[str, str], None],
        trainer_state: TrainerState,
        interruptible: Callable[[Callable[[], dict[str, Output]]], dict[str, Output]],
    ) -> None:
        self._rewards, self._dataset, self._policy = rewards, dataset, policy
        self._dist, self._warn_once = dist, warn_once
        self._trainer_state, self._interruptible = trainer_state, interruptible
        self._history: defaultdict[str, list[float]] = defaultdict(list)
        self._logged: defaultdict[str, list[float]] = defaultdict(list)  # By `log_metric`.
        self.completions: list[dict[str, Any]] = []

    @staticmethod
    def refuse_in_loss(*_: Any, **__: Any) -> None:
        """Replace `rewards` in `loss` on several ranks: their micro-batches are not in lockstep."""
        raise UsageError("With several processes, call `rewards` in `prepare`, not in `loss`.")

    def means(self, beside: Collection[str] = ()) -> dict[str, float]:
        """Return the rewards' metrics, which will be logged `beside` those of the objective."""
        for name in self._logged.keys() & {*beside, *self._history, *_COUNTERS}:
            raise RewardError(f"A reward calls log_metric('{name}'), but the run logs that name.")
        return {
            name: sum(values) / len(values) if values else math.nan
            for name, values in (self._history | self._logged).items()
        }

    def __call__(self, completions: Tokens, index: Tensor) -> Tensor:
        return _weighted_sum(*self.separately(completions, index))

    def separately(self, completions: Tokens, index: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(completions, Tokens) or completions.lengths.shape != index.shape:
            raise UsageError(
                "`rewards` takes a field of one completion per row, and their `index`."
            )
        rows = index.tolist()
        inputs, texts = self._decode(completions, rows)
        episodes = [s.rollout.episode if s.rollout else None for s in sequences_of(completions)]
        outputs = self._score(inputs, texts, episodes)
        by_label = {label: _checked(label, output, rows) for label, output in outputs.items()}
        values = torch.tensor([by_label[reward.label] for reward in self._rewards]).T
        weights = torch.tensor([reward.weight for reward in self._rewards])
        total = _weighted_sum(values, weights)
        if total.isnan().all():
            self._warn_once(
                "no reward",
                f"No reward applies to {name_rows(sorted(set(rows)))}: {', '.join(by_label)} gave "
                "None for a whole batch, which teaches nothing. This is said once.",
            )

        table = {"row": [row + 1 for row in rows], "prompt": inputs.lists["prompts"]}
        table |= {"completion": texts, "truncated": self._policy.truncated(completions).tolist()}
        table |= {"reward": total.tolist()} | {f"reward/{k}": v for k, v in by_label.items()}
        if any(episodes):
            table["messages"] = [episode and episode.messages for episode in episodes]
        if self._dataset.has_images:
            images = {row: self._dataset.row_images(row) for row in set(rows)}
            table["images"] = [[{"path": p, "sha256": d} for p, d in images[row]] for row in rows]
        for label, output in outputs.items():
            self._history[f"reward/{label}"] += [x for x in by_label[label] if not math.isnan(x)]
            for name, logged in output.metrics.items():
                self._logged[name] += logged
            for name, cells in output.extras.items():
                table[f"{label}/{name}" if name in (*table, "step") else name] = cells
        self.completions += [{k: v[n] for k, v in table.items()} for n in range(len(rows))]
        return values.to(index.device), weights.to(index.device)

    def _score(
        self, inputs: Inputs, texts: list[str], episodes: list[Episode | None]
    ) -> dict[str, Output]:
        outputs, functions, is_alone = {}, [], self._dist.world_size == 1
        instances = [episode and episode.environment for episode in episodes]
        for reward in self._rewards:
            if isinstance(reward.source, RewardModel):
                pairs = zip(episodes, texts, strict=True)
                replies = [episode.messages if episode else text for episode, text in pairs]
                prompts, images = inputs.lists["prompts"], self._dataset.prompt_images(inputs.rows)
                values, cut = reward.source.score(prompts, replies, inputs.rows, images)
                outputs[reward.label] = Output(values)
                self._history[f"cut/{reward.label}"] += cut
            elif reward.source is from_environment:
                outputs[reward.label] = self._of_environment(reward, episodes)
            elif ENVIRONMENTS in (p.name for p in reward.parameters) and self._any_rank_has(
                instances
            ):
                outputs[reward.label] = self._beside_environments(reward, inputs, instances)
            else:
                functions.append(reward)
        if is_alone and any(instance is not None for instance in instances):
            inputs = replace(inputs, lists=inputs.lists | {ENVIRONMENTS: instances})
        if functions:  # On one rank, so that all agree even if a function is random.
            call = partial(call_functions, functions, inputs)
            outputs |= self._dist.on_main(partial(self._interruptible, call))
        return {reward.label: outputs[reward.label] for reward in self._rewards}

    def _of_environment(self, reward: Reward, episodes: list[Episode | None]) -> Output:
        if not all(episodes):
            self._warn_once(
                "not an episode",
                f"`rewards` got a completion that is not an episode as `sample` gave it, so "
                f"{reward.label} has no reward for it. This is said once.",
            )
        return Output([episode.reward if episode else None for episode in episodes])

    def _any_rank_has(self, instances: list[Any]) -> bool:
        by_rank = self._dist.run_and_gather(lambda: [x is not None for x in instances])
        held = list(map(any, zip(*by_rank, strict=True)))
        if any(held) and not all(held):
            self._warn_once(
                "no environment",
                f"`rewards` got a completion that has no environment, so a reward that takes "
                f"`{ENVIRONMENTS}` has no value for it. This is said once.",
            )
        return any(held)

    def _beside_environments(self, reward: Reward, inputs: Inputs, instances: list[Any]) -> Output:
        """Call a function on each rank, for the episodes whose environments are there."""
        own = [number for number, instance in enumerate(instances) if instance is not None]
        local = replace(inputs, lists=inputs.lists | {ENVIRONMENTS: instances}).select(own)

        def call() -> tuple[list[int], Output]:
            outputs = self._interruptible(partial(call_functions, [reward], local)) if own else {}
            output = outputs.get(reward.label, Output())
            _checked(reward.label, output, local.rows)
            return own, output

        values: list[Any] = [None] * len(instances)
        merged = Output(values)
        for numbers, output in self._dist.run_and_gather(call):
            columns = [(values, output.values)]
            for name, cells in output.extras.items():
                columns.append((merged.extras.setdefault(name, [None] * len(values)), cells))
            for whole, part in columns:
                for number, value in zip(numbers, part, strict=True):
                    whole[number] = value
            for name, logged in output.metrics.items():
                merged.metrics.setdefault(name, []).extend(logged)
        return merged

    def _decode(self, completions: Tokens, rows: list[int]) -> tuple[Inputs, list[str]]:
        """Return the reward functions' inputs, and each completion as plain text."""
        raw_rows, tokenizer = self._dataset.raw_rows(rows), self._policy.tokenizer
        lists = {name: [row.get(name) for _, row in raw_rows] for name in self._dataset.columns}
        for name in lists.keys() & {p.name for r in self._rewards for p in r.parameters}:
            if name in RUN_ARGUMENTS:
                self._warn_once(name, f"Rewards get the run's `{name}`, and not that column.")
        lists = {name: values for name, values in lists.items() if name not in RUN_ARGUMENTS}
        lists |= {"prompts": [], "completions": [], "completion_ids": []}
        texts, unparsed, added = [], list[Any](), tokenizer.added_tokens_decoder
        for (prompt, _), sequence in zip(raw_rows, sequences_of(completions), strict=True):
            lists["completion_ids"].append(sequence.targets)
            if episode := sequence.rollout and sequence.rollout.episode:
                texts.append("\n".join(episode.texts))
                unparsed.append(_unparsed(episode))
                lists["prompts"].append(episode.prompt)
                lists["completions"].append(episode.messages)
                continue
            start = sequence.scored[0] if len(sequence.scored) else len(sequence.ids)
            context, reply = sequence.ids[:start].tolist(), sequence.targets.tolist()
            if reply and reply[-1] in self._policy.stop_ids and reply[-1] in added:
                reply.pop()  # A control token, though not one that is marked as special.
            texts.append(text := decode_reply(tokenizer, context, reply, skip_special_tokens=True))
            if prompt is None:
                prompt = tokenizer.decode(context, skip_special_tokens=True)
            is_chat = isinstance(prompt, list)
            unparsed.append([{"role": "assistant", "content": text}] if is_chat else text)
            parsed = self._parse(context, reply) if is_chat else None
            lists["prompts"].append(prompt)
            lists["completions"].append(parsed or unparsed[-1])
        return Inputs(rows, lists, unparsed, self._trainer_state), texts

    def _parse(self, context: list[int], reply: list[int]) -> list[dict[str, Any]] | None:
        """Split a reply into content, reasoning and tool calls, if the tokenizer knows how."""
        tokenizer = self._policy.tokenizer
        if reply and getattr(tokenizer, "response_template", None):
            self._warn_once(
                "response_template",
                "The tokenizer has a response_template, so reward functions get reasoning and "
                "tool calls apart from a completion's `content`.",
            )
            with suppress(ValueError, TypeError):  # A policy can write a malformed call.
                if message := tokenizer.parse_response(reply, prefix=context):
                    return [message | {"content": message.get("content") or ""}]
        return None


def _unparsed(episode: Episode) -> list[dict[str, Any]]:
    texts = ({"role": "assistant", "content": text} for text in episode.texts)
    return [next(texts) if m["role"] == "assistant" else m for m in episode.messages]


def _weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).nansum(1).masked_fill(values.isnan().all(1), math.nan)


def _checked(label: str, output: Output, rows: list[int]) -> list[float]:
    """Return one reward's values, with NaN where it does not apply."""
    what = f"The reward {label}"
    logged = {f"log_extra('{name}') ": cells for name, cells in output.extras.items()}
    for receiver, values in {"": output.values, **logged}.items():
        if len(values) != len(rows):
            raise RewardError(
                f"{what} gave {receiver}{len(values)} values for {len(rows)} completions, "
                f"of {name_rows(sorted(set(rows)))}."
            )
    pairs = zip(rows, output.values, strict=True)
    largest = torch.finfo(torch.float32).max
    if bad := {row for row, value in pairs if value is not None and not abs(value) <= largest}:
        raise RewardError(
            f"{what} is not finite on {name_rows(sorted(bad))}. Give None where it does not apply."
        )
    return [math.nan if value is None else value for value in output.values]
