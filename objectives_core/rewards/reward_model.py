"""A reward model: a classifier that reads with its own tokenizer, template and processor."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from objectives_core.checkpoint.record import find_record
from objectives_core.contract.setup import ModelRequirements
from objectives_core.contract.tokens import TokenSequence, common_prefix_length
from objectives_core.data.encoder import Encoder
from objectives_core.data.images import slots
from objectives_core.data.images.files import ImageFile
from objectives_core.data.images.reader import ImageReader
from objectives_core.data.messages import (
    IMAGE_MARK,
    Conversation,
    as_plain_text,
    join_turns,
    text_or_conversation,
)
from objectives_core.distributed.context import DistContext
from objectives_core.errors import RewardError, UsageError, name_rows, one_line, suggest
from objectives_core.hf_utils import unwrap_peft
from objectives_core.models.hub import Hub, UntrustedCodeError
from objectives_core.models.packing import Layout, split_across_ranks
from objectives_core.models.processor import find_processor
from objectives_core.models.scorer import SCORES_AFTER_EOS, classifier_forward
from objectives_core.models.source import find_model, position_limit
from objectives_core.models.tokenizer import require_tokenizer
from objectives_core.models.verify.self_check import probe_ids, true_float32, values_differ
from objectives_core.models.vision import Vision

Warn = Callable[[str, str], None]
Text = str | Conversation
Images = Sequence[ImageFile]
_FLAG = "--reward"
# A tokenizer with no limit gives a huge number.
_NO_LIMIT = 10**9


class RewardModel:
    token_budget: int

    def __init__(self, model: Any, label: str | None, hub: Hub) -> None:
        """Read the config and tokenizer. The weights wait for `load`."""
        self._source = source = find_model(model, _FLAG, ModelRequirements(score_head=True), hub)
        loaded = unwrap_peft(source.loaded)
        classes = source.config.architectures if loaded is None else [type(loaded).__name__]
        adapted = source.adapter_task == "SEQ_CLS"
        # A classifier in the model's own code may have any name.
        auto_map = getattr(source.config, "auto_map", None) or {}
        custom = auto_map.get("AutoModelForSequenceClassification", "").rpartition(".")[2]
        if not adapted and not any(c.endswith("SequenceClassification") for c in classes or []):
            if custom not in (classes or []):
                raise UsageError(
                    f"{_FLAG} {source.label} has no trained head that scores a text. "
                    "Name a sequence classifier, or a run that trained one."
                )
            if loaded is None and not hub.trust_remote_code:
                raise UntrustedCodeError(f"{_FLAG} {source.label}")
        self._tokenizer = require_tokenizer(source, _FLAG)
        # Only with its own head can the base's config say how many outputs there are.
        has_own_head = not adapted or loaded is not None or source.includes_base
        self._labels = dict(source.config.id2label) if has_own_head else {0: "LABEL_0"}
        self._column = self._column_of(label)
        self.name = (source.name.rstrip("/").rpartition("/")[2] or "model") + (
            f":{self._labels[self._column]}" if len(self._labels) > 1 else ""
        )
        limits = [position_limit(source.config), self._tokenizer.model_max_length]
        self.limit = int(min(filter(None, [*limits, _NO_LIMIT])))
        self._processor = processor = find_processor(source, self._tokenizer, None, {})
        self._reader = ImageReader(processor) if processor else None
        self._encoder = Encoder(self._tokenizer, scoring=True, images=self._reader)
        # An adapter saves no config, and earlier runs did not mark theirs.
        is_a_run = loaded is None and bool(find_record(source.name))
        self._wants_eos = is_a_run or getattr(source.config, SCORES_AFTER_EOS, False)

    @staticmethod
    def exists(name: str, hub: Hub) -> bool:
        try:
            find_model(name, _FLAG, ModelRequirements(score_head=True), hub)
        except UsageError as error:
            return isinstance(error, UntrustedCodeError)
        return True

    def expect_images(self, subject: str) -> None:
        """Refuse, before any weights load, a model that cannot be shown the images of `subject`."""
        if self._processor is None:
            raise UsageError(
                f"{subject} has images, but the reward model {self.name} reads only text. Use a "
                "vision-language one, or call it from a reward function."
            )
        _ = self._processor.hf

    def load(
        self, device: torch.device, precision: str, dist: DistContext, warn_once: Warn
    ) -> None:
        # Imported here, so that `preview` can skip peft.
        from objectives_core.distributed.fsdp import FSDP
        from objectives_core.models import loading, quantized, sharding
        from objectives_core.models.fingerprint import fingerprint

        source, warn = self._source, partial(warn_once, f"{self.name} loads")
        is_dense = not quantized.comes_quantized(source)
        fsdp = dist.strategy if isinstance(dist.strategy, FSDP) and is_dense else None
        self._module = module = loading.load_classifier(source, device, warn, precision, fsdp)
        self._vision = Vision(module, self._processor) if self._processor else None
        self._device, self._dist, self._warn_once = device, dist, warn_once
        self._pad_id = module.config.get_text_config().pad_token_id
        self._can_pad = self._pad_id is not None and self._padding_is_harmless()
        self.fingerprint = fingerprint(module)
        if precision == "int8" and is_dense:
            quantized.quantize_int8(module)
        if fsdp:
            sharding.shard_if_possible(module, fsdp)
        for name, table in module.named_modules():
            # In encoders like RoBERTa, positions start after `padding_idx`.
            offset = getattr(table, "padding_idx", None)
            if name.endswith(".position_embeddings") and offset is not None:
                self.limit = min(self.limit, table.num_embeddings - offset - 1)
                break

    def score(
        self,
        prompts: Sequence[Text],
        replies: Sequence[Text],
        rows: Sequence[int],
        images: Sequence[Images] = (),
    ) -> tuple[list[float], list[bool]]:
        """Return each reply's reward, and whether its text was truncated. `images` is by prompt."""
        texts = zip(prompts, replies, images or [()] * len(rows), rows, strict=True)
        encoded = [self._encode(*args) for args in texts]
        local_logits = partial(self._local_logits, [sequence for sequence, _ in encoded], rows)
        logits = ChainMap(*self._dist.run_and_gather(local_logits))
        outputs = torch.tensor([logits[number] for number in range(len(rows))])
        kind = self._source.config.problem_type
        if len(self._labels) > 1 and kind != "regression":
            multi_label = kind == "multi_label_classification"
            outputs = outputs.sigmoid() if multi_label else outputs.softmax(-1)
        return outputs[:, self._column].tolist(), [cut for _, cut in encoded]

    def _local_logits(
        self, texts: list[TokenSequence], rows: Sequence[int]
    ) -> dict[int, list[float]]:
        """Classify this rank's part of the texts, and return their logits by position."""
        sequences, dist = [[text] for text in texts], self._dist
        can_pad = self._can_pad and not any(text.images for text in texts)
        budget = self.token_budget if can_pad else 1  # With 1, each text runs alone.
        groups = split_across_ranks(dist.world_size, sequences, Layout.PLAIN, budget)
        logits: dict[int, list[float]] = {}
        for group in groups[dist.rank]:
            try:
                ids = [texts[number].ids.tolist() for number in group]
                outputs = self._forward(ids, **self._image_inputs(texts[group[0]]))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                where = name_rows(sorted({rows[number] for number in group}))
                reason = one_line(error)
                raise RewardError(f"The reward {self.name} failed on {where}: {reason}.") from error
            logits.update(zip(group, outputs.tolist(), strict=True))
        return logits

    def _image_inputs(self, text: TokenSequence) -> dict[str, Tensor]:
        if self._vision is None or not text.images:
            return {}
        types = self._vision.token_types(text.ids[None])
        inputs = self._vision.processor.pixels_together(text.images) | types
        return {name: torch.as_tensor(x, device=self._device) for name, x in inputs.items()}

    def _forward(self, texts: list[list[int]], **inputs: Tensor) -> Tensor:
        """Return `[texts, labels]`. Always in float32, so rewards do not vary with --precision."""
        width, device = max(map(len, texts)), self._device
        ids = torch.tensor([x + [self._pad_id] * (width - len(x)) for x in texts], device=device)
        mask = torch.tensor([[1] * len(x) + [0] * (width - len(x)) for x in texts], device=device)
        with torch.no_grad(), true_float32(device):
            return classifier_forward(
                self._module, input_ids=ids, attention_mask=mask, **inputs
            ).float()

    def _padding_is_harmless(self) -> bool:
        ids = [token for token in probe_ids(self._module) if token != self._pad_id]
        texts = [ids[:12], ids[12:15]]
        try:
            alone = torch.cat([self._forward([text]) for text in texts])
            return not values_differ(self._forward(texts), alone)
        except (IndexError, RuntimeError, ValueError):
            return False

    def _column_of(self, label: str | None) -> int:
        names, where = list(self._labels.values()), f"{_FLAG} {self._source.label}"
        if label is None:
            if len(names) > 1:
                raise UsageError(
                    f"{where} has several labels: {', '.join(names)}. "
                    f"Name the one to reward, as in {where}:{names[-1]}."
                )
            return 0
        by_number = {str(number): number for number in self._labels}
        by_name = {name: number for number, name in self._labels.items()}
        known = by_number | {name.lower(): number for name, number in by_name.items()} | by_name
        if (column := known.get(label, known.get(label.lower()))) is not None:
            return int(column)
        raise UsageError(f"{where} has no label '{label}'. {suggest(label, names)}")

    def _encode(
        self, prompt: Text, reply: Text, images: Images, row: int
    ) -> tuple[TokenSequence, bool]:
        """Tokenise, and truncate the prompt's start first and only then the reply's end.

        All is kept up to the last image.
        """
        try:
            whole = self._tokenize(prompt, self._without_placeholders(reply, images), images)
            ids = whole.ids.tolist() or [self._encoder.start_token()]
        except Exception as error:
            raise RewardError(
                f"The reward {self.name} cannot read {name_rows([row])}: {one_line(error)}."
            ) from error
        if (excess := len(ids) - self.limit) <= 0:
            return replace(whole, ids=np.array(ids)), False
        without_reply = self._tokenize(prompt, "", images).ids.tolist()
        opening = int(ids[0] in self._tokenizer.all_special_ids)
        if whole.images and self._processor:
            opening = whole.images[-1].end + self._processor.wrappers(whole.images[-1])[1]
        before_reply = max(opening, common_prefix_length(ids, without_reply))
        closing = min(
            common_prefix_length(ids[::-1], without_reply[::-1]), len(without_reply) - before_reply
        )
        prompt_cut = min(excess, before_reply - opening)
        reply_cut, end = excess - prompt_cut, len(ids) - max(closing, 0)
        if whole.images and end - reply_cut <= before_reply:
            raise RewardError(
                f"The reward {self.name} reads {self.limit} tokens, and the images of "
                f"{name_rows([row])} leave no room for a completion. Use fewer or smaller images."
            )
        what = f"the first {prompt_cut} of the prompt" + " after its images" * bool(images)
        what += f" and the last {reply_cut} of the completion" if reply_cut else ""
        self._warn_once(
            f"{self.name} cuts the {'completion' if reply_cut else 'prompt'}",
            f"The reward {self.name} reads {self.limit} tokens, so on {name_rows([row])} it lost "
            f"{what}. The metric cut/{self.name} has the share of texts that are cut.",
        )
        kept = ids[:opening] + ids[opening + prompt_cut : end - reply_cut] + ids[end:]
        return replace(whole, ids=np.array(kept)), True

    def _without_placeholders(self, reply: Text, images: Images) -> Text:
        """A policy can spell out an image's token, which would then stand for no image."""
        if self._processor is None:
            return reply
        if not isinstance(reply, str):
            return [
                m | {"content": self._without_placeholders(m["content"], images)} for m in reply
            ]
        token = self._tokenizer.convert_ids_to_tokens(self._processor.image_token_id)
        for mark in (token, *((self._processor.placeholder, slots.MARKER) if images else ())):
            reply = reply.replace(mark, f"{mark[0]} {mark[1:]}")
        return reply

    def _tokenize(self, prompt: Text, reply: Text, images: Images) -> TokenSequence:
        turns = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
        # The dataset has warned of all that is odd in the row.
        source = {"images": list(images)}, self._reader, lambda _: None
        if not isinstance(prompt, str):
            if images:
                prompt = slots.in_conversation(
                    cast(Conversation, text_or_conversation(prompt, "prompt")), *source
                )
            if self._tokenizer.chat_template:
                return self._encoder.whole(join_turns(prompt, turns))
            self._warn_once(
                f"{self.name} has no template",
                f"The reward {self.name} has no chat template, so it reads the messages' texts "
                "with blank lines between them.",
            )
            prompt = as_plain_text(prompt).replace(IMAGE_MARK, slots.MARKER)
        reply = reply if isinstance(reply, str) else as_plain_text(reply).removesuffix("\n\n")
        prompt = slots.in_text(prompt, None, *source)[0] if images else prompt
        if self._wants_eos:
            return self._encoder.text(prompt, reply, images).sequence
        return self._encoder.plain(prompt + reply, images)
