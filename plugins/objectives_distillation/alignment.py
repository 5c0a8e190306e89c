"""One completion in the tokens of two models, and the runs of tokens that cover the same bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

from objectives_core import Model, Tokens
from objectives_distillation.spelling import Place, speller

Span = tuple[range, range]
"""Token numbers on each side."""


@dataclass(frozen=True)
class Translation:
    ids: list[int]
    """The completion in the reader's tokens."""
    spans: list[Span]
    """The writer's side first."""
    share: float
    """Of the writer's tokens, closing ones aside, those that are in a span."""


def spans_of(first: Sequence[Place], second: Sequence[Place]) -> list[Span]:
    """The shortest runs that start and end at the same bytes, and hold no token without a place."""
    opening = {place.start: j for j, place in reversed([*enumerate(second)]) if place is not None}
    spans: list[Span] = []
    for start, place in enumerate(first):
        if place is None or place.start not in opening or (spans and start < spans[-1][0].stop):
            continue
        i, j = start, opening[place.start]
        while i < len(first) and j < len(second):
            mine, theirs = first[i], second[j]
            if mine is None or theirs is None:
                break
            if mine.stop == theirs.stop > place.start:
                spans.append((range(start, i + 1), range(opening[place.start], j + 1)))
                break
            i, j = (i + 1, j) if mine.stop < theirs.stop else (i, j + 1)
    return spans


def translate(
    written: Tokens,
    writer: Model,
    reader: Model,
    prompts: Tokens,
    *,
    by_bytes: bool,
    with_eos: bool,
) -> list[Translation]:
    """What one model wrote, to follow the other's `prompts`. The writer's ids stay as they are."""
    source, target = speller(writer.tokenizer), speller(reader.tokenizer)
    eos = reader.tokenizer.eos_token_id
    closing = sorted(reader.stop_ids)[:1] if eos is None else [eos]
    # Scored tokens after a gap have a context that the reader is not given.
    numbers = written.mask.cumsum(-1) - 1
    unbroken = ((written.places - numbers == written.places[:, :1]) & written.mask).sum(-1).tolist()
    found = []
    for ids, run, used in zip(written.tolist(), unbroken, prompts.lengths.tolist(), strict=True):
        end = _end_of_text(ids[:run], writer)
        text, places = source.read(ids[:end])
        theirs, their_places = target.write(text)
        room, their_end = max(reader.max_length - used, 0), len(theirs)
        theirs = (theirs + closing if end < run else theirs)[:room]
        count = end + (with_eos and end < run)
        if by_bytes:
            spans = spans_of(places, their_places[:room])
            if with_eos and len(theirs) > their_end:
                spans.append((range(end, end + 1), range(their_end, their_end + 1)))
        else:
            pairs = min(count, len(theirs[: their_end + with_eos]))
            spans = [(range(n, n + 1), range(n, n + 1)) for n in range(pairs)]
        count += sum(
            bool(piece and piece.strip()) for piece in source.spell(ids[end + (end < run) :])
        )
        # An empty completion has lost nothing, unless there was no room for one.
        share = sum(len(mine) for mine, _ in spans) / count if count else float(bool(ids))
        found.append(Translation(theirs, spans, share))
    return found


def _end_of_text(ids: list[int], model: Model) -> int:
    """At a stop token, or at a template's closing tag, after which there is only white space."""
    if stops := [n for n, token in enumerate(ids) if token in model.stop_ids]:
        return stops[0]
    pieces = speller(model.tokenizer).spell(ids)
    marks = [n for n, piece in enumerate(pieces) if piece is None or piece.strip()]
    closed = marks and pieces[marks[-1]] is None
    return marks[-1] if closed else len(ids)


def matching_prompts(
    theirs: Tokens, teacher: Model, prompts: Tokens, replies: Tokens, student: Model
) -> Tokens:
    """The teacher's prompts, ending where the student's do.

    A token that merges across a prompt's end, as its last space may, belongs to the student's
    reply. And of a text with no prompt, the first token is the student's context.
    """
    source, target = speller(student.tokenizer), speller(teacher.tokenizer)
    found = []
    for ids, prompt, reply in zip(theirs.tolist(), prompts.tolist(), replies.tolist(), strict=True):
        wanted, given = source.text(prompt).lstrip(), target.text(ids).lstrip()
        runs_on = len(given) > len(wanted) and (wanted + source.text(reply)).startswith(given)
        if runs_on or (wanted and not given):
            while len(ids) > 1 and len(given) > len(wanted):
                ids = ids[:-1]
                given = target.text(ids).lstrip()
            ids = ids + target.write(wanted[len(given) :].decode(errors="ignore"))[0]
        found.append(ids)
    return Tokens(found, [[True] * len(ids) for ids in found], device=theirs.lengths.device)
