"""Naive losses to test against: the model's own forward pass, one sequence at a time."""

import torch


def logprobs(model, tokenizer, prompt, completion, temperature=1.0):
    """Return the log-prob of each token of `completion`, and of EOS: `[tokens]`."""
    context = tokenizer.encode(prompt)
    ids = torch.tensor([*context, *tokenizer.encode(completion), tokenizer.eos_token_id])
    ids = ids.to(model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return (logits / temperature).log_softmax(-1).gather(1, ids[1:, None])[len(context) - 1 :, 0]


def scored_logits(model, field):
    """Return the logits that predict a field's scored tokens: `[tokens, vocab]`."""
    rows = zip(field.tolist(context=True), field.places, field.lengths, strict=True)
    return torch.cat([model(torch.tensor([ids])).logits[0, at[:n] - 1] for ids, at, n in rows])


def loss(name, policy, reference, tokenizer, rows, beta=0.1):
    if name == "sft":
        per_token = [logprobs(policy, tokenizer, row["prompt"], row["completion"]) for row in rows]
        return -torch.cat(per_token).mean()

    def log_ratio(row, side):
        with torch.no_grad():
            ref_logprobs = logprobs(reference, tokenizer, row["prompt"], row[side])
        return (logprobs(policy, tokenizer, row["prompt"], row[side]) - ref_logprobs).sum()

    margins = beta * torch.stack(
        [log_ratio(row, "chosen") - log_ratio(row, "rejected") for row in rows]
    )
    if name == "dpo-hinge":
        return (1 - margins).clamp(min=0).mean()
    return torch.log1p(torch.exp(-margins)).mean()
