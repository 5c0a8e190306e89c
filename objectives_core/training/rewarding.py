"""Run reward functions on decoded completions. They see text and columns, never token ids."""

import inspect
import math
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from objectives_core import registry
from objectives_core.contract.rewards import RewardFunction, Rewards, reward_name
from objectives_core.contract.sums import term_labels
from objectives_core.contract.tokens import Tokens, sequences_of
from objectives_core.data.table import TokenTable
from objectives_core.errors import TrainingError, UsageError, described_error, name_rows


@dataclass(frozen=True)
class Reward:
    label: str
    weight: float
    function: RewardFunction


def find_rewards(given: Sequence[Any]) -> tuple[Reward, ...]:
    """Each is a function, or text such as "name" or "0.5*file.py:function"."""
    found: list[tuple[float, Any]] = []
    for each in given:
        terms = registry.parse(each) if isinstance(each, str) else []
        found += [(w, registry.find(name, "reward").value) for w, name in terms] or [(1.0, each)]
    labels = term_labels([reward_name(function) for _, function in found])
    return tuple(Reward(label, *each) for label, each in zip(labels, found, strict=True))


class Judge(Rewards):
    """It keeps what it has given, for the metrics."""

    def __init__(self, rewards: Sequence[Reward], table: TokenTable, tokenizer: Any) -> None:
        self._rewards, self._table, self._tokenizer = rewards, table, tokenizer
        self._given: defaultdict[str, list[float]] = defaultdict(list)

    def means(self) -> dict[str, float]:
        return {
            f"reward/{label}": sum(values) / len(values) if values else math.nan
            for label, values in self._given.items()
        }

    def __call__(self, completions: Tokens, index: Tensor) -> Tensor:
        if not isinstance(completions, Tokens) or completions.lengths.shape != index.shape:
            raise UsageError(
                "`rewards` takes a field of one completion per row, and their `index`."
            )
        rows = index.tolist()
        arguments = self._arguments(completions, rows)
        each = []
        for reward in self._rewards:
            values = _checked(reward, arguments, rows)
            self._given[reward.label] += [value for value in values if not math.isnan(value)]
            each.append(reward.weight * torch.tensor(values))
        stacked = torch.stack(each)
        return stacked.nansum(0).masked_fill(stacked.isnan().all(0), math.nan).to(index.device)

    def _arguments(self, completions: Tokens, rows: list[int]) -> dict[str, list[Any]]:
        given = self._table.as_given(rows)
        names = dict.fromkeys(name for _, columns in given for name in columns)
        arguments = {name: [columns.get(name) for _, columns in given] for name in names}
        arguments |= {"prompts": [], "completions": []}
        for (prompt, _), sequence in zip(given, sequences_of(completions), strict=True):
            start = sequence.scored[0] if len(sequence.scored) else len(sequence.ids)
            context = sequence.ids[:start].tolist()
            before, whole = map(self._decode, (context, context + sequence.targets.tolist()))
            # Decoded after its prompt, as some tokenizers drop the space at the start of a text.
            text = (
                whole[len(before) :]
                if whole.startswith(before)
                else self._decode(sequence.targets.tolist())
            )
            as_turn = [{"role": "assistant", "content": text}]
            arguments["prompts"].append(before if prompt is None else prompt)
            arguments["completions"].append(as_turn if isinstance(prompt, list) else text)
        return arguments

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))


def _checked(reward: Reward, arguments: dict[str, list[Any]], rows: list[int]) -> list[float]:
    """The function's values, with NaN for each None."""
    accepted = inspect.signature(reward.function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        arguments = {name: values for name, values in arguments.items() if name in accepted}
    what = f"The reward {reward.label}"
    try:
        values = [None if x is None else float(x) for x in reward.function(**deepcopy(arguments))]
    except Exception as error:
        reason = described_error(error)
        where = name_rows(sorted(set(rows)))
        raise TrainingError(f"{what} failed on {where}, with {reason}.") from error
    if len(values) != len(rows):
        raise TrainingError(f"{what} gave {len(values)} values for {len(rows)} completions.")
    pairs = zip(rows, values, strict=True)
    if bad := {row for row, value in pairs if value is not None and not math.isfinite(value)}:
        raise TrainingError(
            f"{what} is not finite on {name_rows(sorted(bad))}. Give None where it does not apply."
        )
    return [math.nan if value is None else value for value in values]
