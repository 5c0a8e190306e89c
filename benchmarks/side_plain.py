"""Run the job the plain way: padded batches, the model's own forward, and whole logits.

It trains on the tokens that this project's side left, so tokenising and rewards cost it nothing.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence

from necessary import Scored
from offline import load
from side import Entrant
from table import BENCHMARKS

# A batch is halved until its parts have no more padded tokens than this, which fill an 80 GB GPU.
_MOST_TOKENS = 10240


class Plain:
    def __init__(self, entrant: Entrant) -> None:
        self.job, self.benchmark = job, benchmark = entrant.job, BENCHMARKS[entrant.job.benchmark]
        self.model = load(job, job.model, benchmark.score_head)
        self.pad = self.model.config.pad_token_id or 0
        self.frozen = load(job, job.teacher, seed=1) if job.teacher else None
        if benchmark.lora:
            config = LoraConfig(
                r=job.lora_r,
                lora_alpha=job.lora_alpha,
                target_modules="all-linear",
                task_type="SEQ_CLS" if benchmark.score_head else "CAUSAL_LM",
            )
            torch.manual_seed(job.seed)
            self.model = get_peft_model(self.model, config).eval()
        else:
            self.frozen = copy.deepcopy(self.model)

    def padded(self, rows: list[Any], value: int, side: str = "right") -> Tensor:
        tensors = [torch.as_tensor(row) for row in rows]
        return pad_sequence(tensors, True, value, side).to(self.job.device)

    def run(self, model: Any, sequences: list[Scored]) -> Tensor:
        ids = self.padded([ids for ids, _ in sequences], self.pad)
        mask = self.padded([[1] * len(ids) for ids, _ in sequences], 0)
        logits: Tensor = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        return logits

    def labels(self, sequences: list[Scored]) -> Tensor:
        """What each position predicts, or -100."""
        rows = [torch.full([len(ids)], -100) for ids, _ in sequences]
        for row, (ids, scored) in zip(rows, sequences, strict=True):
            row[torch.tensor(scored) - 1] = torch.tensor(ids)[scored]
        return self.padded(rows, -100)

    def logprobs(self, model: Any, sequences: list[Scored]) -> Tensor:
        logits, labels = self.run(model, sequences).float(), self.labels(sequences)
        return -cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(
            labels
        )

    def pair_loss(self, sequences: list[Scored]) -> Tensor:
        if self.benchmark.score_head:
            rewards = self.run(self.model, sequences)[:, 0].float()
        else:
            with torch.no_grad(), nullcontext() if self.frozen else self.model.disable_adapter():
                reference = self.logprobs(self.frozen or self.model, sequences)
            ratios = (self.logprobs(self.model, sequences) - reference).sum(-1)
            rewards = self.benchmark.hyperparameters["beta"] * ratios
        chosen, rejected = rewards.chunk(2)
        return -logsigmoid(chosen - rejected).sum()

    def token_loss(self, sequences: list[Scored], advantage: list[float]) -> Tensor:
        if self.frozen is not None:
            scored = self.labels(sequences) >= 0
            with torch.no_grad():
                teacher = self.run(self.frozen, sequences)[scored].float().log_softmax(-1)
            student = self.run(self.model, sequences)[scored].float().log_softmax(-1)
            mixture = torch.logaddexp(teacher, student) - math.log(2)
            first, second = ((x.exp() * (x - mixture)).sum() for x in (teacher, student))
            return (first + second) / 2
        logprobs = self.logprobs(self.model, sequences)
        if not advantage:
            return -logprobs.sum()
        ratio = (logprobs - logprobs.detach()).exp() * (self.labels(sequences) >= 0)
        return -(ratio.sum(-1) * logprobs.new_tensor(advantage)).sum()

    def shares(self, batch: dict[str, Any]) -> Iterator[Tensor]:
        fields = [batch[name] for name in ("chosen", "rejected", "completion") if name in batch]
        size, width = len(fields[0]), max(len(ids) for field in fields for ids, _ in field)
        while size > 1 and size * len(fields) * width > _MOST_TOKENS:
            size = -(-size // 2)
        for rows in (slice(start, start + size) for start in range(0, len(fields[0]), size)):
            sequences = [sequence for field in fields for sequence in field[rows]]
            if len(fields) == 2:
                yield self.pair_loss(sequences) / len(fields[0])
            else:
                tokens = sum(len(scored) for _, scored in fields[0])
                yield self.token_loss(sequences, batch["advantage"][rows]) / tokens

    def sample(self, batch: dict[str, Any]) -> None:
        prompts = [ids[: scored[0]] for ids, scored in batch["completion"]]
        self.model.generate(
            input_ids=self.padded(prompts, self.pad, "left"),
            attention_mask=self.padded([[1] * len(ids) for ids in prompts], 0, "left"),
            max_new_tokens=self.benchmark.max_new_tokens,
            do_sample=True,
            top_k=0,
        )


def main() -> None:
    entrant = Entrant()
    job, plain = entrant.job, Plain(entrant)
    autocast = torch.autocast(job.device, torch.bfloat16, enabled=entrant.options["bf16"])
    trained = [parameter for parameter in plain.model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, job.learning_rate, weight_decay=0, fused=True)
    for step in range(job.steps):
        if (batch := entrant.shared_batch(step)) is None:
            raise SystemExit("The plain side needs this project's side to run before it.")
        start, loss = entrant.now(), torch.zeros((), device=job.device)
        if plain.benchmark.max_new_tokens:
            autocast(entrant.as_sampling(plain.sample))(batch)
        shares = plain.shares(batch)
        while (share := autocast(next)(shares, None)) is not None:
            share.backward()
            loss += share.detach()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        entrant.measured.step_seconds.append(entrant.now() - start)
        entrant.measured.losses.append(loss.item())
        entrant.measured.grad_norms.append(norm.item())
        entrant.end_turn()
    entrant.finish()


if __name__ == "__main__":
    main()
