"""JSON over HTTP to one server. No other module sees the API key."""

import json
import os
import re
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from objectives_core import TrainingError, UsageError

API_KEY = "VLLM_API_KEY"
_HOST = r"(?P<host>[\w.-]+|\[[\da-f:]+\])(?::(?P<port>\d{1,5}))?"
_URL = re.compile(rf"(?P<root>https?://{_HOST}(?:/[\w.~%-]+)*?)(?:/v1)?/?", re.ASCII)


class ServerError(TrainingError):
    """A request failed. `status` is None if no valid answer came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        # A restarted server answers 404 for the adapter that it has forgotten.
        return self.status is None or self.status in (404, 408, 429) or self.status >= 500


class Client:
    def __init__(self, url: str, timeout: float) -> None:
        if not (match := _URL.fullmatch(url)) or int(match["port"] or 0) > 65535:
            raise UsageError(  # Without the URL, which may hold a password.
                "Give the server's address, as in --sampler vllm:http://localhost:8000, with no "
                f"user name, password or query. An API key goes in the variable {API_KEY}."
            )
        self.url, self.host, self.port = match["root"], match["host"].strip("[]"), match["port"]
        self._timeout = timeout
        self._key = os.environ.get(API_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{API_KEY} has a character that an HTTP header cannot hold.")

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Return the JSON answer to a GET, or with a body to a POST."""
        content = self._send(path, body, self._timeout)
        try:
            return json.loads(content)
        except ValueError:
            raise self._error(path, None, "the answer is not JSON") from None

    def ask_if_routed(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Return None if the server does not have this route."""
        try:
            return self.ask(path, body)
        except ServerError as error:
            if error.status != 404:
                raise
            return None

    def command(self, path: str, body: dict[str, Any], timeout: float = float("inf")) -> None:
        """Post to a route whose answer is only its status."""
        self._send(path, body, min(timeout, self._timeout))

    def _send(self, path: str, body: dict[str, Any] | None, timeout: float) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            try:
                with urlopen(request, timeout=timeout) as response:
                    return bytes(response.read())
            except HTTPError as refusal:
                with refusal:
                    status, reason = refusal.code, refusal.read().decode(errors="replace")
        except TimeoutError:
            status, reason = None, f"no answer in {timeout:g} s (--sampler-option timeout=SECONDS)"
        except (OSError, HTTPException) as error:
            status, reason = None, str(getattr(error, "reason", error))
        # Raised out here, so that no chained exception shows what the server may have echoed.
        raise self._error(path, status, reason)

    def _error(self, path: str, status: int | None, reason: str) -> ServerError:
        if status in (401, 403):
            reason = f"set {API_KEY} to the server's API key"
        elif self._key:
            reason = reason.replace(self._key, "<hidden>")
        reason = "".join(c if c.isprintable() else " " for c in reason[:500]).rstrip(". ")
        outcome = f"gave status {status}" if status else "failed"
        return ServerError(f"{self.url}{path} {outcome}: {reason}.", status)
