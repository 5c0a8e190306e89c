"""`VLLMSampler`: keep the server on the policy's weights, through failed requests and restarts."""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from objectives_core import Sample, Sampler, SampleRequest, SamplerSetup, TrainingError, UsageError
from objectives_vllm import completions, server
from objectives_vllm.client import Client, ServerError
from objectives_vllm.weights import NAME_PREFIX, Adapter, FullWeights

_MAX_BACKOFF = 60


class Options(BaseModel):
    """What `--sampler-option` takes. Times are in seconds."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    wait: float = Field(0, ge=0)
    timeout: float = Field(600, gt=0, le=1e6)
    retries: int = Field(8, ge=0)
    backoff: float = Field(1, ge=0, le=_MAX_BACKOFF)
    concurrency: int = Field(256, ge=1)


class VLLMSampler(Sampler):
    """Sample on the `vllm serve` at a URL."""

    name = "vllm"

    def __init__(self, url: str = "", /, **options: Any) -> None:
        try:
            self._options = Options(**options)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UsageError(  # Without the value, which may be a key.
                f"--sampler-option {problem['loc'][0]}: {problem['msg'].lower()}. The options of "
                f"vllm are {', '.join(Options.model_fields)}."
            ) from None
        self._client = Client(url, self._options.timeout)
        self._closed = threading.Event()
        self._latest: tuple[Path, int] | None = None

    def start(self, setup: SamplerSetup) -> None:
        server.check_rank(setup)
        self._setup = setup
        self._weights = (FullWeights if setup.lora_rank is None else Adapter)(self._client)
        self._loaded: str | None = None  # The name of `_latest` on the server.
        self._has_ever_loaded = False
        self._closed.clear()
        deadline = time.monotonic() + self._options.wait
        while True:
            try:
                self._base = self._check_server(UsageError)
                return
            except ServerError as error:
                if not error.is_transient:
                    raise UsageError(str(error)) from None
                if time.monotonic() >= deadline:
                    waited = f" Waited {self._options.wait:g} s." if self._options.wait else ""
                    raise UsageError(
                        f"{error}{waited} For a server that is still starting, raise "
                        f"--sampler-option wait=SECONDS. {self.advice()}"
                    ) from None
            time.sleep(max(self._options.backoff, 0.01))

    def update_weights(self, folder: Path, version: int) -> None:
        self._latest = folder.absolute(), version
        self._with_retries(self._load)

    def generate(self, requests: Sequence[SampleRequest]) -> list[Sample]:
        for request in requests:
            completions.check(request, self._base.max_length)
        done: dict[int, Sample] = {}
        self._with_retries(partial(self._attempt, requests, done))
        return [done[number] for number in range(len(requests))]

    def advice(self) -> str:
        return f"Start the server with:\n  {server.serve_command(self._client, self._setup)}"

    def close(self) -> None:
        self._closed.set()
        if self._latest is not None:
            self._latest = None
            try:
                self._weights.unload()
            except ServerError as error:
                self._setup.warn(f"The run's adapter may still be on the server. {error}")

    def _with_retries(self, action: Callable[[], None]) -> None:
        retries, delay = self._options.retries, self._options.backoff
        for attempt in range(1, retries + 2):
            try:
                return action()
            except ServerError as error:
                if not error.is_transient or self._closed.is_set():
                    raise
                if attempt > retries:
                    raise TrainingError(
                        f"{error} Gave up on the vLLM server after {retries} retries."
                    ) from None
                self._setup.warn(f"{error} Retry {attempt} of {retries} in {delay:g} s.")
                if self._closed.wait(delay):
                    raise
                delay = min(2 * delay, _MAX_BACKOFF)

    def _check_server(self, kind: type[Exception]) -> server.ServedModel:
        base = server.base_model(self._client)
        if problems := server.problems(self._client, self._setup):
            raise kind(
                f"The vLLM server at {self._client.url} cannot sample for this run: "
                f"{'; '.join(problems)}. {self.advice()}"
            )
        return base

    def _has_weights(self) -> bool:
        return self._loaded is not None and self._weights.are_loaded(self._loaded)

    def _load(self) -> None:
        """Load the latest weights under a new name."""
        assert self._latest is not None, "update_weights must come before generate"
        folder, version = self._latest
        if self._has_ever_loaded and not self._has_weights():
            # It may have come back with other settings.
            before, self._base = self._base, self._check_server(TrainingError)
            if self._base.path != before.path:
                raise TrainingError(
                    f"The vLLM server has restarted with the model {self._base.path!r} in place "
                    f"of {before.path!r}. {self.advice()}"
                )
        self._loaded, name = None, f"{NAME_PREFIX}step-{version}-{secrets.token_hex(8)}"
        try:
            self._weights.load(folder, name)
        except ServerError as error:
            if self._has_ever_loaded or error.status not in (400, 404, 500):
                raise
            raise TrainingError(  # The set-up is wrong, so a retry would not help.
                f"{error} The server must have the policy's model, and see the weights at "
                f"{folder} (see --sampler-folder). {self.advice()}"
            ) from None
        self._loaded, self._has_ever_loaded = name, True
        self._weights.unload(keep=name)

    def _attempt(self, requests: Sequence[SampleRequest], done: dict[int, Sample]) -> None:
        """Add the missing samples to `done`. They count only if the weights outlast them."""
        if not self._has_weights():
            done.clear()
            self._setup.warn("The vLLM server has lost the policy's weights. Loading them again.")
            self._load()
        assert self._loaded is not None
        name, errors = self._loaded, list[ServerError]()
        model = self._base.name if self._setup.lora_rank is None else name

        def draw(number: int) -> None:
            if self._closed.is_set():
                errors.append(ServerError("The sampler is closed."))
            # If the server is silent, the other requests would each wait out the timeout.
            if any(error.status is None for error in errors):
                return
            try:
                body = completions.body(requests[number], model, cache_salt=name)
                answer = self._client.ask("/v1/completions", body)
                done[number] = completions.sample(requests[number], answer)
            except ServerError as error:
                errors.append(completions.explained(error, requests[number]))

        missing = [number for number in range(len(requests)) if number not in done]
        # Unlike an executor's threads, these do not hold up an exit after Ctrl-C.
        with ThreadPool(min(self._options.concurrency, len(missing) or 1)) as pool:
            pool.map(draw, missing, chunksize=1)
        if errors:
            raise min(errors, key=lambda error: error.is_transient)
        if not self._has_weights():
            raise ServerError("The vLLM server restarted while it was sampling.")
