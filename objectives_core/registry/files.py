"""Load an objective, reward or callback from a Python file or module that the user names."""

import hashlib
import importlib.util
import inspect
import os
import re
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from objectives_core.contract.callback import Callback
from objectives_core.contract.objective import Objective
from objectives_core.errors import UsageError, describe_error, suggest

FILE = re.compile(r"(?P<path>.+\.py)(?::(?P<member>[\w.-]+))?")
DOTTED = re.compile(r"[^\W\d]\w*(?:\.[^\W\d]\w*)+(?<!\.py)")  # package.module.member
DRIVE = r"(?:\\\\[?.]\\)?[A-Za-z]:(?=[\\/])"  # How an absolute path starts on Windows.
BASE_CLASSES = {"objective": Objective, "callback": Callback}
# These are classes, or functions that make an instance. The other kinds are functions.
FACTORIES = {"environment": "reset", "sampler": "generate"}  # With the method that marks one.
_folders: list[str] = []


def partition_at_colon(text: str) -> tuple[str, str, str]:
    """As `text.partition(":")`, but a Windows drive's colon stays in its path."""
    drive = match[0] if (match := re.match(DRIVE, text)) else ""
    head, colon, rest = text.removeprefix(drive).partition(":")
    return drive + head, colon, rest


def load_member(kind: str, name: str, member: str | None) -> tuple[Any, dict[str, str]]:
    """Return `member`, or else the file's only one of this kind, and the file's path and hash."""
    path = Path(os.path.expanduser(name)).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}.") from error
    digest = hashlib.sha256(source).hexdigest()
    members = _candidates(kind, _import_file(path, source, digest), local_only=member is None)
    chosen = [v for key, v in members.items() if member in (None, key, getattr(v, "name", key))]
    if member is not None and not chosen:
        raise UsageError(f"{name} has no {kind} '{member}'. {suggest(member, members)}")
    if not chosen:
        raise UsageError(f"{name} defines no {kind}.")
    if len(set(map(id, chosen))) > 1:
        choices = " or ".join(f"{name}:{key}" for key in members)
        raise UsageError(f"{name} defines more than one {kind}. Pick {choices}.")
    return chosen[0], {"file": str(path), "sha256": digest}


def import_member(kind: str, name: str) -> tuple[Any, str]:
    """Import a dotted name, from the working directory first. Also return its file's hash."""
    module_name, _, member = name.rpartition(".")
    _add_to_sys_path(folder := Path.cwd())
    sys.path.insert(0, str(folder))
    try:
        module = importlib.import_module(module_name)
        value = getattr(module, member, None)
    except (Exception, SystemExit) as error:
        raise UsageError(f"The {kind} {name} did not load. {describe_error(error)}.") from error
    finally:
        sys.path.remove(str(folder))
    if not callable(value):
        members = _candidates(kind, module, local_only=False)
        raise UsageError(f"{module_name} has no {kind} '{member}'. {suggest(member, members)}")
    # A package often only re-exports it.
    file = Path(getattr(inspect.getmodule(value) or module, "__file__", None) or "")
    return value, hashlib.sha256(file.read_bytes() if file.is_file() else b"").hexdigest()


@cache
def _import_file(path: Path, source: bytes, digest: str) -> ModuleType:
    module = ModuleType(f"_objectives_file_{path.stem}_{digest[:12]}")
    module.__file__ = str(path)
    # Dataclasses and pydantic look a class's module up by name.
    sys.modules[module.__name__] = module
    module.__package__ = _enter_package(path.parent)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        raise UsageError(f"{path} did not load. {describe_error(error)}.") from error
    return module


def _enter_package(folder: Path) -> str:
    """Make `folder` and its package importable, and return its name for relative imports."""
    top = folder
    while (top.parent / "__init__.py").is_file() and top != top.parent:
        top = top.parent
    is_package = (top / "__init__.py").is_file() and top.name.isidentifier()
    if is_package:
        _add_to_sys_path(top.parent)
    _add_to_sys_path(folder)
    spec = importlib.util.find_spec(name := top.name) if is_package else None
    if not (spec and str(top) in (spec.submodule_search_locations or ())):
        # It has no importable name, or that name is another package's.
        name = f"_objectives_folder_{hashlib.sha256(os.fsencode(top)).hexdigest()[:12]}"
        sys.modules.setdefault(name, ModuleType(name)).__path__ = [str(top)]
    return ".".join([name, *folder.relative_to(top).parts])


def _add_to_sys_path(folder: Path) -> None:
    """Make `folder` importable, after installed packages but before earlier files' folders."""
    earlier = [entry for entry in _folders if entry != str(folder)]
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        if (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file():
            file = str(getattr(module, "__file__", ""))
            if file.startswith(tuple(os.path.join(entry, top) for entry in earlier)):
                del sys.modules[name]
    kept = [entry for entry in sys.path if entry not in _folders]
    _folders[:] = earlier if str(folder) in kept else [str(folder), *earlier]
    sys.path[:] = kept + _folders


def _candidates(kind: str, module: ModuleType, local_only: bool) -> dict[str, Any]:
    members = {
        key: value
        for key, value in vars(module).items()
        if not local_only or (getattr(value, "__module__", "") == module.__name__ and key[0] != "_")
    }
    if kind in FACTORIES and local_only:
        classes = {k: v for k, v in members.items() if inspect.isclass(v)}
        return {k: v for k, v in classes.items() if hasattr(v, FACTORIES[kind])}
    if kind not in BASE_CLASSES:
        classes_too = kind in ("reward", *FACTORIES) and not local_only  # As factories.
        functions = {k: v for k, v in members.items() if callable(v)}
        return {k: v for k, v in functions.items() if classes_too or not inspect.isclass(v)}
    base = BASE_CLASSES[kind]
    classes = {
        key: value
        for key, value in members.items()
        if inspect.isclass(value) and issubclass(value, base) and value is not base
    }
    # A shared base has no name. If none has one, the checks on the class explain that.
    return {k: v for k, v in classes.items() if hasattr(v, "name")} or classes
