"""Save a model with a seeded score head, so that every side starts from the same one.

Started as `python score_head.py MODEL SEED FOLDER`.
"""

import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def main() -> None:
    name, seed, folder = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(name)
    # transformers scores the last token that is not padding, so padding with EOS would skip EOS.
    candidates = (tokenizer.pad_token, tokenizer.unk_token, tokenizer.bos_token)
    pad = next((token for token in candidates if token not in (None, tokenizer.eos_token)), None)
    if pad is None:
        sys.exit(f"{name} has no pad, unknown or BOS token other than its EOS to pad with.")
    tokenizer.pad_token = pad
    torch.manual_seed(int(seed))
    model = AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype=torch.float32
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main()
