"""Write a random bf16 model of about 100M weights, with the proportions of a recent family.

`python recent_model.py FAMILY TOKENIZER FOLDER`
"""

import sys
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SIZES: dict[str, dict[str, Any]] = {
    # Half of Qwen3.5-0.8B in width and depth. Three layers in four are gated delta nets.
    "qwen3_5_text": {
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 12,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "tie_word_embeddings": True,
    },
    # As gpt-oss-20b, it takes 4 of 32 experts, and every other layer has a window of 128 tokens.
    "gpt_oss": {
        "hidden_size": 320,
        "intermediate_size": 320,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "num_local_experts": 32,
        "router_aux_loss_coef": 0.0,  # That loss depends on the micro-batches, which differ.
    },
}


def main(family: str, tokenizer_name: str, folder: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.save_pretrained(folder)
    ids = {f"{x}_token_id": getattr(tokenizer, f"{x}_token_id") for x in ("bos", "eos", "pad")}
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **SIZES[family], **ids)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
