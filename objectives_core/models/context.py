"""The immutable context in which an objective's hooks run on one batch."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from torch import Tensor

from objectives_core.contract.tokens import TokenSequence
from objectives_core.distributed.context import DistContext
from objectives_core.models.deferred import DeferredCall
from objectives_core.models.host_copies import HostCopies
from objectives_core.models.logprob_cache import BatchCache, RunLogprobCache
from objectives_core.models.vision import FeatureCache

Phase = Literal["prepare", "loss"]


class RowWeights(Protocol):
    def __getitem__(self, index: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class StepContext:
    token_budget: int
    dist: DistContext
    phase: Phase | None = None
    """The hook that is running, if any."""
    num_updates: int = 0
    """Optimizer steps that will be taken on this batch: 0 in evaluation."""
    step: int = 0
    """Optimizer steps so far, which is the version of the policy's weights."""
    services: Mapping[str, Any] = field(default_factory=dict)
    """What hooks can ask for besides models: `state`, `rewards`, `parameters` and the rest."""
    logged: dict[str, float] = field(default_factory=dict)
    """The metrics that `prepare` gave to its `Log`."""
    couples_rows: bool = False
    """Whether `loss` sees the whole batch, on every rank."""
    deferred: list[DeferredCall] | None = None
    """If given, verbs run without gradients, and are noted here to be run again."""
    model_outputs: list[Tensor] | None = None
    """If given, verbs add each result that has a gradient."""
    host_copies: HostCopies = field(default_factory=HostCopies)
    """Of log-probs, for the caches. They are delivered when the batch is done."""
    row_weights: RowWeights | None = None
    """The dataset's `weight` column, by row index."""
    encode_prompts: Callable[[Any, Sequence[int]], list[list[int]]] | None = None
    """Tokenises the prompts at some row indices with another tokenizer."""
    raw_rows: Callable[[Sequence[int]], list[tuple[Any, dict[str, Any]]]] | None = None
    """Gives the untokenised prompt and the columns at some row indices."""
    prompts: Sequence[TokenSequence] = ()
    """The batch's prompts, before `prepare`."""
    episode_counts: list[dict[str, int]] = field(default_factory=list)
    """Turns, tool calls and the like, of each episode that `prepare` has played."""
    dataset_keys: frozenset[bytes] = frozenset()
    """Cache keys of the batch's sequences before `prepare`. Only these are worth caching."""
    run_cache: RunLogprobCache | None = None
    batch_caches: Mapping[str, BatchCache] = field(default_factory=lambda: defaultdict(BatchCache))
    """By role. Each is private to that role's model."""
    image_caches: Mapping[Hashable, FeatureCache] = field(default_factory=lambda: defaultdict(dict))
    """The batch's image features, for each frozen vision tower."""

    @property
    def is_collective(self) -> bool:
        """Whether all ranks make the same calls on the whole batch, and so split the work."""
        return (self.phase == "prepare" or self.couples_rows) and self.dist.world_size > 1
