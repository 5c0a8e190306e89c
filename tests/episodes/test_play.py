"""Episodes in the engine: exact tokens, the KV cache, tools, failures, rewards and resume."""

import asyncio
import json
import signal
import sqlite3
import threading

import pytest
import torch

import objectives_core as oc
from objectives_core.config.settings import DataSettings
from objectives_core.contract.tokens import sequences_of
from objectives_core.episodes.session import Limits, Session
from objectives_core.episodes.spec import EpisodeSpec
from objectives_core.models.packing import pack
from objectives_core.models.runner import Runner
from objectives_core.rewards.reward_model import RewardModel
from objectives_core.threads import on_event_loop
from plain import scored_logits
from support import assert_matches, marked, start
from tiny import Echo, make_model, make_tokenizer

TOKENIZER = make_tokenizer()
ROWS = [{"prompt": "Go.", "turns": n} for n in (3, 1, 2)]
GRPO = {"num_generations": 2, "max_new_tokens": 40}


class Reinforce(oc.Objective):
    """A stranger's plugin, which knows nothing of episodes and rebuilds its samples from lists."""

    name = "reinforce"

    class schema(oc.Schema):
        prompt: oc.Prompt
        completion: oc.Tokens = None
        reward: torch.Tensor = None

    def prepare(self, batch, policy, rewards):
        ids = policy.sample(batch.prompt, max_new_tokens=250).tolist()
        completion = batch.prompt.followed_by(ids)
        return batch.replace(completion=completion, reward=rewards(completion, batch.index))

    def loss(self, batch, policy):
        losses = -batch.reward[:, None] * policy.logprobs(batch.completion)
        truncated = policy.truncated(batch.completion)
        return oc.Loss.per_token(losses, batch.completion, truncated=truncated)


class Script(oc.Sampler):
    """Says these turns in order, and then the last one again."""

    def __init__(self, *turns):
        self.turns = turns

    def generate(self, requests):
        def reply(request):
            number = TOKENIZER.decode(request.prompt).count("<im>assistant") - 1
            ids = TOKENIZER.encode(self.turns[min(number, len(self.turns) - 1)] + "</s>")
            fits = len(ids) <= request.max_new_tokens
            return oc.Sample(ids[: request.max_new_tokens], None, "stop" if fits else "length")

        return list(map(reply, requests))


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def constant(completions):
    return [1.0] * len(completions)


def prepared(objective=Reinforce, model=None, rows=ROWS, **options):
    engine, batch = start(objective, model or make_model(), rows, **options)
    return engine, batch, engine.prepare(batch, step=1)


@pytest.fixture
def play(train):
    """Run one step on scripted turns, and return its metrics and its first conversation."""

    def run(*turns, **options):
        model = make_model(max_position_embeddings=4096), TOKENIZER
        options = {"data": ROWS[:1], "model": model, "reward": constant, "steps": 1} | options
        result = train(Reinforce, sampler=Script(*turns), **options)
        lines = (result.output / "completions.jsonl").read_text().splitlines()
        return result.metrics[0], json.loads(lines[0])["messages"]

    return run


def test_only_the_policys_turns_are_scored_and_the_steps_rewards_add_up():
    class Counting(Echo):
        def reset(self, turns):
            self.left = turns
            return f" {turns} turns."

        def step(self, action):
            self.left -= 1
            return f"Not {action}", 0.5, not self.left

    *_, batch = prepared(environment=Counting, sampler=Script("a", "b", "c"))
    assert marked(batch.completion)[:2] == [
        "<im>user\nGo. 3 turns.</s>\n<im>assistant\n[a</s>]\n<im>user\nNot a</s>\n"
        "<im>assistant\n[b</s>]\n<im>user\nNot b</s>\n<im>assistant\n[c</s>]",
        "<im>user\nGo. 1 turns.</s>\n<im>assistant\n[a</s>]",
    ]
    assert batch.reward.tolist() == [1.5, 0.5, 1.0]


def test_ids_that_are_cut_short_or_added_to_keep_their_observations():
    class Greeting(Echo):
        def reset(self):
            self.left = 2
            return " Hi."

    _, batch, rollouts = prepared(rows=ROWS[:1], environment=Greeting, sampler=Script("a", "b"))
    [ids], more = rollouts.completion.tolist(), TOKENIZER.encode("!")
    (appended := ids.copy()).extend(more)
    start = "<im>user\nGo. Hi.</s>\n<im>assistant\n"
    both = start + "[a</s>]\n<im>user\nNot a</s>\n<im>assistant\n"
    assert marked(batch.prompt[[0] * 4].followed_by([ids[:-1], appended, ids[:1] + more, ids])) == [
        both + "[b]",
        both + "[b</s>!]",
        start + "[a!]",
        both + "[b</s>]",
    ]
    context = batch.prompt.extended([ids], scored=False)
    assert context.tolist(context=True) == rollouts.completion.tolist(context=True)


@pytest.mark.parametrize("layout", ["tree", "plain"])
def test_loss_and_gradient_equal_a_plain_forward_on_the_drawn_ids(layout):
    options = {"environment": Echo, "max_turn_tokens": 5, "layout": layout, "token_budget": 60}
    engine, batch, rollouts = prepared(**options)
    field = rollouts.completion
    assert (field.places.diff() > 1).sum(-1).tolist() == [2, 0, 1]

    def plain_loss(model):
        total = 0
        for s, reward in zip(sequences_of(field), rollouts.reward, strict=True):
            logprobs = model(torch.tensor(s.ids)[None]).logits[0].log_softmax(-1)
            total = total - reward * logprobs[s.scored - 1, s.targets].sum()
        return total / field.lengths.sum()

    assert assert_matches(engine, batch, plain_loss)["turns"] == 2


@pytest.mark.parametrize(
    ("family", "changes", "mixed"),
    [
        ("llama", {}, False),
        ("llama", {}, True),
        ("gemma2", {"sliding_window": 7, "attn_logit_softcapping": 0.05}, False),
        ("mamba", {}, False),
    ],
)
def test_greedy_turns_are_the_models_own_and_no_token_is_read_twice(
    family, changes, mixed, monkeypatch, capsys
):
    class Greedy(Reinforce):
        def prepare(self, batch, policy, reference):
            mix = {reference: 0.5} if mixed else None
            sampled = policy.sample(batch.prompt, max_new_tokens=99, temperature=0, mixed_with=mix)
            return batch.replace(completion=sampled)

    model, rows = make_model(family, **changes), [r | {"prompt": str(r)} for r in ROWS]
    engine, batch, _ = prepared(Greedy, model, rows, environment=Echo, max_turn_tokens=4)
    read, forward = [], Runner.forward_packed
    monkeypatch.setattr(
        Runner,
        "forward_packed",
        lambda s, ids, *a, **k: read.append(len(ids)) or forward(s, ids, *a, **k),
    )
    monkeypatch.setattr(Runner, "pack", lambda _, rows, __: pack(rows, share=False))
    field = engine.prepare(batch, step=1).completion
    assert scored_logits(model, field).argmax(-1).equal(field.ids[field.mask])
    if family == "mamba":
        assert "read their earlier turns again" in capsys.readouterr().err
    else:
        assert sum(read) == (1 + mixed) * sum(len(s.ids) - 1 for s in sequences_of(field))


def test_caches_that_outgrow_the_budget_are_dropped_and_change_no_token(capsys):
    options = {"environment": Echo, "max_turn_tokens": 5}
    roomy, tight = (prepared(token_budget=n, **options)[2].completion for n in (1024, 2))
    assert tight.tolist(context=True) == roomy.tolist(context=True)
    assert capsys.readouterr().err.count("would outgrow") == 1


@pytest.mark.parametrize("name", ["grpo", "ppo", "gkd", "xpo", "grpo-replay"])
def test_built_ins_train_on_episodes_with_a_ratio_of_one(name, train):
    options = {"set": {"max_new_tokens": 20}, "top_p": 0.8, "steps": 2, "data": ROWS}
    if name == "gkd":
        options |= {"teacher": make_model(seed=1), "set": {"max_new_tokens": 20, "lmbda": 1}}
    first = train(name, environment=Echo, max_turn_tokens=4, **options).metrics[0]
    assert first["turns"] == 2
    assert first["completion_length"] <= 8
    assert first["grad_norm"] > 0
    assert first.get("ratio", 1) == pytest.approx(1, abs=1e-5)


def test_failing_calls_become_observations_and_are_counted(play, capsys):
    release = threading.Event()

    def divide(a: float, b: float) -> float:
        """Divide."""
        return a / b

    def hang():
        release.wait()

    turns = [
        call("divide", a=1, b=0),
        call("hang"),
        call("eval"),
        '{"name": "divide", "arguments": {1}}',
    ]
    turns += [call("divide", a=1, b=4), "Done."]
    metrics, messages = play(*turns, tool=[divide, hang], tool_timeout=0.5)
    release.set()
    results = [message["content"] for message in messages if message["role"] == "tool"]
    starts = ["Error: ZeroDivisionError", "Error: Timeout", "Error: there is no", "Error: ", "0.25"]
    assert [text[: len(x)] for text, x in zip(results, starts, strict=True)] == starts
    assert (metrics["turns"], metrics["tool_calls"], metrics["tool_failures"]) == (6, 5, 4)
    assert "The tool divide failed on row 1" in capsys.readouterr().err


def test_a_result_that_holds_an_iterator_fails_the_call(play):
    def lazy():
        return {"rows": [iter("ab")]}

    metrics, messages = play(call("lazy"), "Done.", tool=lazy)
    assert metrics["tool_failures"] == 1
    assert "not an iterator" in messages[1]["content"]


@pytest.mark.parametrize("is_async", [False, True])
def test_the_tools_of_different_episodes_overlap(is_async, play):
    barrier = (asyncio if is_async else threading).Barrier(3)

    def meet():
        return barrier.wait()

    metrics, _ = play(call("meet"), "Done.", tool=meet, data=ROWS, tool_timeout=20)
    assert (metrics["tool_calls"], metrics["tool_failures"]) == (1, 0)


def test_async_calls_that_time_out_together_leave_no_thread():
    async def hang():
        await asyncio.Event().wait()

    on_event_loop(asyncio.sleep(0)).result()
    before, spec = (
        set(threading.enumerate()),
        EpisodeSpec.find(DataSettings(model="", data="", tool=hang)),
    )
    session = Session(spec, Limits(1, None, 99, 0.05), 0, lambda *_: None)
    session.respond(
        {"tool_calls": [{"function": {"name": "hang", "arguments": {}}}] * 4}, None, True
    )
    session.close()
    assert session.counts["tool_failures"] == 4
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_ctrl_c_does_not_wait_for_an_environment_that_hangs(monkeypatch):
    release, closed = threading.Event(), threading.Event()

    class Hanging(Echo):
        def step(self, action):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            release.wait(20)

        def close(self):
            closed.set()

    monkeypatch.setattr("objectives_core.episodes.play._SECONDS_TO_CLOSE_ON_CTRL_C", 0)
    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        prepared(rows=ROWS[:1], environment=Hanging, sampler=Script("a"))
    signal.signal(signal.SIGUSR1, earlier)
    assert not closed.is_set()
    release.set()
    assert closed.wait(20)


def test_a_reward_that_can_do_without_environments_is_called_with_tools_alone(play):
    def either(completions, environments=None):
        return [float(environments is None)] * len(completions)

    assert play("a", tool=constant, reward=either)[0]["reward/either"] == 1


def test_a_class_in_trls_shape_keeps_its_thread_and_reaches_rewards(play):
    class Tally:
        def reset(self, **row):
            self.database = sqlite3.connect(":memory:")
            self.total = row["turns"]

        def add(self, amount: int) -> int:
            """Add to the total.

            Args:
                amount: How much.
            """
            [(self.total,)] = self.database.execute("select ? + ?", (self.total, amount))
            return self.total

        async def get_reward(self):
            return self.total

    def halved(environments, completions):
        assert [m["role"] for m in completions[0]] == ["assistant", "tool", "assistant"]
        return [environment.total / 2 for environment in environments]

    metrics, _ = play(call("add", amount=4), "Done.", environment=Tally, reward=halved)
    assert (metrics["reward/Tally"], metrics["reward/halved"]) == (7, 3.5)


def test_limits_end_or_cut_an_episode_and_say_so(play):
    class Wordy(Echo):
        def step(self, action):
            return "x" * 50, 0, False

    options = {"environment": Wordy, "max_observation_chars": 10}
    metrics, messages = play("a", max_turns=2, **options)
    assert messages[1]["content"] == "x" * 10 + "\n[40 more characters were cut]"
    assert [metrics[name] for name in ("turns", "out_of_turns", "truncated")] == [2, 1, 0]
    assert metrics["cut_observations"] == 2
    for folder, limit in (("tokens", {}), ("length", {"max_length": 270})):
        metrics, _ = play("a" * 150, folder=folder, **options | limit)
        assert (metrics["out_of_turns"], metrics["truncated"]) == (0, 1)


def test_a_last_turn_at_its_limit_truncates_only_an_episode_that_nothing_else_ends(play):
    cases = {"done": {}, "turns": {"max_turns": 2}, "cut": {"environment": None, "tool": constant}}
    for folder, options in cases.items():
        options = {"environment": Echo, "max_turn_tokens": 2} | options
        assert play("long", folder=folder, **options)[0]["truncated"] == (folder == "cut")


def test_a_step_without_the_base_class_gets_a_warning(play, capsys):
    play("a", environment=type("Loose", (), {"reset": Echo.reset, "step": Echo.step}))
    assert "Loose does not subclass" in capsys.readouterr().err


def test_a_reward_model_reads_every_turn(play, monkeypatch):
    from transformers import AutoModelForSequenceClassification

    config = make_model(num_labels=1, pad_token_id=0).config
    seen, forward = [], RewardModel._forward
    monkeypatch.setattr(RewardModel, "_forward", lambda s, x: seen.append(x) or forward(s, x))
    scorer = AutoModelForSequenceClassification.from_config(config), TOKENIZER
    play("a", "b", "c", environment=Echo, reward=scorer)
    assert TOKENIZER.decode(seen[-1][0]).count("<im>") == 6


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        (None, "KeyError"),
        ("text", r"must return \(text"),
        (("a", False, 1.0), "1.0 as `done`"),
        (("a", float("nan"), True), "finite"),
    ],
)
def test_a_broken_environment_stops_the_run_after_a_checkpoint(outcome, message, train, tmp_path):
    made = []

    class Flaky(Echo):
        def reset(self, turns):
            made.append(self)
            self.left, self.breaks, self.closed = 1, turns == 2, False

        def step(self, action):
            return (outcome or {}["x"]) if self.breaks else super().step(action)

        def close(self):
            self.closed = True

    options = {"data": ROWS, "set": GRPO, "batch_size": 2, "shuffle": False}
    with pytest.raises(oc.TrainingError, match=f"Flaky failed on row 3, in step: .*{message}"):
        train("grpo", environment=Flaky, **options)
    assert [environment.closed for environment in made] == [True] * 6
    assert len(list((tmp_path / "run").glob("checkpoints/*1"))) == 1


def test_resume_between_two_passes_over_episodes_is_exact(train):
    options = {"data": ROWS, "environment": Echo, "max_turn_tokens": 3, "schedule": "constant"}
    options |= {"set": GRPO | {"passes": 2}, "warmup_steps": 0, "save_every": 1, "batch_size": 2}
    whole = train("grpo", "whole", steps=5, **options)
    train("grpo", steps=3, **options)
    resumed = train("grpo", steps=5, resume=True, **options)
    for a, b in zip(whole.metrics, resumed.metrics, strict=True):
        assert a | {"seconds": 0} == b | {"seconds": 0}


def test_a_prompt_rebuilt_from_ids_finds_its_row_or_is_refused():
    class Rebuilding(Reinforce):
        def prepare(self, batch, policy, rewards):
            ids = batch.prompt.tolist()
            prompt = oc.Tokens(ids, [[True] * len(row) for row in ids])
            return super().prepare(batch.replace(prompt=prompt), policy, rewards)

    options = {"environment": Echo, "sampler": Script("a")}
    assert prepared(Rebuilding, rows=ROWS[:1], **options)[2].completion.lengths.tolist() == [6]
    with pytest.raises(oc.UsageError, match="rows 1, 2, 3 share"):
        prepared(Rebuilding, **options)


def test_an_environment_from_a_file_or_a_plugin_can_give_the_whole_prompt(play, install, tmp_path):
    source = (
        "import objectives_core as oc\n"
        "class Quiz(oc.Environment):\n"
        "    def __init__(self, text): self.text = text\n"
        "    def reset(self): return 'Guess.'\n"
        "    def step(self, action): return '', float(self.text), True\n"
        "@oc.hookimpl\n"
        "def environments(): return [Quiz]\n"
    )
    install("quiz_plugin", source)
    (tmp_path / "quiz.py").write_text(source)
    for folder, name in (("plugin", "Quiz:3"), ("file", f"{tmp_path}/quiz.py:Quiz:3")):
        assert play("a", folder=folder, environment=name, data=[{"x": 1}])[0]["reward/Quiz"] == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment": Echo, "data": [{"prompt": "a"}]}, "Echo.reset takes `turns`"),
        ({"environment": Echo()}, "takes a class"),
        ({"environment": Script.generate}, "with no argument.*NAME:TEXT"),
        ({"environment": oc.Environment}, "needs a method step"),
        ({"environment": Echo, "objective": "sft"}, "sft does not sample"),
        ({"tool": [constant, constant], "reward": constant}, "Two tools"),
        ({"tool": constant}, "needs a reward"),
        ({"max_turns": 3}, "no effect without --environment"),
    ],
)
def test_mistakes_are_refused_before_weights_load(options, message, train, monkeypatch):
    monkeypatch.setattr("objectives_core.api.build_engine", None)
    with pytest.raises(oc.UsageError, match=message):
        train(**{"objective": "grpo", "data": ROWS} | options)
