"""`Setup`: what an objective requires of a model, declared before any weights load."""

from dataclasses import dataclass, field
from typing import Any

from objectives_core.errors import UsageError

_SPECIAL_TOKENS = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


@dataclass(frozen=True)
class Following:
    every: int
    mix: float


@dataclass
class ModelRequirements:
    """The calls made on one role's `Setup`, recorded for the engine."""

    score_head: bool = False
    model_class: Any = None
    tiny_config: dict[str, Any] | None = None
    tokens: dict[str, str] = field(default_factory=dict)
    frozen: list[str] = field(default_factory=list)
    trained: list[str] = field(default_factory=list)
    must_match: list[tuple[str, tuple[str, ...]]] = field(default_factory=list)
    """The method and patterns of each call that is a mistake if it matches no parameter."""
    following: Following | None = None
    other_tokenizer_advice: str = ""
    own_tokenizer: bool = False
    mixes_samples: bool = False
    vision_tower: str = "auto"
    """The run's --vision-tower, for the policy."""
    images: bool = False
    """Whether the model will be given images. The engine sets this once it has read the data."""
    image_tokens: int = 0
    """The most image tokens in a sequence of the data."""


class Setup:
    """Declares how one role's model must load. `Objective.setup` gets one per role it names."""

    def __init__(self, _needs: ModelRequirements) -> None:
        self._needs = _needs

    def use_score_head(self) -> None:
        """Load a sequence classifier with one output, as for a reward model. See `Model.scores`."""
        self._needs.score_head = True

    def use_class(self, model_class: type, *, tiny_config: dict[str, Any] | None = None) -> None:
        """Load this transformers class. The objective runs it through `Model.module`.

        `tiny_config` has the arguments of a small config, for `objectives check`.
        """
        if not hasattr(model_class, "from_pretrained"):
            raise UsageError(f"use_class takes a transformers model class, not {model_class!r}.")
        self._needs.model_class, self._needs.tiny_config = model_class, tiny_config

    def need_token(self, kind: str, text: str) -> None:
        """Add `text` as the special token of this `kind`, such as "mask", if there is none."""
        if kind not in _SPECIAL_TOKENS:
            raise UsageError(f"need_token takes one of {', '.join(_SPECIAL_TOKENS)}, not {kind!r}.")
        self._needs.tokens.setdefault(f"{kind}_token", text)

    def freeze(self, *names: str, missing_ok: bool = False) -> None:
        """Freeze the parameters that match, and give their layers no adapter.

        A pattern matches whole parts of a dotted name, at any depth, and each part may be a glob:
        "embed_tokens", "layers.0" or "layers.*.mlp". A call that matches nothing is an error.
        """
        self._needs.frozen += self._patterns("freeze", names, missing_ok)

    def train_only(self, *names: str, missing_ok: bool = False) -> None:
        """Freeze all but the parameters that match, as in `freeze`. Several calls add up."""
        if not names:
            raise UsageError("train_only needs at least one pattern.")
        self._needs.trained += self._patterns("train_only", names, missing_ok)

    def follow_policy(self, *, every: int = 1, mix: float = 0.01) -> None:
        """Make this model a copy of the policy that the engine updates, shards and checkpoints.

        After each `every` steps, it becomes `mix * policy + (1 - mix) * itself`. Under LoRA, that
        is the average of the adapter's weights, on the same base.
        """
        if type(every) is not int or every < 1 or not 0 <= mix <= 1:
            raise UsageError("follow_policy takes a whole `every` from 1, and a `mix` from 0 to 1.")
        if self._needs.following not in (None, Following(every, mix)):
            raise UsageError("The terms of a sum ask one model to follow the policy in two ways.")
        self._needs.following = Following(every, mix)

    def use_own_tokenizer(self) -> None:
        """Let this frozen model keep its own tokenizer. The objective must build its `Tokens`."""
        self._needs.own_tokenizer = True

    def mix_when_sampling(self) -> None:
        """Say that `sample` gets `mixed_with`, so that a `--sampler` is refused before loading."""
        self._needs.mixes_samples = True

    def advise_on_other_tokenizer(self, advice: str) -> None:
        """Add a sentence to the error raised when this model's tokenizer is not the policy's."""
        self._needs.other_tokenizer_advice = advice

    def _patterns(self, method: str, names: tuple[str, ...], missing_ok: bool) -> tuple[str, ...]:
        if not all(isinstance(name, str) for name in names):
            raise UsageError(
                f"{method} takes each pattern as a text of its own. Use `*` on a list."
            )
        if not missing_ok:
            self._needs.must_match.append((method, names))
        return names
