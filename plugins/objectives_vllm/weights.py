"""The two ways to put weights on the server. Each load has a name that no other has had."""

from abc import ABC, abstractmethod
from pathlib import Path

from objectives_core import TrainingError
from objectives_vllm.client import Client, ServerError

NAME_PREFIX = "objectives-"
_UNLOAD_SECONDS = 10


class Weights(ABC):
    def __init__(self, client: Client) -> None:
        self._client = client

    @abstractmethod
    def load(self, folder: Path, name: str) -> None: ...

    @abstractmethod
    def are_loaded(self, name: str) -> bool:
        """Whether the server has held these weights without a break since `load`."""

    def unload(self, keep: str | None = None) -> None:  # noqa: B027
        """Remove from the server what the run has added."""


class Adapter(Weights):
    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._names: list[str] = []

    def load(self, folder: Path, name: str) -> None:
        self._names.append(name)  # First, as a load may succeed and its answer be lost.
        self._client.command("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})

    def are_loaded(self, name: str) -> bool:
        return any(card["id"] == name for card in self._client.ask("/v1/models")["data"])

    def unload(self, keep: str | None = None) -> None:
        for name in [name for name in self._names if name != keep]:
            try:
                body = {"lora_name": name}
                self._client.command("/v1/unload_lora_adapter", body, _UNLOAD_SECONDS)
            except ServerError as error:
                if error.status != 404:
                    raise
            self._names.remove(name)


class FullWeights(Weights):
    """A restarted server answers with its base weights. Only the loss of our label shows it."""

    def load(self, folder: Path, name: str) -> None:
        # The label comes first, so that a restart between these two requests erases it too.
        self._client.command("/update_weight_version", {"new_version": name})
        rpc = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        self._client.command("/collective_rpc", rpc)
        # The reset does nothing while any request is running. `cache_salt` covers that case.
        self._client.command("/reset_prefix_cache", {})

    def are_loaded(self, name: str) -> bool:
        label = self._client.ask("/weight_info")["weight_version"]
        if label not in (name, "default"):
            raise TrainingError(
                f"Another client has replaced the weights on {self._client.url}. A run that trains "
                "full weights needs a server of its own."
            )
        return bool(label == name)
