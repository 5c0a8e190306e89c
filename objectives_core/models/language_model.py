"""The model verbs: `logprobs`, `scores`, `map_logits`, `hidden_states` and `sample`."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from objectives_core.contract.model import Model
from objectives_core.contract.objective import POLICY
from objectives_core.contract.tokens import (
    Tokens,
    TokenSequence,
    distinct_inputs,
    pad_to_field,
    rows_of,
    sequences_of,
)
from objectives_core.errors import UsageError
from objectives_core.models.activation_cache import ActivationCache
from objectives_core.models.context import StepContext
from objectives_core.models.deferred import Compute, DeferredCall, Repeatable
from objectives_core.models.host_copies import HostCopies
from objectives_core.models.lm_head import LMHead
from objectives_core.models.logprob_cache import BatchCache, LogprobCache, Outputs
from objectives_core.models.map_logits import Argument, map_chunks
from objectives_core.models.module_watch import ModuleWatch
from objectives_core.models.packing import split_across_ranks
from objectives_core.models.runner import HiddenStates, Runner
from objectives_core.models.sample_options import SampleOptions
from objectives_core.models.scorer import ScoreRunner
from objectives_core.models.tokenizer import Vocabulary
from objectives_core.models.validation import RequestValidator
from objectives_core.models.vision import FeatureCache


class Rollouts(Protocol):
    """Answers `Model.sample`. `generation/rollouts.py` implements it."""

    def sample(
        self, mixture: Sequence[tuple["ModelView", float]], prompts: Tokens, options: SampleOptions
    ) -> Tokens:
        """`mixture` has each model with its weight; the first is the one that was asked.

        If `context.is_collective`, every rank makes this call, and must get the same result.
        """
        ...


@dataclass(frozen=True, eq=False)
class LanguageModel:
    """One role's model, for a whole run. Hooks see it through a `ModelView`."""

    role: str
    runner: Runner
    vocabulary: Vocabulary
    validator: RequestValidator
    rollouts: Rollouts
    watch: ModuleWatch
    logprob_cache: LogprobCache | None = None
    closed_views: WeakSet["ModelView"] = dataclasses.field(default_factory=WeakSet)


class ModelView(Model):
    """The `Model` that one hook call receives. Activations are cached until `close`."""

    def __init__(self, model: LanguageModel, context: StepContext) -> None:
        self.model, self.context, self._trained = model, context, model.role == POLICY
        self.tokenizer, self.stop_ids = model.vocabulary.tokenizer, model.vocabulary.stop_ids
        self.max_length = model.vocabulary.max_length
        self.updates = context.num_updates if self._trained else 0
        self.runner = replace(
            model.runner,
            runtime=replace(model.runner.runtime, token_budget=context.token_budget),
            router_losses=[] if self._trained and context.phase == "loss" else None,
            image_cache=self._image_cache(),
        )
        self._activations = ActivationCache(self.runner, is_sampling=context.phase is None)
        self._outputs: dict[tuple[float, bool], Outputs] = {}  # By temperature and grad mode.
        self._closed = self._has_run = False
        self._guard: RemovableHandle | None = None
        may_see_otherwise = model.runner.vision is not None and model.watch.may_change
        self._image_version = model.watch.version() if may_see_otherwise else None
        is_watched = context.deferred is not None and model.watch.may_change
        self._first_version = model.watch.version() if is_watched else None
        for kept in model.closed_views if context.phase else ():
            kept.__dict__ = self.__dict__  # A view that a plugin kept acts as the current one.

    def close(self) -> None:
        """Free the activations. Between hook calls, a kept view works but caches nothing."""
        self.model.closed_views.add(self)
        self._outputs.clear()
        if self._guard is not None:
            self._guard.remove()
        self.runner = replace(self.runner, router_losses=None, image_cache=None)
        self._activations, self._closed = ActivationCache(self.runner), True
        self.context = replace(
            self.context,
            phase=None,
            couples_rows=False,
            deferred=None,
            model_outputs=None,
            host_copies=HostCopies(),
            batch_caches=defaultdict(BatchCache),
            image_caches=defaultdict(dict),
        )

    @property
    def module(self) -> Any:  # type: ignore[override]
        """The caller may switch an adapter or change weights, so this turns caching off."""
        if self.model.logprob_cache is not None:
            self.model.logprob_cache.disable(self.context)
        if self.runner.vision and self.context.phase and self._guard is None:
            self._guard = self.runner.vision.refuse_blind_calls()
        return self.model.watch.expose()

    @property
    def hidden_size(self) -> int:
        self.model.validator.check_model("hidden_states")
        return int(self.runner.module.get_output_embeddings().in_features)

    def _logprobs(self, fields: tuple[Tokens, ...], temperature: float) -> tuple[Tensor, ...]:
        self._begin("logprobs", fields, temperature)
        known = self._known_outputs(temperature)
        cache = self.model.logprob_cache if self._can_cache else None

        def forward(sequences: list[TokenSequence]) -> list[Tensor]:
            logprobs = self.runner.logprobs(self._hidden(sequences), temperature)
            return [logprobs[sequence] for sequence in sequences]

        def cached_forward(sequences: list[TokenSequence]) -> Sequence[Tensor]:
            if cache is None or self._activations.has_any(sequences):
                return forward(sequences)
            self._activations.defer(sequences)
            compute = partial(forward, sequences)
            return cache.get_or_compute(compute, self.runner, sequences, temperature, self.context)

        if cache is not None:
            missing = [s for field in fields for s in sequences_of(field) if s not in known]
            hits = cache.from_earlier_steps(missing, temperature, self.context)
            known |= {s: self.runner.tensor(x.copy()) for s, x in hits.items()}
        with torch.set_grad_enabled(self._with_grad):
            computed = self._compute(cached_forward, fields, skip=known)
        known |= computed
        if cache is not None:
            cache.keep_for_later_steps(computed, temperature, self.context)
        return tuple(pad_to_field(field, self._concat(field, known)) for field in fields)

    def _early_logprobs(
        self, fields: tuple[Tokens, ...], temperature: float, layer: int
    ) -> tuple[Tensor, ...]:
        self._begin("logprobs", fields, temperature)
        norm = self.model.validator.final_norm(self.runner)

        def forward(sequences: list[TokenSequence]) -> list[Tensor]:
            hidden, normed = self._hidden(sequences, all_layers=True), {}
            for layers in {id(h.layers): h.layers for h in hidden.values()}.values():
                states = self._pick(layers, layer)
                is_normed = states is layers[-1]
                normed[id(layers)] = states if is_normed else norm(states)
            exits = {s: replace(h, states=normed[id(h.layers)]) for s, h in hidden.items()}
            logprobs = self.runner.logprobs(exits, temperature)
            return [logprobs[sequence] for sequence in sequences]

        with torch.set_grad_enabled(self._with_grad):
            outputs = self._compute(forward, fields, skip={})
            return tuple(pad_to_field(field, self._concat(field, outputs)) for field in fields)

    def _scores(self, fields: tuple[Tokens, ...]) -> tuple[Tensor, ...]:
        self._begin("scores", fields)
        known = self._known_outputs(temperature=1.0)
        with torch.set_grad_enabled(self._with_grad):
            known |= self._compute(self.runner, fields, skip=known)
        results = []
        for field in fields:
            scores = self._concat(field, known)
            present = (field.lengths > 0).to(scores.device)
            results.append(scores.new_zeros(present.shape).index_put((present,), scores))
        return tuple(results)

    def map_logits(
        self,
        function: Callable[..., Tensor],
        field: Tokens,
        /,
        *others: Model | tuple[Model, Tokens] | Tensor,
        temperature: float = 1.0,
    ) -> Tensor:
        getters = [self._argument_getter(other, field, temperature) for other in (self, *others)]
        if not field.lengths.any():
            # Only the function knows the result's trailing dimensions.
            return pad_to_field(field, map_chunks(function, [get([]) for get in getters]))
        if self.context.deferred is not None and torch.is_grad_enabled():
            function = Repeatable(function)

        def forward(sequences: list[TokenSequence]) -> Sequence[Tensor]:
            # This model last: frozen ones should not run while a trained one holds activations.
            arguments = [get(sequences) for get in reversed(getters)][::-1]
            return _split_by_sequence(map_chunks(function, arguments), sequences)

        models = (other[0] if isinstance(other, tuple) else other for other in others)
        views = [model for model in models if isinstance(model, ModelView)]
        return pad_to_field(field, self._concat(field, self._compute(forward, [field], {}, views)))

    def token_scores(self, field: Tokens, /) -> Tensor:
        self._begin("token_scores", (field,))
        assert isinstance(self.runner, ScoreRunner)
        with torch.set_grad_enabled(self._with_grad):
            scores = self._compute(self.runner.token_scores, [field], skip={})
            return pad_to_field(field, self._concat(field, scores))

    def hidden_states(self, field: Tokens, /, layer: int | None = None) -> Tensor:
        self._begin("hidden_states", (field,))
        if not field.lengths.any():
            return pad_to_field(field, self._empty(self.hidden_size))

        def forward(sequences: list[TokenSequence]) -> Sequence[Tensor]:
            if self.runner.plan.logit_transform is None:
                hidden = self.runner.without_head().forward_backbone(sequences, layer is not None)
            else:
                hidden = self._hidden(sequences, layer is not None)
            if layer is not None:
                hidden = {
                    s: replace(h, states=self._pick(h.layers, layer)) for s, h in hidden.items()
                }
            return _split_by_sequence(self._scored_states(sequences, hidden).float(), sequences)

        with torch.set_grad_enabled(self._with_grad):
            states = self._concat(field, self._compute(forward, [field], skip={}))
            return pad_to_field(field, states)

    def sample(
        self,
        prompts: Tokens,
        /,
        *,
        max_new_tokens: int,
        temperature: float = 1.0,
        mixed_with: Mapping[Model, float] | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Tokens:
        others = dict(mixed_with or {})
        mixture = []
        for view, weight in [(self, 1 - sum(others.values())), *others.items()]:
            if not (isinstance(view, ModelView) and view.model.vocabulary is self.model.vocabulary):
                raise UsageError("mixed_with takes the run's models that share this tokenizer.")
            view.model.validator.check_fields("sample", (prompts,))
            view._notice_changes()
            mixture.append((view, weight))
        strings = None if stop is None else (stop,) if isinstance(stop, str) else tuple(stop)
        options = SampleOptions(max_new_tokens, temperature, top_p, top_k, min_p, strings)
        if not all(math.isfinite(weight) for _, weight in mixture):
            raise UsageError("The shares in mixed_with must be finite.")
        prompts.followed_by([[]] * len(prompts))  # Refuses completion lists and patterns.
        return self.model.rollouts.sample(mixture, prompts, options)

    def prompts(self, index: Tensor, /) -> Tokens:
        if self.context.encode_prompts is None:
            raise UsageError(f"prompts needs `{self.model.role}.use_own_tokenizer()` in `setup`.")
        prompts = self.context.encode_prompts(self.tokenizer, index.tolist())
        return Tokens(prompts, [[True] * len(ids) for ids in prompts], device=self.runner.device)

    @property
    def _with_grad(self) -> bool:
        return self._trained and torch.is_grad_enabled()

    @property
    def _batch_cache(self) -> BatchCache:
        return self.context.batch_caches[self.model.role]

    @property
    def _can_cache(self) -> bool:
        return not (self._closed or self.model.watch.exposed)

    @property
    def _can_run_again(self) -> bool:
        """A plugin that holds the module may undo its changes before a second forward."""
        watch = self.model.watch
        return not watch.exposed and (
            not watch.may_change or watch.version() == self._first_version
        )

    def _image_cache(self) -> FeatureCache:
        """A frozen tower's features last for the batch, and serve every model that shares it."""
        vision = self.model.runner.vision
        identity = vision and vision.frozen_identity
        return {} if identity is None else self.context.image_caches[identity]

    def _begin(self, verb: str, fields: tuple[Tokens, ...], temperature: float = 1.0) -> None:
        self.model.validator.check(verb, fields, temperature)
        self._notice_changes()

    def _notice_changes(self) -> None:
        """Run the module as it is now, with whatever hooks, adapter and weights it was given."""
        watch, verified, batch_cache = self.model.watch, self.model.runner, self._batch_cache
        if not watch.may_change:
            return
        own_head = watch.head_changed() and not isinstance(verified, ScoreRunner)
        plan = replace(verified.plan, logit_transform=None) if own_head else verified.plan
        image_cache, version = self.runner.image_cache, watch.version()
        if not self._can_cache:
            image_cache = None
        elif version != self._image_version:
            image_cache, self._image_version = {}, version
        self.runner = replace(self.runner, plan=plan, image_cache=image_cache)
        if version != batch_cache.version or not self._has_run:
            self._activations = ActivationCache(self.runner, self.context.phase is None)
            self._outputs = {}
        if version != batch_cache.version:
            batch_cache.outputs.clear()
        batch_cache.version, self._has_run = version, True

    def _pick(self, layers: Sequence[Tensor], layer: int) -> Tensor:
        if not -len(layers) <= layer < len(layers):
            raise UsageError(
                f"The {self.model.role} has hidden states 0 to {len(layers) - 1}, so there is no "
                f"layer {layer}."
            )
        return layers[layer]

    def _known_outputs(self, temperature: float) -> Outputs:
        """The policy's outputs last for this hook call, and a frozen model's for the batch."""
        if not self._can_cache:
            return {}
        if self._trained:
            return self._outputs.setdefault((temperature, self._with_grad), {})
        return self._batch_cache.outputs.setdefault(temperature, {})

    def _hidden(
        self, sequences: list[TokenSequence], all_layers: bool = False
    ) -> dict[TokenSequence, HiddenStates]:
        cache = self._activations if self._can_cache else ActivationCache(self.runner)
        return cache.get(sequences, self._with_grad, all_layers)

    def _compute(
        self,
        forward: Compute,
        fields: Sequence[Tokens],
        skip: Outputs,
        others: Sequence["ModelView"] = (),
    ) -> Outputs:
        """Run `forward` on the fields' sequences, in groups that fit the token budget.

        A micro-batch is a single group. In `prepare`, the groups are also spread over the ranks.
        `others` are the further models that `forward` runs.
        """
        rows: list[list[TokenSequence]] = [[] for _ in range(max(map(len, fields)))]
        for field in fields:
            for row, sequences in zip(rows, rows_of(field), strict=False):
                row += [s for s in sequences if len(s.scored) and s not in skip]
        rows, dist = [row for row in rows if row], self.context.dist
        views, deferred = (
            (self, *others),
            self.context.deferred if torch.is_grad_enabled() else None,
        )
        if deferred is not None and not all(view._can_run_again for view in views):
            deferred = None
        with_grad = torch.is_grad_enabled() and deferred is None
        collective = self.context.is_collective and not with_grad
        row_groups_by_rank = split_across_ranks(
            dist.world_size if collective else 1,
            [distinct_inputs(row) for row in rows],
            self.runner.plan.layout,
            self.context.token_budget,
            recomputes=all(view.runner.exceeds_budget_safely for view in views),
        )
        groups_by_rank = [
            [list(dict.fromkeys(s for row in group for s in rows[row])) for group in row_groups]
            for row_groups in row_groups_by_rank
        ]
        with torch.set_grad_enabled(with_grad):
            if collective:
                own = groups_by_rank[dist.rank]
                local = (x.to("cpu", copy=True) for group in own for x in forward(group))
                gathered = dist.run_and_gather(lambda: list(local))
                outputs = [output.to(self.runner.device) for part in gathered for output in part]
            else:
                outputs = [output for group in groups_by_rank[0] for output in forward(group)]
        if deferred is not None and outputs and outputs[0].is_floating_point():
            leaf, sizes = torch.cat(outputs).requires_grad_(), [len(x) for x in outputs]
            has_router_loss = any(view.runner.router_losses for view in views)
            deferred.append(DeferredCall(forward, groups_by_rank, leaf, sizes, has_router_loss))
            outputs = list(leaf.split_with_sizes(sizes))
        if self.context.model_outputs is not None:
            self.context.model_outputs.extend(x for x in outputs if x.requires_grad)
        order = (s for groups in groups_by_rank for group in groups for s in group)
        return dict(zip(order, outputs, strict=True))

    def _argument_getter(
        self, other: object, field: Tokens, temperature: float
    ) -> Callable[[list[TokenSequence]], Argument]:
        """Return a function from some of `field`'s sequences to one argument of `map_logits`."""
        if isinstance(other, ModelView):
            other._begin("map_logits", (field,), temperature)
            if other.model.vocabulary is not self.model.vocabulary:
                raise UsageError(
                    f"The {other.model.role} has other token ids. Give map_logits the pair "
                    f"`({other.model.role}, field)`, with a field in its own."
                )
            return partial(other._lazy_logits, temperature=temperature)
        sequences = sequences_of(field)
        if len(set(sequences)) < len(sequences):
            raise UsageError("map_logits takes no tensors or pairs for a field that repeats a row.")
        if isinstance(other, tuple) and len(other) == 2 and isinstance(other[0], ModelView):
            view, other_field = other
            view._begin("map_logits", (other_field,), temperature)
            if not other_field.lengths.cpu().equal(field.lengths.cpu()):
                raise UsageError("The fields given to map_logits must have the same `lengths`.")
            partner = dict(zip(sequences, sequences_of(other_field), strict=True))
            return lambda group: view._lazy_logits([partner[s] for s in group], temperature)
        if not isinstance(other, Tensor) or other.shape[: field.mask.ndim] != field.mask.shape:
            raise UsageError(
                "After the field, map_logits takes models, pairs of a model and a field, and "
                f"tensors whose shape starts with the field's, {list(field.mask.shape)}."
            )
        flat = other.to(self.runner.device)[field.mask.to(self.runner.device)]
        values = dict(zip(sequences, _split_by_sequence(flat, sequences), strict=True))
        return lambda group: Argument(torch.cat([flat[:0], *(values[s] for s in group)]))

    def _lazy_logits(self, sequences: list[TokenSequence], temperature: float) -> Argument:
        """Return hidden states with their LM head, which `map_chunks` applies a chunk at a time."""
        if not sequences:
            vocab_size = self.runner.module.config.get_text_config().vocab_size
            return Argument(self._empty(vocab_size), LMHead(None), self.model.vocabulary)
        with torch.set_grad_enabled(self._with_grad):
            states = self._scored_states(sequences, self._hidden(sequences))
            return Argument(states, self.runner.head(temperature), self.model.vocabulary)

    def _scored_states(
        self, sequences: list[TokenSequence], hidden: dict[TokenSequence, HiddenStates]
    ) -> Tensor:
        """Gather the states that predict the scored tokens: `[scored tokens, hidden]`."""
        indices = {s: self.runner.tensor(hidden[s].path[s.logit_positions]) for s in sequences}
        return torch.cat([hidden[s].states.index_select(0, indices[s]) for s in sequences])

    def _concat(self, field: Tokens, outputs: Outputs) -> Tensor:
        parts = [outputs[sequence] for sequence in sequences_of(field) if len(sequence.scored)]
        return torch.cat(parts or [self._empty()])

    def _empty(self, *shape: int) -> Tensor:
        # It requires grad, so that a field with no scored token is differentiable like any other.
        return torch.zeros(0, *shape, device=self.runner.device, requires_grad=self._with_grad)


def _split_by_sequence(values: Tensor, sequences: list[TokenSequence]) -> Sequence[Tensor]:
    return values.split_with_sizes([len(sequence.scored) for sequence in sequences])
