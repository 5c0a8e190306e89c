"""Tiny random models, a tokenizer and rows, all made offline."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import objectives_core as oc

CHATML = (
    "{% for m in messages %}<im>{{ m.role }}\n{{ m.content }}</s>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<im>assistant\n{% endif %}"
)
VOCABULARY = 272


def make_tokenizer(template=CHATML, adds_bos=False):
    """Build a byte-level BPE tokenizer whose only merges spell " yes". Pad equals EOS."""
    merges = [("y", "e"), ("ye", "s"), ("Ġ", "yes")]
    symbols = ["<s>", "</s>", "<im>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    symbols += ["".join(merge) for merge in merges]
    backend = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=["<im>"],
        chat_template=template,
    )


def make_model(family="llama", seed=0, **changes):
    """Build a tiny model, with weights large enough for positions, windows and caps to matter."""
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "initializer_range": 0.1,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    if family != "mamba":
        sizes |= {"num_attention_heads": 4, "intermediate_size": 48}
    if family not in ("mamba", "bloom"):
        sizes |= {"max_position_embeddings": 256}
    if family not in ("mamba", "bloom", "gpt2", "falcon", "opt", "bert", "gpt_neox", "gpt_bigcode"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 8}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | changes)).eval()


def soon_stopping(**changes):
    """Build a model with a quarter of its vocabulary as stop tokens, so samples vary in length."""
    model = make_model(**changes)
    model.generation_config.eos_token_id = [1, *range(110, 180)]
    return model


def nudged(model, seed=1):
    """Add noise to every trainable weight in place, so that a policy differs from its reference."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


# Rows of unequal length, with shared prefixes among both prompts and replies.
PAIRS = [
    {"prompt": "Name a colour:", "chosen": " red", "rejected": " a very long list of colours"},
    {"prompt": "Name a city:", "chosen": " Paris, in France", "rejected": " Parma"},
    {"prompt": "2+2=", "chosen": "4", "rejected": "22"},
    {"prompt": "Tell me a much longer story, please:", "chosen": " No.", "rejected": " No. Never."},
    {"prompt": "Name a colour:", "chosen": " blue", "rejected": " red"},
]
COMPLETIONS = [{"prompt": row["prompt"], "completion": row["rejected"]} for row in PAIRS]
PROMPTS = [{"prompt": row["prompt"]} for row in PAIRS[:4]] + [{"prompt": "Why?"}]


class Echo(oc.Environment):
    """Repeats each action for a row's number of turns, and rewards it by its bytes."""

    def reset(self, turns):
        self.left = turns

    def step(self, action):
        self.left -= 1
        return f"Not {action}", sum(action.encode()) % 7 / 7, not self.left
