"""The policy behind a `--sampler`: keep its weights current, and check all that it returns."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from objectives_core.contract.sampler import Sample, Sampler, SampleRequest
from objectives_core.contract.tokens import TokenSequence
from objectives_core.distributed.context import DistContext
from objectives_core.errors import TrainingError, UsageError, describe_error
from objectives_core.generation.agreement import AgreementCheck
from objectives_core.models.language_model import ModelView
from objectives_core.threads import in_thread

T = TypeVar("T")
NO_MIXTURES = (
    "The objective samples from a mixture of models, which only the built-in sampler can do. "
    "Leave out --sampler."
)
_NARROWED = (
    "With top_p, top_k or min_p, --sampler's log-probs are of the narrowed distribution. So each "
    "token's importance weight is lower by the mass that was cut, and a loss that multiplies the "
    "weights over a completion learns little from long ones."
)


class ServedPolicy:
    """Every rank calls `update`, but only the main one has the sampler."""

    def __init__(
        self,
        sampler: Sampler | None,
        dist: DistContext,
        save: Callable[[Path], None],
        parent: Path | None,
        vocab_size: int,
        warn_once: Callable[[str, str], None],
    ) -> None:
        """All ranks call `save` together. It writes the weights in a new folder under `parent`."""
        self._main, self._dist, self._save, self._parent = sampler, dist, save, parent
        self._vocab_size, self._warn_once, self._check = vocab_size, warn_once, AgreementCheck()
        self._takes_weights = dist.on_main(
            lambda: type(sampler).update_weights is not Sampler.update_weights  # type: ignore[union-attr]
        )
        self._version: int | None = None
        self._written: tuple[int, Path] | None = None
        self._root: Path | None = None
        self._background: Future[Any] | None = None

    def write(self, policy: ModelView) -> None:
        """Write this step's weights for `update`. The sampler may still be busy with older ones."""
        version = policy.context.step
        if self._takes_weights and (self._written is None or self._written[0] != version):
            folder = self._dist.on_main(partial(self._new_folder, version))
            self._save(folder)
            self._written = version, folder

    def update(self, policy: ModelView, prompt: TokenSequence) -> None:
        """Wait until the sampler is idle, and give it the policy's weights if they have changed."""
        self.write(policy)
        wait([self._background] if self._background else [])
        if self._written is None or self._written[0] == self._version:
            return
        version, folder = self._written
        self._dist.on_main(partial(self._load, folder, version))
        self._version = version
        if problem := self._check.problem(policy, prompt, self._generate_for_all):
            advice = self._dist.on_main(lambda: self._sampler.advice())
            raise TrainingError(f"--sampler does not sample from the policy: {problem}. {advice}")

    def generate(self, requests: Sequence[SampleRequest]) -> Sequence[Sample]:
        with naming_sampler():
            answer = self._sampler.generate(requests)
            samples = list(answer) if isinstance(answer, Iterable) else [None]
            if not all(isinstance(sample, Sample) for sample in samples):
                raise TypeError("`generate` must return a list of `Sample`, and cannot be async")
            if len(samples) != len(requests):
                raise ValueError(f"it gave {len(samples)} samples for {len(requests)} requests")
            return list(map(self._checked, requests, samples))

    def in_background(self, work: Callable[[], T]) -> Future[T] | None:
        self._background = in_thread(work) if self._dist.is_main else None
        return self._background

    def close(self) -> None:
        """Delete the weights that were written for the sampler."""
        if self._root is not None:
            shutil.rmtree(self._root, ignore_errors=True)

    @property
    def _sampler(self) -> Sampler:
        assert self._main is not None
        return self._main

    def _generate_for_all(self, requests: Sequence[SampleRequest]) -> Sequence[Sample]:
        return self._dist.on_main(partial(self.generate, requests))

    def _new_folder(self, version: int) -> Path:
        with naming_sampler():
            if self._root is None:
                if self._parent is not None:
                    self._parent.mkdir(parents=True, exist_ok=True)
                self._root = Path(tempfile.mkdtemp(prefix="sampler-", dir=self._parent)).absolute()
                self._root.chmod(0o755)  # The server may run as another user.
            (folder := self._root / f"step-{version}").mkdir(exist_ok=True)
        return folder

    def _load(self, folder: Path, version: int) -> None:
        with naming_sampler():
            self._sampler.update_weights(folder, version)
        for older in set(folder.parent.iterdir()) - {folder}:
            shutil.rmtree(older, ignore_errors=True)

    def _checked(self, request: SampleRequest, sample: Sample) -> Sample:
        ids = [int(token) for token in sample.ids]
        logprobs = None if sample.logprobs is None else [float(x) for x in sample.logprobs]
        if not 0 < len(ids) <= request.max_new_tokens:
            raise ValueError(
                f"it gave {len(ids)} tokens, where a sample needs from 1 to the request's "
                f"max_new_tokens, {request.max_new_tokens}"
            )
        if not 0 <= min(ids) <= max(ids) < self._vocab_size:
            raise ValueError(
                f"it gave an id outside the policy's {self._vocab_size} tokens, so it has another "
                f"model or tokenizer. {self._sampler.advice()}".rstrip(". ")
            )
        if logprobs is not None and (len(logprobs) != len(ids) or not math.isfinite(sum(logprobs))):
            raise ValueError("it must give one finite log-prob for each id")
        if logprobs is not None and max(logprobs) > 1e-3:  # Rounding may pass 0.
            raise ValueError(f"it gave {max(logprobs):.3g} as a log-prob, which is at most 0")
        if sample.finish_reason not in ("stop", "length"):
            raise ValueError(f"its finish reason is {sample.finish_reason!r:.40}")
        if logprobs is not None and (request.top_p < 1 or request.top_k or request.min_p):
            self._warn_once("narrowed log-probs", _NARROWED)
        return Sample(ids, logprobs, sample.finish_reason)


@contextmanager
def naming_sampler(kind: type[Exception] = TrainingError) -> Iterator[None]:
    """Turn any error of the sampler into one that all ranks raise, after a checkpoint."""
    try:
        yield
    except (UsageError, TrainingError):
        raise
    except Exception as error:
        raise kind(f"--sampler failed, with {describe_error(error)}.") from error
