"""`OpenEnv`: one episode as one WebSocket session.

OpenEnv's own client is not used. If its connection drops, it silently opens a new session, and
the episode would go on in an environment that was never reset.
"""

import json
import logging
from contextlib import suppress
from functools import cache
from http.client import HTTPException
from importlib.util import find_spec
from typing import Any
from urllib.request import urlopen

from pydantic import TypeAdapter

from objectives_core import Environment, UsageError

Json = dict[str, Any]

_OBJECT = TypeAdapter(Json)
_SCHEMA_SECONDS = 30
_MAX_MESSAGE_BYTES = 100 * 2**20
_CAPACITY_FIX = (
    " A batch's episodes run side by side. Start the server with a `max_concurrent_envs` of at "
    "least --batch-size times the episodes per row"
)


class OpenEnv(Environment):
    """An episode on an OpenEnv server. Override `to_action` and `to_text` to change the mapping."""

    def __init__(self, url: str) -> None:
        if find_spec("websockets") is None:
            raise UsageError('It needs an extra: pip install "objectives-core[openenv]".')
        if not url.startswith(("http://", "https://")):
            raise UsageError("Its URL must start with http:// or https://.")
        self.url = url.rstrip("/")
        self._socket: Any = None
        try:
            with urlopen(f"{self.url}/schema", timeout=_SCHEMA_SECONDS) as response:
                fields = json.load(response)["action"]["properties"]
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            raise UsageError(f"No OpenEnv server answers at {self.url}/schema ({error})") from error
        self.action_fields: Json = _without_metadata(fields)
        """The JSON schema of each field of the server's action."""

    def to_action(self, text: str) -> Json:
        """Turn the policy's text into an action. A `ValueError` is told to the policy."""
        match list(self.action_fields.items()):
            case [(name, schema)] if schema.get("type") not in ("array", "object"):
                return {name: text.strip()}  # The server converts it, if the field is a number.
        try:
            return _OBJECT.validate_json(text)
        except ValueError:
            raise ValueError(f"write a JSON object with {', '.join(self.action_fields)}") from None

    def to_text(self, observation: Json) -> str:
        """Turn an observation into what the policy reads."""
        shown = _without_metadata(observation)
        match list(shown.values()):
            case [str() as text]:
                return text
        return json.dumps(shown, ensure_ascii=False)

    async def reset(self, prompt: Any = None, **row: Any) -> str:
        from websockets.asyncio.client import connect

        # --tool-timeout is the only time limit.
        self._socket = await connect(
            f"ws{self.url.removeprefix('http')}/ws",
            open_timeout=None,
            ping_interval=None,
            max_size=_MAX_MESSAGE_BYTES,
        )
        result = await self._ask("reset", {k: v for k, v in row.items() if v is not None})
        if result.get("done"):
            raise RuntimeError("the server ended the episode before its first turn")
        return self.to_text(result["observation"])

    async def step(self, action: str) -> tuple[str, float, bool]:
        try:
            payload = self.to_action(action)
        except ValueError as error:
            return self._refusal(str(error))
        try:
            result = await self._ask("step", payload)
        except _InvalidDataError as error:
            return self._refusal(str(error))
        return self.to_text(result["observation"]), result.get("reward") or 0.0, result["done"]

    async def close(self) -> None:
        if self._socket is not None:
            async with self._socket:
                await self._send({"type": "close"})
                await self._socket.wait_closed()  # Only then is the session's place free.

    async def _ask(self, kind: str, data: Json) -> Json:
        await self._send({"type": kind, "data": data})
        reply = json.loads(await self._socket.recv())
        result: Json = reply["data"]
        if reply["type"] != "error":
            return result
        if result.get("code") == "VALIDATION_ERROR":
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in result["errors"])
            raise _InvalidDataError("; ".join(problems))
        fix = _CAPACITY_FIX if result.get("code") == "CAPACITY_REACHED" else ""
        raise RuntimeError(f"the server says: {result['message']}{fix}")

    async def _send(self, message: Json) -> None:
        from websockets.exceptions import ConnectionClosed

        # A server that hangs up says why first, and `recv` then gives that or raises.
        with suppress(ConnectionClosed):
            await self._socket.send(json.dumps(message))

    def _refusal(self, reason: str) -> tuple[str, float, bool]:
        _warn_of_invalid_actions(self.url)
        return f"Error: {reason}", 0.0, False


class _InvalidDataError(RuntimeError):
    """The server's validation refused a message."""


def _without_metadata(fields: Json) -> Json:
    """Every action and observation has `metadata`, which is not for the policy."""
    return {name: value for name, value in fields.items() if name != "metadata"}


@cache
def _warn_of_invalid_actions(url: str) -> None:
    logging.getLogger(__name__).warning(
        f"A turn was not a valid action for {url}. The policy is told why, as completions.jsonl "
        "shows, and gets no reward for that turn. This is said once."
    )
