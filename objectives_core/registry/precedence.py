"""Mark a plugin's entries as yielding their names to those of other plugins."""

from typing import Any

from pydantic.fields import FieldInfo


def giving_way(*offers: Any) -> list[Any]:
    """Set `gives_way` on each class or function, and return them as a hook's list.

    Another plugin's entry of the same name then wins, with a warning. Subclasses are not marked.
    """
    for offer in offers:
        offer.gives_way = True
    return list(offers)


def is_inherited_option(field: FieldInfo) -> bool:
    """Whether a base class marked this hyperparameter as yielding its name to a plugin's own."""
    return isinstance(field.json_schema_extra, dict) and "gives_way" in field.json_schema_extra
