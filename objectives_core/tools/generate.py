"""`generate`: text from a model, sampled the way that its objective trained it to."""

from typing import Any

import torch

from objectives_core import registry
from objectives_core.checkpoint.record import RunRecord, find_record
from objectives_core.config.settings import EvalSettings, GenerateSettings
from objectives_core.contract.objective import POLICY, Objective
from objectives_core.contract.randomness import seed_streams, seed_torch
from objectives_core.contract.schema import Prompt, Schema
from objectives_core.contract.sums import has_sampler
from objectives_core.contract.tokens import TokenSequence, tokens_from_rows
from objectives_core.data.encoder import ChatSettings, Encoder
from objectives_core.data.images import slots
from objectives_core.data.images.reader import ImageReader
from objectives_core.data.images.sequences import image_tokens
from objectives_core.data.messages import text_or_conversation
from objectives_core.data.replies import encode_row
from objectives_core.errors import UsageError
from objectives_core.models.context import StepContext
from objectives_core.models.hardware import choose_device
from objectives_core.models.source import check_fits
from objectives_core.models.tokenizer import decode_reply
from objectives_core.training.build import build_engine
from objectives_core.training.console import Console
from objectives_core.training.out_of_memory import Phase, during, explained
from objectives_core.training.run_spec import Process, RunSpec


class _Prompts(Schema):
    prompt: Prompt


class _Autoregressive(Objective):
    """The default objective for `generate`: plain token-by-token sampling."""

    name = "generate"
    schema = _Prompts


def generate(*, model: Any, prompt: Any, **options: Any) -> str:
    """Return the model's reply to `prompt`, which is text or a list of messages.

    `image` is a path or a PIL image, or a list of them.
    The options are the flags of `objectives generate`, with underscores.
    """
    settings = GenerateSettings.of(model=model, prompt=prompt, **options)
    console, device = Console(quiet=True), choose_device(settings.device)
    record = find_record(settings.model) if isinstance(settings.model, str) else None
    objective = _find_objective(settings, record)
    if has_sampler(objective) and settings.model_fields_set & {"top_p", "top_k", "min_p", "stop"}:
        console.warn(
            f"{objective.name} has its own sampler. --top-p, --top-k, --min-p and --stop apply "
            "only where that decodes token by token."
        )
    shared = EvalSettings.model_fields.keys() - {"set", "chat"}  # These mean something else there.
    common = {name: value for name, value in settings if name in shared}
    eval_settings = EvalSettings.of(data=None, **common)
    spec = RunSpec.policy_only(objective, eval_settings, Process(console, device))
    images = None
    if processor := spec.processor:
        images = ImageReader(processor, fetch=settings.fetch_images, folder=settings.image_folder)
    sequence = _encode_prompt(settings, spec, record, images)

    with explained(spec, settings), during(Phase.LOADING):
        engine = build_engine(spec)
    with (
        explained(spec, settings),
        during(Phase.SAMPLING),
        torch.no_grad(),
        engine.bind_models(StepContext(engine.token_budget, engine.dist)) as models,
        seed_torch(settings.seed, device),
        seed_streams(settings.seed),
    ):
        replies = objective.generate(
            tokens_from_rows(((sequence,),), grouped=False, device=device),
            models[POLICY],
            max_new_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
        )
    (reply,) = replies.tolist()
    if reply and reply[-1] in engine.policy.vocabulary.stop_ids:
        reply = reply[:-1]
    elif models[POLICY].truncated(replies).item():
        limit = "--max-new-tokens" if len(reply) >= settings.max_new_tokens else "--max-length"
        console.warn(f"The reply was cut at {limit}, after {len(reply)} tokens.")
    return decode_reply(spec.tokenizer, sequence.ids.tolist(), reply)


def _find_objective(settings: GenerateSettings, record: RunRecord | None) -> Objective:
    """Return the objective whose `generate` to use: the named one, or else the run's own."""
    if settings.objective is not None:
        named = registry.resolve(settings.objective, settings.set)
        is_instance = isinstance(settings.objective, Objective)
        if is_instance or record is None or named.name != record.objective.name:
            return named
        return registry.resolve(named, record.objective.hyperparameters | settings.set)
    if record is None or not record.objective.has_sampler:
        if settings.set:
            raise UsageError("--set has no effect, as this model writes token by token.")
        return _Autoregressive()
    term = next(term for term in record.objective.all_terms if term.has_sampler)
    try:
        # Only installed plugins are looked up: a run directory never names code to import.
        entry = registry.find_installed(f"{term.distribution or '?'}:{term.name}")
    except UsageError as error:
        raise UsageError(
            f"This run writes with the sampler of '{term.name}', which is not installed. "
            "Install it, or name its file with --objective."
        ) from error
    changes = {key.removeprefix(f"{term.name}."): value for key, value in settings.set.items()}
    return registry.resolve(entry.value, term.hyperparameters | changes)


def _chat_settings(settings: GenerateSettings, record: RunRecord | None) -> ChatSettings:
    """Prompt a run's model as it was trained, unless the settings say otherwise."""
    if settings.chat == "off" and (settings.system_prompt or settings.chat_template_option):
        raise UsageError("--system-prompt and --chat-template-option do nothing with --chat off.")
    trained = record.settings if record else {}
    system = settings.system_prompt
    options = (trained.get("chat_template_option") or {}) | settings.chat_template_option
    return ChatSettings(trained.get("system_prompt") if system is None else system, options)


def _encode_prompt(
    settings: GenerateSettings,
    spec: RunSpec[EvalSettings],
    record: RunRecord | None,
    images: ImageReader | None,
) -> TokenSequence:
    if settings.image and images is None:
        raise UsageError(f"--image cannot be shown: {spec.models[POLICY].label} reads only text.")
    prompt, chat = settings.prompt, _chat_settings(settings, record)
    use_template = settings.chat == "on" or bool(settings.system_prompt)
    if settings.chat == "auto" and not use_template and spec.tokenizer.chat_template:
        use_template = record is None or record.chosen.chat is not False
        if record is not None and record.chosen.chat is None:
            spec.process.console.warn(
                "Using the chat template. If this run trained on plain text, pass --chat off."
            )
    remarks: list[Any] = []
    try:
        shown = [images.read(source, remarks.append) for source in settings.image] if images else []
    except ValueError as error:
        raise UsageError(f"--image: {error}.") from error
    try:
        content = prompt if isinstance(prompt, str) else text_or_conversation(prompt, "prompt")
        if use_template and isinstance(content, str):
            content = [{"role": "user", "content": content}]
        encoder = Encoder(spec.tokenizer, chat=chat, images=images)
        row = {"images": shown or None}
        sequence = encode_row(encoder, content, [], row, remarks.append)[0]
        sequence = sequence if len(sequence.ids) else TokenSequence.of([encoder.start_token()], [0])
    except ValueError as error:
        problem = str(error).replace(slots.IN_COLUMN, "from --image")
        raise UsageError(f"--prompt: {problem.rstrip('.')}.") from error
    for remark in dict.fromkeys(remarks) if isinstance(content, list) else ():
        spec.process.console.warn(f"--prompt is a conversation {getattr(remark, 'value', remark)}.")
    if sequence.images:
        spec.expect_images(image_tokens(sequence), "--prompt")
    if len(ids := sequence.ids) >= spec.max_length:
        raise UsageError(
            f"--prompt has {len(ids)} tokens, which leaves no room under --max-length "
            f"{spec.max_length}."
        )
    check_fits(spec.models[POLICY], len(ids), int(ids.max()))
    return sequence
