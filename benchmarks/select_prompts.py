"""Keep the prompts whose length in tokens, with the chat template, is between two bounds.

`python select_prompts.py MODEL DATA LEAST MOST OUTPUT`
"""

import json
import sys
from pathlib import Path

from transformers import AutoTokenizer

from job import read_rows


def main(model: str, data: str, least: str, most: str, output: str) -> None:
    prompts = [row["prompt"] for row in read_rows(data)]
    tokenizer = AutoTokenizer.from_pretrained(model)
    encoded = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
    kept = (
        p for p, ids in zip(prompts, encoded, strict=True) if int(least) <= len(ids) <= int(most)
    )
    Path(output).write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in kept))


if __name__ == "__main__":
    main(*sys.argv[1:])
