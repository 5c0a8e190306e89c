"""Run users' code in daemon threads, so that a call that hangs can be left behind."""

import asyncio
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future, wait
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Calls = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
_starting_loop = threading.Lock()


class NoAnswerError(Exception):
    """A call outlasted its time. A `TimeoutError` could be the function's own."""


class Worker:
    """One thread that makes calls in order. `ThreadPoolExecutor` would join a hung one at exit."""

    def __init__(self) -> None:
        self._calls, self._is_closed = _start_thread(), False

    def submit(self, function: Callable[[], T]) -> Future[T]:
        self._calls.put((function, future := Future[T]()))
        return future

    def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """Return the result, awaited if the function is async, or raise `NoAnswerError`."""
        deadline = time.monotonic() + seconds

        def result(future: Future[Any]) -> Any:
            if not wait([future], max(0, deadline - time.monotonic())).done:
                future.cancel()
                raise NoAnswerError(f"no answer within {seconds:g} seconds")
            return future.result()

        try:
            returned = result(self.submit(function))
        except NoAnswerError:  # A thread cannot be killed, so later calls need another.
            if not self._is_closed:
                self._calls.put(None)
                self._calls = _start_thread()
            raise
        return result(on_event_loop(returned)) if inspect.isawaitable(returned) else returned

    def close(self) -> None:
        self._is_closed = True
        self._calls.put(None)


def _start_thread() -> _Calls:
    def run() -> None:
        for function, future in iter(calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except BaseException as error:
                    future.set_exception(error)

    calls = _Calls()
    threading.Thread(target=run, daemon=True).start()
    return calls


def in_thread(function: Callable[[], T]) -> Future[T]:
    future = (worker := Worker()).submit(function)
    worker.close()
    return future


def side_by_side(functions: Iterable[Callable[[], T]]) -> list[T]:
    """Call each function in a thread. Once all have ended, raise the first one's error, if any."""
    futures = list(map(in_thread, functions))
    wait(futures)
    return [future.result() for future in futures]


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(function.__call__)


def on_event_loop(awaitable: Awaitable[T]) -> Future[T]:
    async def run() -> T:
        try:
            return await awaitable
        except SystemExit as error:  # It would end the loop's thread, and the run would hang.
            raise RuntimeError("it called sys.exit") from error

    with _starting_loop:  # `cache` alone would let two threads each start one.
        loop = _event_loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(run(), loop)


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """Share one loop, as async clients bind to it. A thread runs it, as notebooks have theirs."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
