"""A calculator tool, and sums that are too hard to do without one.

`python examples/calculator.py FOLDER` writes train.jsonl, held_out.jsonl and warm_up.jsonl.
"""

import ast
import json
import operator
import random
import re
import sys
from pathlib import Path
from typing import Any

Row = dict[str, Any]

# With no powers and at most 200 characters, no input can take long.
ALLOWED = re.compile(r"[0-9 .+\-*/()]{1,200}")
OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculate(expression: str) -> str:
    """Do arithmetic.

    Args:
        expression: Numbers with + - * / and brackets.
    """
    if not ALLOWED.fullmatch(expression):
        raise ValueError("use only numbers, + - * / and brackets, in at most 200 characters")
    return str(_value(ast.parse(expression.strip(), mode="eval").body))


def _value(node: ast.expr) -> Any:
    """Walk the syntax tree. The text is the model's, so it must never reach `eval`."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_value(left), _value(right))
    raise ValueError("the only operators are + - * /")


def question(expression: str) -> Row:
    prompt = [{"role": "user", "content": f"What is {expression}?"}]
    return {"prompt": prompt, "answer": calculate(expression)}


def demonstration(expression: str) -> Row:
    row = question(expression)
    call = {"name": "calculate", "arguments": {"expression": expression}}
    turns = [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "name": "calculate", "content": row["answer"]},
        {"role": "assistant", "content": f"It is {row['answer']}."},
    ]
    return {"messages": row["prompt"] + turns}


def splits() -> dict[str, list[Row]]:
    rng = random.Random(0)
    pairs = rng.sample(range(900 * 900), 704)  # Without replacement, so the splits are disjoint.
    sums = [f"{100 + pair // 900} {rng.choice('+-*')} {100 + pair % 900}" for pair in pairs]
    return {
        "train": [question(expression) for expression in sums[:512]],
        "held_out": [question(expression) for expression in sums[512:640]],
        "warm_up": [demonstration(expression) for expression in sums[640:]],
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in splits().items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
