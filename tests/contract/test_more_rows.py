import pytest
import torch

import objectives_core as oc

ROWS = [{"prompt": f"{n}:", "completion": " a"} for n in range(40)]


class Greedy(oc.Objective):
    """Draws as many further batches as its step's number, and logs which rows it got."""

    name = "greedy"
    schema = oc.Demonstrations
    times: int = 1

    def prepare(self, batch, more: oc.MoreRows, progress: oc.Progress, log: oc.Log):
        drawn = [x for _ in range(self.times * progress.step) if (x := more()) is not None]
        log(drawn=len(drawn), first=batch.index[0], last=(drawn or [batch])[-1].index[0])
        return (drawn or [batch])[-1]

    def loss(self, batch, policy):
        return oc.Loss.per_token(-policy.logprobs(batch.completion), batch.completion)


def drawn(run):
    return [(line["first"], line["last"]) for line in run.metrics]


@pytest.mark.parametrize("objective", [Greedy(), Greedy() + oc.get("sft")], ids=["alone", "sum"])
def test_rows_that_were_drawn_come_to_no_later_step_even_after_a_resume(objective, train):
    options = {"data": ROWS, "batch_size": 2, "shuffle": False, "save_every": 2}
    train(objective, steps=2, **options)
    run = train(objective, steps=4, resume=True, **options)
    assert drawn(run) == [(0, 2), (4, 8), (10, 16), (18, 26)]
    assert run.metrics[-1]["epoch"] == 28 / 40


def test_a_step_that_is_repeated_draws_the_same_rows(train):
    failures = [torch.OutOfMemoryError()]

    class Failing(Greedy):
        def prepare(self, batch, more: oc.MoreRows, progress: oc.Progress, log: oc.Log):
            batch = super().prepare(batch, more, progress, log)
            if failures:
                raise failures.pop()
            return batch

    assert drawn(train(Failing, data=ROWS, batch_size=2, shuffle=False, steps=1)) == [(0, 2)]


def test_draws_are_bounded_also_from_a_stream_and_none_come_in_evaluation(train):
    options = {"stream": True, "batch_size": 1, "steps": 1, "shuffle": False, "eval_data": ROWS[:1]}
    [line] = train(Greedy(times=99), data=ROWS, **options).metrics
    assert (line["drawn"], line["last"], line["eval_drawn"]) == (32, 32, 0)
