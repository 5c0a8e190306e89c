"""Hold Ctrl-C and SIGTERM back until the step has ended and a checkpoint is saved."""

import signal
import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interruption:
    def __init__(self, warn: Callable[[str], None], *, launched: bool) -> None:
        self._warn, self._launched = warn, launched
        self._before: dict[int, Any] = {}
        self.received = 0
        """The signal's number, once one has come."""

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: Any) -> None:
        # A second Ctrl-C means at once; but under a launcher, each one arrives twice.
        if self.received == number == signal.SIGINT and not self._launched:
            stop_as(number)
        if not self.received:
            self._warn("Stopping after this step, with a checkpoint.")
        self.received = number


def stop_as(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
