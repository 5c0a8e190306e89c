"""Distances between `[spans, vocabulary]` vectors over two vocabularies. Neither need sum to 1."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from objectives_distillation.spelling import speller

FLOOR = 1e-8


def uld(student: Tensor, teacher: Tensor) -> Tensor:
    """The L1 distance between the sorted vectors, the shorter padded with zeros."""
    q, p = (each.sort(descending=True).values for each in (student, teacher))
    both = min(q.shape[1], p.shape[1])
    return (q[:, :both] - p[:, :both]).abs().sum(-1) + q[:, both:].sum(-1) + p[:, both:].sum(-1)


def jsd(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """GKD's divergence. Off the simplex the mixture's gradient no longer cancels, so it is kept."""
    q, p = student.clamp(min=FLOOR), teacher.clamp(min=FLOOR)
    if beta in (0, 1):
        return _kl(q, p) if beta else _kl(p, q)
    mixture = beta * p + (1 - beta) * q
    return beta * _kl(p, mixture) + (1 - beta) * _kl(q, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first * (first.log() - second.log())).sum(-1)


@dataclass(frozen=True)
class Overlap:
    """Each side's ids: first the `shared` that both have, in one order, then its others."""

    shared: int
    student: Tensor
    teacher: Tensor


@lru_cache(maxsize=2)
def overlap(student: Any, teacher: Any, widths: tuple[int, int], device: torch.device) -> Overlap:
    """Of two tokenizers, for heads of these widths."""
    mine, theirs = speller(student).vocabulary, speller(teacher).vocabulary
    pairs = [(n, theirs[key]) for key, n in mine.items() if key in theirs]
    pairs = [(n, m) for n, m in pairs if n < widths[0] and m < widths[1]]

    def order(side: int) -> Tensor:
        first = [pair[side] for pair in pairs]
        return torch.tensor(first + sorted(set(range(widths[side])) - set(first)), device=device)

    return Overlap(len(pairs), order(0), order(1))


def hybrid(
    student: Tensor, teacher: Tensor, ids: Overlap, beta: float, weights: tuple[float, float]
) -> Tensor:
    """The divergence over the tokens that both have, plus ULD over the rest."""
    q, p, n = student.index_select(1, ids.student), teacher.index_select(1, ids.teacher), ids.shared
    matched = weights[0] * jsd(q[:, :n], p[:, :n], beta)
    if n in (q.shape[1], p.shape[1]):
        return matched
    return matched + weights[1] * uld(q[:, n:], p[:, n:])
