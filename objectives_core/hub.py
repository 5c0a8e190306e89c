"""Tell a hub name from a mistyped path, for models and data alike."""

import re


def could_be_hub_name(name: str) -> bool:
    """Whether it has the form NAME or OWNER/NAME."""
    return re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) is not None
