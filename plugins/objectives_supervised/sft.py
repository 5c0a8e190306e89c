from objectives_core import Demonstrations, Loss, Model, Objective


class SFT(Objective):
    """Supervised fine-tuning on plain text, completions or every assistant turn.

    loss = mean over the batch's scored tokens of -log π(y_t | y_<t)
    """

    name = "sft"
    schema = Demonstrations

    def loss(self, batch: Demonstrations, policy: Model) -> Loss:
        return Loss.per_token(-policy.logprobs(batch.completion), batch.completion)
