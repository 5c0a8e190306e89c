"""One episode's other side: its environment instance and tool calls, each with a time limit."""

import math
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from objectives_core.data.messages import Conversation, Message, to_json
from objectives_core.episodes.spec import EpisodeSpec
from objectives_core.errors import TrainingError, describe_error, name_rows, one_line
from objectives_core.threads import NoAnswerError, Worker, in_thread, is_async

MAX_CALLS_IN_A_TURN = 32


@dataclass(frozen=True)
class Limits:
    turns: int
    turn_tokens: int | None
    observation_chars: int
    seconds: float


class Session:
    """All of an episode's calls are made in one thread, as a database connection may require."""

    def __init__(
        self, spec: EpisodeSpec, limits: Limits, row: int, warn_once: Callable[[str, str], None]
    ) -> None:
        self._spec, self._limits, self._warn_once = spec, limits, warn_once
        self._row, self._worker, self._closed = name_rows([row]), Worker(), False
        self.environment: Any = None
        self.reward: float | None = None
        self.is_done = False  # By the word of `step`.
        self.counts = dict.fromkeys(["tool_calls", "tool_failures", "cut_observations"], 0)

    def reset(self, columns: Mapping[str, Any]) -> str:
        """Return the text to add to the prompt."""
        if (spec := self._spec.environment) is None:
            return ""
        self.environment = self._ask("its constructor", spec.make)
        self.reward = 0.0 if spec.steps else None
        text = self._ask("reset", partial(self.environment.reset, **spec.reset_arguments(columns)))
        if not isinstance(text, str | None):
            raise self._broken("reset", f"it must return text or None, not {text!r:.60}")
        return _valid_unicode(text or "")

    def respond(self, turn: Message, malformed: str | None, is_whole: bool) -> Conversation:
        """Return the messages that answer a turn, or none if the episode is over."""
        calls = turn.get("tool_calls", ())
        if self._spec.schemas and (calls or malformed):
            if not is_whole:  # The call was cut off with the episode, and may lack its end.
                return []
            if not malformed and len(calls) > MAX_CALLS_IN_A_TURN:
                malformed = f"a turn may make {MAX_CALLS_IN_A_TURN} calls, not {len(calls)}"
            if not malformed:
                return self._run_tools([call["function"] for call in calls])
            results = [self._result("error", f"Error: {malformed}", failed=True)]
            return results * max(1, min(len(calls), MAX_CALLS_IN_A_TURN))
        if self._spec.environment is None or not self._spec.environment.steps:
            return []
        outcome = self._ask("step", partial(self.environment.step, turn["content"]))
        match outcome:
            case (_, _, float() | str() as done):  # Most likely it has changed places.
                fault = f"{done!r:.60} as `done`, which is True or False"
            case (str() | None as text, reward, done) if text is not None or done:
                self.reward = (self.reward or 0) + self._number("step", reward)
                self.is_done = bool(done)
                return [] if done else [{"role": "user", "content": self._limited(text or "")}]
            case (text, _, _):
                fault = f"{text!r:.60} as the text"
            case _:
                fault = f"{outcome!r:.60}"
        raise self._broken("step", f"it must return (text, reward, done), not {fault}")

    def finish(self) -> None:
        """Take the reward of an environment in TRL's shape, and close."""
        spec = self._spec.environment
        if spec is not None and spec.has_reward and not spec.steps:
            reward = self._ask("get_reward", self.environment.get_reward)
            self.reward = None if reward is None else self._number("get_reward", reward)
        self.close()

    def close(self) -> None:
        if self._closed:
            return
        self._closed, spec = True, self._spec.environment
        try:
            if self.environment is not None and spec is not None and spec.steps:
                self._ask("close", self.environment.close)
        finally:
            self._worker.close()

    def _run_tools(self, calls: list[Mapping[str, Any]]) -> Conversation:
        """Async functions overlap. The others run in order, as one may depend on another."""

        def overlap(call: Mapping[str, Any]) -> tuple[str, bool]:
            with closing(Worker()) as worker:  # The episode's own may be busy.
                return self._run_tool(call, worker)

        started = {
            number: in_thread(partial(overlap, call))
            for number, call in enumerate(calls)
            if call["name"] in self._spec.functions and is_async(self._spec.functions[call["name"]])
        }
        outcomes = (
            started[number].result() if number in started else self._run_tool(call, self._worker)
            for number, call in enumerate(calls)
        )
        return [self._result(c["name"], *result) for c, result in zip(calls, outcomes, strict=True)]

    def _run_tool(self, call: Mapping[str, Any], worker: Worker) -> tuple[str, bool]:
        """Return what the model is told, and whether the call failed."""
        name, known = call["name"], [schema["function"]["name"] for schema in self._spec.schemas]
        if name not in known:
            return f"Error: there is no tool {name!r:.60}. The tools are: {', '.join(known)}", True
        function = self._spec.functions.get(name) or getattr(self.environment, name)
        try:
            result = worker.call(lambda: function(**call["arguments"]), self._limits.seconds)
            _check_readable(result)
            return (result if isinstance(result, str) else to_json(result)), False
        except (Exception, SystemExit) as error:
            kind = "Timeout" if isinstance(error, NoAnswerError) else type(error).__name__
            self._warn_once(
                f"tool {name} {kind}",
                f"The tool {name} failed on {self._row}, with {kind}: {one_line(error):.200}. The "
                "model is told so, and the metric tool_failures counts it. This is said once.",
            )
            return f"Error: {kind}: {error}", True

    def _result(self, name: str, text: str, failed: bool) -> Message:
        self.counts["tool_calls"] += 1
        self.counts["tool_failures"] += failed
        return {"role": "tool", "name": name, "content": self._limited(text)}

    def _limited(self, text: str) -> str:
        if (excess := len(text) - (limit := self._limits.observation_chars)) > 0:
            self.counts["cut_observations"] += 1
            self._warn_once(
                "cut observation",
                f"An observation on {self._row} has {len(text):,} characters, and is cut to "
                f"--max-observation-chars {limit}. The metric cut_observations counts these.",
            )
            text = f"{text[:limit]}\n[{excess} more characters were cut]"
        return _valid_unicode(text)

    def _ask(self, method: str, function: Callable[[], Any]) -> Any:
        try:
            return self._worker.call(function, self._limits.seconds)
        except NoAnswerError as error:
            raise self._broken(method, f"{error}, which --tool-timeout sets") from None
        except (Exception, SystemExit) as error:
            raise self._broken(method, describe_error(error)) from error

    def _number(self, method: str, reward: Any) -> float:
        try:
            if not isinstance(reward, str) and math.isfinite(value := float(reward)):
                return value
        except (TypeError, ValueError, OverflowError):
            pass
        raise self._broken(method, f"its reward must be a finite number, not {reward!r:.60}")

    def _broken(self, method: str, reason: str) -> TrainingError:
        assert self._spec.environment is not None
        name = self._spec.environment.name
        return TrainingError(
            f"The environment {name} failed on {self._row}, in {method}: {reason}."
        )


def _check_readable(result: Any) -> None:
    """Refuse what the policy would read as an object's address."""
    if isinstance(result, Iterator | AsyncIterator) or hasattr(result, "getpixel"):
        raise TypeError("a tool must return text or JSON's types, and not an iterator or an image")
    if isinstance(result, dict | list | tuple):
        for part in result.values() if isinstance(result, dict) else result:
            _check_readable(part)


def _valid_unicode(text: str) -> str:
    """A tokenizer refuses half of a surrogate pair, which a tool may echo from a call."""
    return text.encode(errors="backslashreplace").decode()
