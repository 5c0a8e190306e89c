"""`--sampler vllm:URL`, against the stand-in server."""

import math
import shlex
import shutil
import socket
import threading
import traceback
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

import objectives_core as oc
from objectives_core.testing.tiny import tiny_reward
from objectives_core.training.trainer import Trainer
from objectives_vllm import VLLMSampler
from support import metric_values
from tiny import PROMPTS, make_model, make_tokenizer, nudged, user
from vllm_audit import Audited, logprobs
from vllm_server import Refusal, serving

COMPLETE = "/v1/completions"
REQUEST = oc.SampleRequest(prompt=[40, 41, 42], max_new_tokens=6, seed=2**64 - 1)
REQUESTS = [replace(REQUEST, seed=seed) for seed in range(4)]
both_kinds = pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])


def small_model(**changes):
    return make_model(num_hidden_layers=1, tie_word_embeddings=True, **changes)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    small_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def server(model_folder):
    with serving(model_folder) as server:
        yield server


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder of other weights, and the model."""
    folder, model = tmp_path_factory.mktemp("tuned"), nudged(small_model())
    model.save_pretrained(folder)
    return folder, model


@pytest.fixture
def connect(server, model_folder, tokenizer, tuned):
    """Start a sampler on the tuned weights, without a run."""

    @contextmanager
    def connected(url=server.url, lora_rank=None, model=model_folder, **options):
        sampler, warnings = VLLMSampler(url, **{"backoff": 0} | options), []
        setup = {"model": model, "revision": None, "lora_rank": lora_rank, "tokenizer": tokenizer}
        with closing(sampler):
            sampler.start(oc.SamplerSetup(**setup, warn=warnings.append))
            sampler.update_weights(tuned[0], 0)
            sampler.warnings = warnings
            yield sampler

    return connected


@pytest.fixture
def grpo(train, server):
    def run(sampler=None, **options):
        defaults = {"data": PROMPTS[:4], "reward": tiny_reward, "steps": 3, "batch_size": 2}
        defaults |= {"kernels": "off"}
        defaults |= {"set": {"num_generations": 2, "max_new_tokens": 4, "temperature": 0.8}}
        if sampler is None:
            sampler, defaults["sampler_option"] = f"vllm:{server.url}", {"backoff": 0}
        return train("grpo", sampler=sampler, quiet=True, **defaults | options)

    return run


def once(server, when, act):
    """Call `act` before the first request whose path and body satisfy `when`."""
    pending = [act]

    def before(path, body):
        with server.lock:
            act = pending.pop() if pending and when(path, body) else None
        if act:
            act()

    server.before = before


def refuse(status, message=""):
    raise Refusal(status, message)


def assert_drawn_from(model, requests, samples):
    for request, sample in zip(requests, samples, strict=True):
        expected = logprobs(model, request, sample.ids).tolist()
        assert sample.logprobs == pytest.approx(expected, abs=1e-4)


@both_kinds
def test_each_step_samples_from_its_weights_through_a_restart(lora, grpo, server, tmp_path):
    server.is_busy, held = True, []  # Only the salt keeps old prefixes from being used.
    once(server, lambda _, body: "step-2" in body.get("cache_salt", ""), server.restart)

    def reward(completions):
        held.append(list(server.adapters))
        return tiny_reward(completions)

    sampler = Audited(server.url, backoff=0)
    grpo(sampler, lora=lora, reward=reward, steps=4)
    assert sampler.versions == [0, 1, 2, 3]
    assert sampler.gap < 1e-4 < 0.1 < sampler.gap_to_base
    assert len({body["cache_salt"] for body in server.bodies()}) == 5
    assert [len(names) for names in held] == [int(lora)] * 4
    assert not server.adapters
    assert not list((tmp_path / "run").glob("sampler-*"))


def test_an_episodes_turns_extend_its_prompt(grpo, server, tokenizer):
    class Twice(oc.Environment):
        turns = 0

        def step(self, action):
            self.turns += 1
            return "Again.", tiny_reward([action])[0], self.turns == 2

    sampler = Audited(server.url)
    options = {"data": [{"prompt": [user("Hi")]}], "batch_size": 1, "steps": 2, "lora": True}
    options |= {"set": {"num_generations": 2, "max_new_tokens": 60}, "stop": list("aeio")}
    run = grpo(sampler, environment=Twice, reward=[], **options)
    prompts = [body["prompt"] for body in server.bodies()]
    later = [prompt for prompt in prompts if "Again." in tokenizer.decode(prompt)]
    assert later
    assert all(prompt[: len(prompts[0])] == prompts[0] for prompt in later)
    assert sampler.gap < 1e-4 < metric_values(run, "grad_norm")[0]


def test_another_model_stops_the_run_with_the_command(grpo, server, model_folder):
    server.base = small_model(seed=5)
    with pytest.raises(oc.TrainingError, match="another model") as raised:
        grpo(lora=True)
    assert str(raised.value).splitlines()[-1].strip() == (
        f"VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve {model_folder} "
        f"--host 127.0.0.1 --port {server.server_port} --logprobs-mode processed_logprobs "
        "--generation-config vllm --enable-lora --max-lora-rank 16"
    )
    assert not server.adapters


def test_raw_logprobs_stop_the_run_though_the_server_hides_its_settings(grpo, server):
    server.dev_mode, server.logprobs_mode = False, "raw_logprobs"
    with pytest.raises(oc.TrainingError, match="before the temperature"):
        grpo(lora=True)


@both_kinds
def test_stale_weights_stop_the_run(lora, grpo, server):
    server.ignores_weights = True
    with pytest.raises(oc.TrainingError, match="has not taken the new weights"):
        grpo(lora=lora, learning_rate=1e-4)


def test_a_server_that_stays_down_leaves_a_checkpoint_to_resume(grpo, server):
    def reward(completions, trainer_state):
        server.is_down = is_failing and trainer_state.global_step == 1
        return tiny_reward(completions)

    is_failing = True
    with pytest.raises(oc.TrainingError, match=r"Gave up .* after 8 retries"):
        grpo(reward=reward)
    is_failing = server.is_down = False
    server.restart()
    server.log.clear()
    assert metric_values(grpo(reward=reward, resume=True), "step") == [1, 2, 3]
    (label,) = server.bodies("/update_weight_version")
    assert "step-2" in label["new_version"]


def test_with_staleness_the_next_batch_is_sampled_during_the_update(grpo, server, monkeypatch):
    """The second batch's requests and the first update can only pass the barrier together."""
    barrier, count_step, rewarded = threading.Barrier(2, timeout=60), Trainer.count_step, []
    is_next_batch = lambda path, _: path == COMPLETE and rewarded  # noqa: E731
    once(server, is_next_batch, barrier.wait)

    def counting(trainer, *arguments):
        if trainer.state.step == 0:
            barrier.wait()
        return count_step(trainer, *arguments)

    def reward(completions):
        rewarded.append(True)
        return tiny_reward(completions)

    monkeypatch.setattr(Trainer, "count_step", counting)
    grpo(lora=True, reward=reward, max_staleness=1)
    steps = [body["model"].split("-")[2] for body in server.bodies() if body["max_tokens"] == 4]
    assert steps == ["0"] * 8 + ["1"] * 4


def test_a_key_reaches_the_server_and_nothing_else(grpo, server, monkeypatch, tmp_path, capfd):
    key = server.api_key = "sesame"
    with pytest.raises(oc.UsageError, match="set VLLM_API_KEY"):
        grpo()
    monkeypatch.setenv("VLLM_API_KEY", f"{key}\n")

    def echo(path, body):
        if "step-1" in body.get("cache_salt", ""):
            refuse(503, f"The gateway lost the request with {key}")

    server.before = echo
    with pytest.raises(oc.TrainingError, match="request with <hidden>") as raised:
        grpo(lora=True)
    assert key not in "".join([*traceback.format_exception(raised.value), *capfd.readouterr()])
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert files
    assert not any(key.encode() in file.read_bytes() for file in files)


@pytest.mark.parametrize(
    ("settings", "rank", "message"),
    [
        ({"dev_mode": False}, None, "not in dev mode"),
        ({"logprobs_mode": "raw_logprobs"}, None, "mode is raw_logprobs"),
        ({"device": "cpu"}, None, "tied to the embeddings"),
        ({"max_lora_rank": None}, 8, "no --enable-lora"),
        ({"runtime_lora": False}, 8, "does not load adapters"),
        ({"weight_version": "objectives-step-9-ab"}, 8, "replaced its base weights"),
        ({}, 20, r"(?s)below the adapter's 20.*--max-lora-rank 32"),
        ({}, 600, "up to rank 512"),
    ],
)
def test_a_wrong_setting_is_refused_at_the_start(settings, rank, message, connect, server):
    vars(server).update(settings)
    with pytest.raises(oc.UsageError, match=message), connect(lora_rank=rank):
        pass


def test_another_tokenizer_is_refused_with_a_quoted_command(connect, server):
    server.tokenizer = type(server.tokenizer)(tokenizer_object=make_tokenizer().backend_tokenizer)
    server.tokenizer.backend_tokenizer.decoder = None
    model = "my models/it's"
    with pytest.raises(oc.UsageError, match="another tokenizer") as raised, connect(model=model):
        pass
    assert shlex.split(str(raised.value).splitlines()[-1])[1:4] == ["vllm", "serve", model]


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("", {}),
        ("127.0.0.1:8000", {}),
        ("http://me:sesame@127.0.0.1:8000", {}),
        ("http://127.0.0.1:8000?key=sesame", {}),
        ("http://127.0.0.1:8000", {"api_key": "sesame"}),
        ("http://127.0.0.1:8000", {"timeout": math.nan}),
    ],
)
def test_a_bad_address_or_option_is_refused_and_not_repeated(url, options):
    with pytest.raises(oc.UsageError, match=r"server's address|options of vllm") as raised:
        VLLMSampler(url, **options)
    assert "sesame" not in str(raised.value)


def test_the_start_waits_for_a_server_only_if_told_to(connect, server):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unserved.getsockname()[1]}"
        with pytest.raises(oc.UsageError, match=r"(?s)wait=SECONDS.*vllm serve"), connect(url):
            pass
    once(server, lambda *_: True, lambda: refuse(None))
    with connect(f"{server.url}/v1/", wait=60) as sampler:
        assert len(sampler.generate([REQUEST])) == 1


def test_a_folder_that_the_server_cannot_read_is_not_retried(connect, server):
    with pytest.raises(oc.TrainingError, match="--sampler-folder"), connect(lora_rank=8):
        pass
    assert len(server.bodies("/v1/load_lora_adapter")) == 1


def test_a_completion_ends_only_as_its_request_says(connect, server, tokenizer, tuned):
    with connect() as sampler:
        (free,) = sampler.generate([REQUEST])
        server.generation_config = {"temperature": 0.1, "top_k": 2, "repetition_penalty": 9.0}
        server.tokenizer.eos_token = tokenizer.convert_ids_to_tokens(free.ids[0])
        place = next(n for n, token in enumerate(free.ids) if tokenizer.decode(token).isascii())
        by_text = replace(REQUEST, stop=(tokenizer.decode(free.ids[place]),))
        requests = [REQUEST, by_text, replace(REQUEST, stop_ids=frozenset(free.ids[-1:]))]
        samples = sampler.generate(requests)
        assert [sample.ids for sample in samples] == [free.ids, free.ids[: place + 1], free.ids]
        assert [sample.finish_reason for sample in samples] == ["length", "stop", "stop"]
        assert_drawn_from(tuned[1], requests, samples)
        with pytest.raises(oc.TrainingError, match="VLLM_MAX_STOP_STRINGS=5"):
            sampler.generate([replace(REQUEST, stop=tuple("abcde"))])
        server.generation_config = {"max_new_tokens": 2}
        with pytest.raises(oc.TrainingError, match=r"2 of 6 .* --generation-config vllm"):
            sampler.generate([REQUEST])


def test_each_cut_of_the_tail_reaches_the_server(connect):
    cuts = [{"temperature": 0}, {"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {}]
    with connect() as sampler:
        greedy, *cut, free = sampler.generate([replace(REQUEST, **cut) for cut in cuts])
    assert greedy.logprobs is None
    assert [sample.ids for sample in cut] == [greedy.ids] * 3
    assert free.ids != greedy.ids


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_new_tokens": 254}, "make 257, but the vLLM server takes only 256"),
        ({"images": (object(),)}, "cannot send images"),
        ({"temperature": 0.001}, "at least 0.01"),
    ],
)
def test_what_the_server_cannot_do_is_refused_before_any_request(change, message, connect, server):
    with connect() as sampler, pytest.raises((oc.UsageError, oc.TrainingError), match=message):
        sampler.generate([REQUEST, replace(REQUEST, **change)])
    assert not server.bodies()


def test_requests_run_together_up_to_the_bound(connect, server):
    barrier, threads = threading.Barrier(2, timeout=60), set()
    server.before = lambda path, _: path == COMPLETE and barrier.wait()
    with connect(concurrency=2) as sampler:
        ask = sampler._client.ask
        sampler._client.ask = lambda *args: threads.add(threading.get_ident()) or ask(*args)
        assert len({tuple(sample.ids) for sample in sampler.generate(REQUESTS)}) == 4
    assert len(threads - {threading.get_ident()}) == 2


@pytest.mark.parametrize("status", [None, 429, 500])
def test_only_the_failed_request_is_repeated(status, connect, server, tuned):
    once(server, lambda _, body: body.get("seed") == 1, lambda: refuse(status))
    with connect() as sampler:
        assert_drawn_from(tuned[1], REQUESTS, sampler.generate(REQUESTS))
    assert sorted(body["seed"] for body in server.bodies()) == [0, 1, 1, 2, 3]
    assert len(server.bodies("/collective_rpc")) == len(sampler.warnings) == 1


def test_a_server_that_hangs_times_out(connect, server):
    released = threading.Event()
    with connect(retries=0, concurrency=1) as sampler:
        server.before = lambda path, _: path == COMPLETE and released.wait(60) and refuse(None)
        ask, client = sampler._client.ask, sampler._client

        def impatient(path, body=None):
            client._timeout = 0.05 if path == COMPLETE else 60
            return ask(path, body)

        client.ask = impatient
        with pytest.raises(oc.TrainingError, match=r"no answer in 0\.05 s"):
            sampler.generate(REQUESTS)
    released.set()
    assert len(server.bodies()) <= 1


@pytest.mark.parametrize("request_number", range(10))
def test_a_silent_restart_before_any_request_gives_no_base_sample(
    request_number, connect, server, tuned
):
    with connect(concurrency=1) as sampler:
        server.log.clear()
        once(server, lambda *_: len(server.log) > request_number, server.restart)
        sampler.update_weights(tuned[0], 1)
        assert_drawn_from(tuned[1], REQUESTS, sampler.generate(REQUESTS))
    assert len(server.log) > request_number


def test_a_server_that_changes_under_the_run_stops_it(connect, server, model_folder, tmp_path):
    with connect() as first, connect() as second:
        with pytest.raises(oc.TrainingError, match="Another client"):
            first.generate([REQUEST])
        server.model_path = shutil.copytree(model_folder, str(tmp_path / "other"))
        server.restart()
        with pytest.raises(oc.TrainingError, match="restarted with the model"):
            second.generate([REQUEST])
