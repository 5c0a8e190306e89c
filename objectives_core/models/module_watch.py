"""Notice what a plugin does to a model behind the verbs: hooks, adapter switches and writes."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from objectives_core.distributed.dtensor import is_sharded
from objectives_core.errors import UsageError
from objectives_core.models.compact import CompactWeight, storage_dtype
from objectives_core.models.fingerprint import checksums
from objectives_core.models.storage import is_dense

_HOOK_KINDS = ("forward", "forward_pre", "backward", "backward_pre")
# These add hooks of their own as a run goes on, and none of those changes a value.
_LIBRARIES = ("torch.", "transformers.", "accelerate.", "objectives_core.")


class ModuleWatch:
    """One model's differences from the model that the self-check saw."""

    def __init__(self, module: Any, *, held_by_caller: bool) -> None:
        self._module, self._held_by_caller = module, held_by_caller
        self.exposed = False
        """A plugin has taken `Model.module`. It may have kept it, so this lasts for the run."""
        self.written: set[str] = set()
        """The untrained parameters that have changed, which a checkpoint must therefore hold."""
        self._head_at_start = self._head_behaviour()
        self.track_parameters()

    def track_parameters(self) -> None:
        """Call again after sharding. FSDP later shows gathered copies in place of the shards."""
        self.parameters: dict[str, nn.Parameter] = dict(self._module.named_parameters())
        self._marks = self._mark_untrained() if self.exposed else {}

    def expose(self) -> Any:
        if not self.exposed:
            self.exposed, self._marks = True, self._mark_untrained()
        return self._module

    @property
    def may_change(self) -> bool:
        return self.exposed or self._held_by_caller

    def head_changed(self) -> bool:
        """The chunked head never calls the head's module, so it would miss a hook on it."""
        return self._head_behaviour() != self._head_at_start

    def version(self) -> Hashable:
        """A cheap value that moves with hooks, adapters and in-place writes, but not `.data`'s."""
        writes = sum(p._version for p in self.parameters.values() if type(p) is nn.Parameter)
        return writes, behaviour(self._module.modules())

    def new_writes(self) -> set[str]:
        """Name the untrained parameters of this rank that changed, and are not in `written` yet."""
        if self.exposed:
            self._track_replacements()
        marks = ((name, mark) for name, mark in self._marks.items() if name not in self.written)
        return {name for name, mark in marks if _mark(self.parameters[name]) != mark}

    def _track_replacements(self) -> None:
        """Follow `layer.weight = ...` and `load_state_dict(assign=True)`."""
        for name, new in self._module.named_parameters():
            if (old := self.parameters.get(name, new)) is new or is_sharded(old):
                continue
            if old.requires_grad:
                raise UsageError(
                    f"The objective replaced the parameter {name}, which the optimizer holds, so "
                    "it would not train. Write to it in place."
                )
            self.parameters[name], self._marks[name] = new, None

    def _mark_untrained(self) -> dict[str, Hashable]:
        untrained = ((name, p) for name, p in self.parameters.items() if not p.requires_grad)
        return {name: _mark(p) for name, p in untrained if is_dense(p) or is_sharded(p)}

    def _head_behaviour(self) -> Hashable:
        if (head := self._module.get_output_embeddings()) is None:
            return None
        around = (part for part in self._module.modules() if head in part._modules.values())
        hooks = [*_hooks(head.modules()), *_hooks({self._module: 0, **dict.fromkeys(around)})]
        return id(head), id(vars(head).get("forward")), tuple(hooks)


def behaviour(modules: Iterable[nn.Module]) -> Hashable:
    parts = list(modules)
    switches = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")
    adapters = [repr([vars(x).get(s) for s in switches]) for x in parts if switches[0] in vars(x)]
    patched = [id(vars(part)["forward"]) for part in parts if "forward" in vars(part)]
    return tuple(_hooks(parts)), tuple(adapters), tuple(patched)


def _hooks(modules: Iterable[nn.Module]) -> Iterator[int]:
    for module in modules:
        for kind in _HOOK_KINDS:
            for handle_id, hook in getattr(module, f"_{kind}_hooks").items():
                owner = getattr(getattr(hook, "func", hook), "__module__", None) or ""
                if not owner.startswith(_LIBRARIES):
                    yield handle_id


def _mark(weight: Tensor) -> Hashable:
    if isinstance(weight, CompactWeight) and (weight.writes or storage_dtype(weight).itemsize == 2):
        return weight.writes  # Every write to it replaces its memory, so none can go uncounted.
    return checksums([weight]).cpu().numpy().tobytes()
