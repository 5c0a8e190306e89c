"""Stand-ins for a hook's arguments. They answer from verl's tensors, or raise `Unavailable`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import objectives_core as oc

# All else that a tensor can return, such as `item()` or `bool()`, would reveal its values.
_METADATA = {"__get__", "__len__", "__repr__", "dim", "is_floating_point", "numel", "size"}


class Unavailable(BaseException):
    """A hook needs what verl does not have. A plugin's `except Exception` must not hide that."""


class Missing:
    """A model or service that a hook may ask for, as long as it does not use it."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unavailable(self._what)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else Unavailable(self._what)

    __call__ = __getitem__ = __setitem__ = __contains__ = __iter__ = _refuse


class Unknown(Tensor):
    """A tensor that verl does not have. Whatever is computed from it is `Unknown` too.

    A hook can thus log such a value, as all built-ins log the reward, but cannot train on it.
    """

    what: str

    @classmethod
    def of(cls, what: str, like: Tensor) -> "Unknown":
        unknown = like.as_subclass(cls)
        unknown.what = what
        return unknown

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        what = next(x.what for x in inputs if isinstance(x, cls))
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
            outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
            in_place = any(x is y for x in outputs for y in inputs if not isinstance(y, cls))
            if in_place or not (outputs or func.__name__ in _METADATA):
                raise Unavailable(what)
            return tree_map_only(Tensor, lambda x: cls.of(what, x), result)


def known(value: Tensor) -> Tensor:
    if isinstance(value, Unknown):
        raise Unavailable(value.what)
    return value


class _NoIds(oc.Tokens):
    def __init__(self, lengths: list[int], device: torch.device) -> None:
        scored = [[False] + [True] * length for length in lengths]
        super().__init__([[0] * len(row) for row in scored], scored, device=device)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Unavailable("the tokens' ids or positions")

    tolist = followed_by = extended = _refuse
    ids = places = property(_refuse)


class Completions(_NoIds):
    """verl's responses, whose ids are not known."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        super().__init__(lengths, device)
        self.sampler_logprobs: Tensor | None = None

    __getitem__ = _NoIds._refuse


class Prompts(_NoIds):
    """Remembers which of the batch's prompts it holds."""

    def __init__(self, numbers: Tensor) -> None:
        super().__init__([0] * len(numbers), numbers.device)
        self.numbers = numbers

    def __getitem__(self, rows: Any) -> "Prompts":
        return Prompts(known(self.numbers[rows]))

    lengths = mask = property(_NoIds._refuse)


class Policy(oc.Model):
    """Gives the log-probs of verl's responses, at the temperature that they were sampled with."""

    def __init__(self, logprobs: Tensor, temperature: float | None, updates: int) -> None:
        self.values, self.temperature, self.updates = logprobs, temperature, updates

    def _logprobs(self, fields: tuple[oc.Tokens, ...], temperature: float) -> tuple[Tensor, ...]:
        if not all(isinstance(field, Completions) for field in fields):
            raise Unavailable("the log-probs of other tokens than the sampled ones")
        if temperature != self.temperature:
            raise Unavailable("log-probs at another temperature than that of sampling")
        return (self.values,) * len(fields)

    def truncated(self, field: oc.Tokens, /) -> Tensor:
        return Unknown.of("to know which completions are truncated", field.lengths < 0)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else Unavailable(f"`policy.{name}`")

    map_logits: Any = Missing("logits")
    hidden_states: Any = Missing("hidden states")
    _early_logprobs: Any = Missing("an early exit's log-probs")
    _scores: Any = Missing("a score head")
    token_scores: Any = Missing("a score head")
    prompts: Any = Missing("the prompts' ids")
    sample: Any = Missing("to sample in `loss`")
    hidden_size: Any = Missing("hidden states")


class SamplingPolicy(Policy):
    """The policy in `prepare`. It records the one call of `sample` that verl has made for it."""

    def __init__(self, lengths: Callable[[int], list[int]], sampler_ratios: bool) -> None:
        """`lengths(count)` gives the lengths of that many completions."""
        super().__init__(torch.empty(0), None, updates=2)  # Above 1, `prepare` keeps old log-probs.
        self._lengths, self._sampler_ratios = lengths, sampler_ratios
        self.completions: Completions | None = None
        self.options: dict[str, Any] = {}

    def sample(self, prompts: oc.Tokens, /, **options: Any) -> oc.Tokens:
        if self.completions is not None or not isinstance(prompts, Prompts):
            raise Unavailable("further samples")
        size = int(prompts.numbers.eq(0).sum())
        if not size or not prompts.numbers.equal(torch.arange(len(prompts)) // size):
            raise Unavailable("other samples than one consecutive group for each prompt")
        self.options = {"temperature": 1.0} | {k: v for k, v in options.items() if v is not None}
        self.temperature = self.options["temperature"]
        self.completions = Completions(self._lengths(len(prompts)), torch.device("cpu"))
        self.values = Unknown.of("log-probs in `prepare`", self.completions.mask * torch.nan)
        self.completions.sampler_logprobs = self.values if self._sampler_ratios else None
        return self.completions


class Rewards(oc.Rewards):
    def __init__(self, values: Callable[[int], Tensor]) -> None:
        """`values(count)` gives the rewards of that many completions."""
        self._values = values

    def __call__(self, completions: oc.Tokens, index: Tensor) -> Tensor:
        if not isinstance(completions, Completions):
            raise Unavailable("the rewards of other tokens than the sampled ones")
        return self._values(len(completions)).clone()

    separately: Any = Missing("each reward apart from the others")
