"""Sort a folder's files into splits. Each file is read, is in another split, or is reported."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import datasets

from objectives_core.data.images.files import SUFFIX as IMAGE_SUFFIX
from objectives_core.data.readers.files import SUFFIXES, from_files, suffix_of
from objectives_core.data.readers.rows import Rows, choose_split, name_files
from objectives_core.errors import UsageError, as_usage_error

_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "holdout", "heldout"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")  # As `push_to_hub` names a split's files.
_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e|notice|citation|requirements)(\.\w+)?|(config|dataset_infos?)\.json",
    re.IGNORECASE,
)
_CARD_WITH_CONFIGS = re.compile(rb"\s*---\s*\n((?!---).*\n)*?configs:")
Splits = dict[str, list[Path]]


def from_folder(
    name: str, config: str, split: str, held_out: bool, stream: bool, max_chars: int
) -> Rows | None:
    """Return None if only `datasets` can read the folder, as with archives or images."""
    folder = Path(os.path.expanduser(name))
    files, warnings = _list_files(folder), list[str]()
    card = folder / "README.md"
    if config or (card.is_file() and _CARD_WITH_CONFIGS.match(card.read_bytes())):
        splits = _splits_by_card(folder, config)
    else:
        splits = _splits_by_name(folder, files)
    used = {os.path.abspath(path) for paths in splits.values() for path in paths}
    if not used or any(suffix_of(Path(path)) not in SUFFIXES for path in used):
        return None
    split, chosen = choose_split(name, splits, split, held_out)
    named = [path for path in splits[split] if _split_of(folder, path) == split]
    if named and (unnamed := [path for path in splits[split] if not _split_of(folder, path)]):
        warnings.append(
            f"{name}: read as '{split}' too, for naming no split: {name_files(unnamed)}."
        )
    others = (path for path in files if not IMAGE_SUFFIX.fullmatch(path.suffix))  # Rows name those.
    if left_out := [path for path in others if os.path.abspath(path) not in used]:
        warnings.append(f"{name}: files not read: {name_files(left_out)}.")
    chosen["warnings"] += tuple(warnings)
    return replace(from_files(chosen["name"], splits[split], stream, max_chars), **chosen)


def splits_named_by(path: Path) -> set[str]:
    """Return the splits that the first part of a path to name any names: train/, a-test.csv."""
    for part in path.parts:
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", part)
        if splits := {_SPLIT_OF_WORD[w.lower()] for w in words if w.lower() in _SPLIT_OF_WORD}:
            return splits
    return set()


def _list_files(folder: Path) -> list[Path]:
    """List the files at any depth, but for hidden ones, documentation and the output of runs."""

    def refuse(error: OSError) -> None:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.")

    files, seen = list[Path](), set[str]()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        is_run = bool(seen) and "run.json" in names
        if is_run or os.path.realpath(parent) in seen:
            folders.clear()
            continue
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        visible = (name for name in names if not name.startswith("."))
        files += [Path(parent, name) for name in visible if not _DOCUMENTATION.fullmatch(name)]
    return sorted(files, key=Path.as_posix)


def _split_of(folder: Path, path: Path) -> str | None:
    """Return the split that a file's path names: "" for none, and None for several."""
    relative = Path(os.path.relpath(path, folder))
    if shard := _SHARD.fullmatch(relative.as_posix()):
        return shard[1]
    splits = splits_named_by(relative)
    return None if len(splits) > 1 else next(iter(splits), "")


def _splits_by_name(folder: Path, files: list[Path]) -> Splits:
    named = {path: _split_of(folder, path) for path in files}
    train_formats = {suffix_of(path) for path in files if named[path] == "train"}
    splits: Splits = defaultdict(list)
    for path, split in named.items():
        if suffix_of(path) not in SUFFIXES:
            if split and suffix_of(path) in (".zip", ".tar"):
                splits[split].append(path)
        elif split is None:
            raise UsageError(
                f"{path} names more than one split. Rename it, or pass the files that you mean."
            )
        # Beside train.jsonl, extra.jsonl is more rows, but stats.json is not.
        elif split or not train_formats or suffix_of(path) in train_formats:
            splits[split or "train"].append(path)
    return splits


def _splits_by_card(folder: Path, config: str) -> Splits:
    problem = f"{folder} did not load as a dataset (to pick a config, write NAME:CONFIG:SPLIT)"
    with as_usage_error(problem, Exception):
        chosen = datasets.load_dataset_builder(str(folder), name=config or None).config
    if getattr(chosen, "field", None) or getattr(chosen, "column_names", None):
        return {}  # The card also says how to parse the files.
    return {str(split): list(map(Path, paths)) for split, paths in chosen.data_files.items()}
