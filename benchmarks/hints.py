"""The episodes' job: a maths question, and a tool that gives the worked answer a line at a time.

A small model seldom writes a valid call. So the response template reads each whole turn as one,
and both libraries play every turn through their own tool loops.
"""

from itertools import cycle
from typing import Any

# ChatML, in the tokenizer's own tokens. TRL refuses a template that does not show tool calls.
_CHAT_TEMPLATE = (
    "{% if tools %}{{ bos_token }}system\nYour tools: {{ tools | tojson }}{{ eos_token }}\n"
    "{% endif %}{% for m in messages %}{{ bos_token }}{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)
HINTS = 3


class Hints:
    """An environment in TRL's shape, which both libraries take."""

    def reset(self, answer: str, **_: Any) -> None:
        self._lines, self._notes = cycle(answer.splitlines()), list[str]()

    def hint(self, notes: str) -> str:
        """Get the next step of the solution.

        Args:
            notes: Your work so far.
        """
        self._notes.append(notes)
        return next(self._lines)

    def get_reward(self) -> float:
        """Brief notes are best. TRL does not make the last turn's call, so that one is left out."""
        letters = (c for notes in self._notes[:HINTS] for c in notes if c.isascii() and c.isalpha())
        return -len(list(letters)) / 1000


def with_templates(tokenizer: Any) -> Any:
    call = {"type": "function", "function": {"name": "hint", "arguments": {"notes": "{content}"}}}
    calls = {"close": tokenizer.eos_token, "repeats": True, "transform": call}
    tokenizer.chat_template = _CHAT_TEMPLATE
    tokenizer.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": f"{tokenizer.bos_token}assistant\n",
        "fields": {"tool_calls": calls},
    }
    return tokenizer
