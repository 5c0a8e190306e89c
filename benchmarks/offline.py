"""A model that needs no network: random weights, and a tokenizer trained on the data itself.

`python offline.py FOLDER DATA...` writes its config and tokenizer.
"""

import sys
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from job import Job, read_rows

# 1.1 billion weights.
SIZES = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
}
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def load(job: Job, name: str, score_head: bool = False, seed: int = 0) -> Any:
    """On the job's device, in float32. Every side draws the same weights."""
    kind = AutoModelForSequenceClassification if score_head else AutoModelForCausalLM
    config = AutoConfig.from_pretrained(name)
    if not getattr(config, "drawn_at_random", False):
        return kind.from_pretrained(name, dtype=torch.float32).to(job.device)
    torch.manual_seed(job.seed + seed)
    with torch.device(job.device):
        return kind.from_config(config).eval()


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [text for part in parts for text in _texts(part)]
    return [str(value)]


def main() -> None:
    folder, *files = sys.argv[1:]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    trainer = trainers.BpeTrainer(
        vocab_size=SIZES["vocab_size"],
        special_tokens=list(special.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    backend.train_from_iterator(_texts([read_rows(file) for file in files]), trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_TEMPLATE, **special
    )
    tokenizer.save_pretrained(folder)
    ids = {f"{name}_id": number for number, name in enumerate(special)}
    LlamaConfig(**SIZES, **ids, num_labels=1, drawn_at_random=True).save_pretrained(folder)


if __name__ == "__main__":
    main()
