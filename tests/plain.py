"""The losses written the slow and obvious way: a model's own forward, one sequence at a time."""

import torch


def logprobs(model, tokenizer, prompt, completion, temperature=1.0):
    context = tokenizer.encode(prompt)
    ids = torch.tensor([*context, *tokenizer.encode(completion), tokenizer.eos_token_id])
    ids = ids.to(model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return (logits / temperature).log_softmax(-1).gather(1, ids[1:, None])[len(context) - 1 :, 0]


def loss(name, policy, reference, tokenizer, rows, beta=0.1):
    if name == "sft":
        each = [logprobs(policy, tokenizer, row["prompt"], row["completion"]) for row in rows]
        return -torch.cat(each).mean()

    def ratio(row, side):
        with torch.no_grad():
            base = logprobs(reference, tokenizer, row["prompt"], row[side])
        return (logprobs(policy, tokenizer, row["prompt"], row[side]) - base).sum()

    margins = beta * torch.stack([ratio(row, "chosen") - ratio(row, "rejected") for row in rows])
    if name == "dpo-hinge":
        return (1 - margins).clamp(min=0).mean()
    return torch.log1p(torch.exp(-margins)).mean()
