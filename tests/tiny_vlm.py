"""Tiny random vision-language models with their real processors, all made offline."""

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from objectives_core.models.processor import load_processor, unused_video_processor

FAMILIES = ("idefics3", "llava", "qwen2_5_vl", "qwen3_vl", "gemma3")
VOCABULARY = 288
_QWEN = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_TOKENS = {  # From id 3, with the image token first.
    "idefics3": [
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
        *_TILES,
    ],
    "llava": ["<image>"],
    "llava_next": ["<image>"],
    "qwen3_5": _QWEN,
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
}
_SLOTS = {"gemma3": "<start_of_image>"} | dict.fromkeys(
    ("qwen2_5_vl", "qwen3_vl", "qwen3_5"), "<|vision_start|><|image_pad|><|vision_end|>"
)
_TEMPLATE = (
    "{% for m in messages %}<im>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}SLOT{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}</s>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<im>assistant\n{% endif %}"
)


_GRIDS = [[16, 32], [32, 16], [32, 32]]


def picture(seed=0, size=(16, 16)):
    """Return an image of noise. `size` is its width and height."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def make_vlm(family, folder, seed=0, **text_changes):
    """Save a model and its processor in `folder`, and return that as text.

    A 16x16 image is 4 image tokens. Qwen's count follows the size, up to 16, and Idefics3 takes
    each of up to 2x2 tiles and the whole image as 4. The processors of LLaVA and Gemma 3 add a BOS.
    """
    make_vlm_model(family, seed, **text_changes).save_pretrained(folder)
    make_processor(family).save_pretrained(str(folder))
    return str(folder)


def own_processor(folder):
    """Load the transformers processor in a folder, with or without torchvision."""
    return load_processor(str(folder), AutoTokenizer.from_pretrained(folder))


def make_vlm_model(family, seed=0, **text_changes):
    text = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"max_position_embeddings": 2048, "initializer_range": 0.1, "head_dim": 8}
    text |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "initializer_range": 0.1}
    if family.startswith("qwen"):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        text |= {"rope_parameters": rope}
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
        top = {"video_token_id": 4, "vision_start_token_id": 5, "vision_end_token_id": 6}
    else:
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
    if family == "qwen2_5_vl":
        vision |= {"window_size": 16, "fullatt_block_indexes": [1]}
    elif family == "qwen3_vl":
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    elif family == "qwen3_5":
        text |= {"layer_types": ["full_attention"] * 2}
        rope |= {"partial_rotary_factor": 1.0}
    elif family == "idefics3":
        text, top = text | {"model_type": "llama"}, {"scale_factor": 2, "pad_token_id": None}
    elif family.startswith("llava"):
        text, top = text | {"model_type": "llama"}, {"image_seq_length": 4}
        top |= {"image_grid_pinpoints": _GRIDS} if family == "llava_next" else {}
        vision |= {"model_type": "clip_vision_model", "patch_size": 8}
    elif family == "gemma3":
        text |= {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
        top = {"mm_tokens_per_image": 4, "boi_token_index": 4, "eoi_token_index": 5}
    top["image_token_index" if family.startswith(("llava", "gemma")) else "image_token_id"] = 3
    parts = {"text_config": text | text_changes, "vision_config": vision}
    config = AutoConfig.for_model(family, initializer_range=0.1, **parts, **top)
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config).eval()
    if family == "gemma3":  # It starts as zeros, which would hide the image.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)
    return model


def _tokenizer(family):
    """Build a byte-level tokenizer in which newlines merge, also across an image's edge."""
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]
    symbols = ["<s>", "</s>", "<im>", *_TOKENS[family]]
    special = symbols[2:]
    symbols += [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    if family in ("llava", "gemma3"):
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    names = dict(zip(("image_token", "boi_token", "eoi_token"), _TOKENS[family], strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=special,
        **(names if family == "gemma3" else {}),
    )


def make_processor(family):
    template = _TEMPLATE.replace("SLOT", _SLOTS.get(family, "<image>"))
    shared = {"tokenizer": _tokenizer(family), "chat_template": template}
    square = {"height": 16, "width": 16}
    if family == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        images = transformers.Idefics3ImageProcessorPil(**sizes)
        return transformers.Idefics3Processor(images, image_seq_len=4, **shared)
    if family.startswith("llava"):
        sizes = {"size": {"shortest_edge": 16}, "crop_size": square}
        shared |= {"patch_size": 8, "num_additional_image_tokens": 1}
        shared["vision_feature_select_strategy"] = "default"
        if family == "llava":
            return transformers.LlavaProcessor(
                transformers.CLIPImageProcessorPil(**sizes), **shared
            )
        images = transformers.LlavaNextImageProcessorPil(image_grid_pinpoints=_GRIDS, **sizes)
        return transformers.LlavaNextProcessor(images, **shared)
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size=square)
        shared["chat_template"] = "{{ bos_token }}" + template
        return transformers.Gemma3Processor(images, image_seq_length=4, **shared)
    size = {"shortest_edge": 8 * 8, "longest_edge": 32 * 32}
    images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4)
    name = "Qwen3VLProcessor" if family.startswith("qwen3") else "Qwen2_5_VLProcessor"
    return getattr(transformers, name)(images, video_processor=unused_video_processor(), **shared)
