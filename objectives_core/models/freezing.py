"""Apply `Setup.freeze` and `Setup.train_only`, whose patterns match parameters by dotted name."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from objectives_core.contract.setup import ModelRequirements
from objectives_core.errors import UsageError
from objectives_core.hf_utils import non_text_parts

# What peft inserts between a layer's name and `weight`.
_PEFT_PARTS = re.compile(r"\.(base_layer|original_module|(lora_\w+|modules_to_save)\.\w+)(?=\.)")
_LAST_FREEZE = "_trainable_before_and_after_freeze"


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern equals a run of whole parts of the name. Each part may be a glob."""
    spellings = [spelling.split(".") for spelling in {name, _PEFT_PARTS.sub("", name)}]
    return any(
        all(map(fnmatchcase, parts[start:], wanted))
        for wanted in (pattern.split(".") for pattern in patterns)
        for parts in spellings
        for start in range(len(parts) - len(wanted) + 1)
    )


def is_frozen(needs: ModelRequirements, *names: str) -> bool:
    """`names` are those of one parameter, which has several if it is tied."""
    left_out = bool(needs.trained) and not any(matches(name, needs.trained) for name in names)
    return left_out or any(matches(name, needs.frozen) for name in names)


def tower_parameters(module: Any) -> dict[str, Any]:
    """Return those of the towers and projectors, and any beside them, as LLaVA-NeXT's newline."""
    parts = non_text_parts(module)
    prefixes, parents = tuple(f"{x}." for x in parts), {x.rpartition(".")[0] for x in parts}
    return {
        name: parameter
        for name, parameter in module.named_parameters(remove_duplicate=False)
        if name.startswith(prefixes) or name.rpartition(".")[0] in parents
    }


def freeze(module: Any, needs: ModelRequirements) -> None:
    names = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    before = _trainable(module)
    tower = set(tower_parameters(module) if needs.vision_tower == "freeze" else ())
    for parameter in names:
        if tower.issuperset(names[parameter]) or is_frozen(needs, *names[parameter]):
            parameter.requires_grad_(False)
    if (after := _trainable(module)) != before:
        vars(module)[_LAST_FREEZE] = before, after


def thaw(module: Any) -> None:
    """Undo an earlier run's `freeze` of a caller's model, unless the caller has chosen anew."""
    before, after = vars(module).pop(_LAST_FREEZE, (None, None))
    if after == _trainable(module):
        for name, parameter in module.named_parameters():
            if name in before:
                parameter.requires_grad_(True)


def _trainable(module: Any) -> set[str]:
    return {name for name, parameter in module.named_parameters() if parameter.requires_grad}


def check_patterns(
    module: Any, needs: ModelRequirements, label: str, warn: Callable[[str], None]
) -> None:
    """Refuse a call that matches nothing. One that lists alternatives may match only some."""
    names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
    for method, patterns in needs.must_match:
        idle = [p for p in patterns if not any(matches(name, [p]) for name in names)]
        problem = (
            f"The objective's {method}({', '.join(map(repr, idle))}) matches no parameter of "
            f"{label}, whose names are like {names[len(names) // 2]!r}."
        )
        if idle and len(idle) == len(patterns):
            raise UsageError(
                f"{problem} If a hyperparameter sets the pattern, change that with --set. The "
                "objective's author can correct it, or pass `missing_ok=True`."
            )
        if idle:
            warn(problem)
