"""`--max-staleness 1`: sample for the next batch while this one trains.

An objective's `prepare` is never run early. Instead, the next batch's prompts get the samples that
this batch's were asked for. `sample` takes those that match its call, and draws any others then.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import Future

from objectives_core.contract.tokens import TokenSequence
from objectives_core.models.sample_options import SampleOptions

Planned = list[tuple[TokenSequence, SampleOptions]]


class Prefetcher:
    """All ranks plan alike, but only the main one has the results."""

    def __init__(self) -> None:
        self._asked: Counter[tuple[int, SampleOptions]] = Counter()
        self._places: dict[Hashable, list[int]] = {}
        self._results: Future[list[TokenSequence]] | None = None

    @property
    def has_started(self) -> bool:
        return bool(self._places)

    def note(self, prompts: Sequence[TokenSequence], options: SampleOptions) -> None:
        self._asked.update((prompt.row, options) for prompt in prompts if prompt.row is not None)

    def plan(self, prompts: Sequence[TokenSequence]) -> Planned:
        """Give each prompt as many samples as most rows got since the last plan."""
        planned: Planned = []
        by_row = {prompt.row: prompt for prompt in prompts}
        for options in dict.fromkeys(options for _, options in self._asked):
            counts = Counter(n for (_, other), n in self._asked.items() if other == options)
            times = counts.most_common(1)[0][0]
            planned += [(prompt, options) for prompt in by_row.values() for _ in range(times)]
        self._asked.clear()
        self._places, self._results = {}, None  # What is left would be two batches old.
        return planned

    def start(self, planned: Planned, results: Future[list[TokenSequence]] | None) -> None:
        self._results = results
        for place, (prompt, options) in enumerate(planned):
            self._places.setdefault((prompt.row, prompt.key, options), []).append(place)

    def take(
        self,
        prompts: Sequence[TokenSequence],
        options: SampleOptions,
        into: dict[int, TokenSequence],
    ) -> None:
        """Hand out the samples that match, by the prompts' numbers. Each is used once."""
        for number, prompt in enumerate(prompts):
            if self._results and (places := self._places.get((prompt.row, prompt.key, options))):
                into[number] = self._results.result()[places.pop(0)]
