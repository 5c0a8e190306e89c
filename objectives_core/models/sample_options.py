"""The options of one call of `Model.sample`."""

import math
from dataclasses import dataclass, replace

from objectives_core.errors import UsageError


@dataclass(frozen=True)
class SampleOptions:
    """None stands for the run's flag of that name."""

    max_new_tokens: int = 1
    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    stop: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or not 0 <= self.temperature < math.inf:
            raise UsageError("sample needs max_new_tokens from 1 and a temperature from 0.")
        if not (self.top_p is None or 0 < self.top_p <= 1) or not 0 <= (self.min_p or 0) <= 1:
            raise UsageError("sample needs a top_p above 0 and a min_p from 0, each at most 1.")
        if not (self.top_k is None or (isinstance(self.top_k, int) and self.top_k >= 0)):
            raise UsageError("sample needs a whole top_k from 1, or 0 for no limit.")
        if not all(isinstance(text, str) and text for text in self.stop or ()):
            raise UsageError("sample needs each `stop` to be a text that is not empty.")

    def with_defaults(self, defaults: "SampleOptions") -> "SampleOptions":
        missing = [name for name, value in vars(self).items() if value is None]
        return replace(self, **{name: getattr(defaults, name) for name in missing})
