"""Refuse a call to a model verb that could not be answered exactly, and say why."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from objectives_core.contract.pattern import CustomAttentionMask
from objectives_core.contract.tokens import Tokens, TokenSequence, sequences_of
from objectives_core.errors import UsageError
from objectives_core.models import early_exit
from objectives_core.models.runner import CustomModelRunner, Runner, pad_batch
from objectives_core.models.scorer import ScoreRunner
from objectives_core.models.source import max_learned_positions
from objectives_core.models.verify import self_check


class RequestValidator:
    def __init__(self, runner: Runner, role: str) -> None:
        self._runner, self._role = runner, role

    @cached_property
    def custom_mask_problem(self) -> str | None:
        """Probed at first use, as few objectives bring their own attention mask."""
        if isinstance(self._runner, ScoreRunner):
            return "it has a score head"
        return _custom_mask_problem(self._runner)

    @cached_property
    def _early_exit_problem(self) -> str | None:
        return self_check.run_probe(self._runner, early_exit.norm_problem)

    def final_norm(self, runner: Runner) -> Any:
        """`runner` is the model as it runs now, perhaps with a hook on its head."""
        hooked = "its head has a hook" if runner.plan.logit_transform is None else None
        if problem := self._early_exit_problem or hooked:
            raise UsageError(f"The {self._role} has no log-probs at a `layer`, as {problem}.")
        return early_exit.final_norm(runner.module)

    def check_model(self, verb: str) -> None:
        if isinstance(self._runner, CustomModelRunner):
            raise UsageError(
                f"The {self._role} has no `{verb}`, as the objective chose its class. "
                f"Run it through `{self._role}.module`."
            )
        scoring = verb in ("scores", "token_scores")
        if scoring and not isinstance(self._runner, ScoreRunner):
            raise UsageError(f"{verb} needs `{self._role}.use_score_head()` in `setup`.")
        if verb == "token_scores" and self._runner.plan.logit_transform is None:
            raise UsageError(f"The {self._role} pools before its head. {verb} needs a decoder.")
        if not scoring and isinstance(self._runner, ScoreRunner):
            raise UsageError(
                f"The {self._role} has a score head in place of its language head, so it has no "
                f"`{verb}`. One model cannot serve both."
            )

    def check_fields(self, verb: str, fields: tuple[Tokens, ...]) -> None:
        if not fields or not all(isinstance(field, Tokens) for field in fields):
            raise UsageError(f"{verb} takes token fields of the batch, such as `batch.chosen`.")
        self.check_model(verb)
        if (vision := self._runner.vision) is not None:
            sequences = (sequence for field in fields for sequence in sequences_of(field))
            blind = [s for s in sequences if (s.content == vision.token_id).any()]
            if any(sequence.custom_mask for sequence in blind):
                raise UsageError(
                    "This objective brings its own attention masks, which cannot hold images. "
                    "Train it on text."
                )
            if blind:
                raise UsageError(
                    f"{verb} got image tokens without their image. Build new Tokens from the lists "
                    "of `tolist`, or with `followed_by`; a tensor holds no image."
                )

    def check(self, verb: str, fields: tuple[Tokens, ...], temperature: float = 1.0) -> None:
        self.check_fields(verb, fields)
        if not (math.isfinite(temperature) and temperature > 0):
            raise UsageError(f"{verb} needs a temperature above 0, not {temperature}.")
        sequences = [s for field in fields for s in sequences_of(field) if len(s.scored)]
        if not all(sequence.can_run for sequence in sequences):
            raise UsageError(
                f"{verb} got a field whose first token is scored, as a Prompt's is, but nothing "
                "comes before it to predict it. In `prepare`, build Tokens that leave it out."
            )
        config = self._runner.module.config
        if any(sequence.custom_mask for sequence in sequences) and self.custom_mask_problem:
            raise UsageError(
                f"The {self._role} ({config.model_type}) cannot follow this objective's attention "
                f"pattern, as {self.custom_mask_problem}. Use a model of attention layers."
            )
        ends = [s.custom_mask.positions.max() + 1 for s in sequences if s.custom_mask]
        ends += [len(s.ids) for s in sequences if not s.custom_mask]
        longest, limit = max(ends, default=0), max_learned_positions(config)
        if limit and longest > limit:
            raise UsageError(
                f"The objective built a sequence of {longest} tokens, but the {self._role} takes "
                f"{limit}. Lower --max-length."
            )


def _custom_mask_problem(runner: Runner) -> str | None:
    """Say why the model cannot take its attention mask and positions from a `Pattern`, if so."""
    return self_check.packing_obstacle(runner.module) or self_check.run_probe(
        runner, _probe_custom_mask
    )


def _probe_custom_mask(runner: Runner) -> str | None:
    """Shuffle the tokens along with their mask and positions, which must change nothing.

    A convolution, a recurrent state, a built-in causal mask and a bias by distance all fail this.
    """
    rng, length = np.random.default_rng(0), 12
    ids, index = rng.choice(self_check.probe_ids(runner.module), length), np.arange(length)
    mask = (rng.random((length, length)) < 0.5) | np.eye(length, dtype=bool)
    in_order = TokenSequence(ids, index, CustomAttentionMask(index // 2, mask, ids))
    inputs = {name: runner.tensor(array) for name, array in pad_batch([in_order]).items()}
    logits = runner.module(**inputs, use_cache=False).logits[0].float()
    expected = logits.log_softmax(-1)[index, ids]

    order = rng.permutation(length)
    shuffled_mask = CustomAttentionMask(order // 2, mask[order][:, order], ids)
    shuffled = TokenSequence(ids[order], order.argsort(), shuffled_mask)
    longer = np.arange(length + 3)
    full_mask = CustomAttentionMask(longer, np.ones((len(longer),) * 2, bool), ids[:1])
    neighbour = TokenSequence(ids[longer % length], index[:1], full_mask)
    if self_check.values_differ(runner([neighbour, shuffled])[1], expected):
        return "more than its attention mask decides what a token sees"
    return None
