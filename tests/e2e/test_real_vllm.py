"""Train against a real `vllm serve`, started with the command that the sampler's error gives."""

import os
import shlex
import socket
import subprocess
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import objectives_core as oc
from objectives_core.testing.tiny import tiny_reward
from objectives_vllm import VLLMSampler
from tiny import PROMPTS, make_model
from vllm_audit import Audited

VLLM = os.environ.get("OBJECTIVES_TEST_VLLM")
FLAGS = "--dtype float32 --enforce-eager " + os.environ.get("OBJECTIVES_TEST_VLLM_FLAGS", "")
pytestmark = pytest.mark.skipif(not VLLM, reason="set OBJECTIVES_TEST_VLLM to a `vllm` executable")


@contextmanager
def serving(command, log):
    words = shlex.split(command)
    place = words.index("vllm")
    variables = dict(word.split("=") for word in words[:place]) | {"VLLM_NO_USAGE_STATS": "1"}
    arguments = [VLLM, *words[place + 1 :], *shlex.split(FLAGS)]
    with (
        log.open("a") as file,
        subprocess.Popen(arguments, env=os.environ | variables, stdout=file, stderr=file) as server,
    ):
        try:
            yield
        finally:
            server.terminate()


def check_stops(url, model, tokenizer):
    """The server honours seeds, stop ids and stop strings, and ignores its own EOS."""
    request = oc.SampleRequest(prompt=[40, 41, 42], max_new_tokens=24, seed=2**64 - 1)
    with closing(VLLMSampler(url)) as sampler:
        setup = {"model": model, "revision": None, "lora_rank": None, "tokenizer": tokenizer}
        sampler.start(oc.SamplerSetup(**setup, warn=print))
        sampler.update_weights(Path(model), 0)
        (free,) = sampler.generate([request])
        assert set(free.ids[:-1]) & set(range(110, 180))
        place = next(n for n in range(2, 24) if tokenizer.decode(free.ids[n]).isascii())
        text, token = tokenizer.decode(free.ids[place]), free.ids[place]
        stopping = [replace(request, stop=(text,)), replace(request, stop_ids=frozenset([token]))]
        for sample in sampler.generate(stopping):
            assert sample.ids == free.ids[: free.ids.index(token) + 1]
            assert sample.logprobs == pytest.approx(free.logprobs[: len(sample.ids)], abs=1e-4)
            assert (sample.finish_reason, free.finish_reason) == ("stop", "length")


class Runs:
    """GRPO on a small random Llama, with the server's command for LoRA and for full weights."""

    def __init__(self, train, tokenizer, folder, **changes):
        self.train, self.model, self.log = train, str(folder / "model"), folder / "server.log"
        network = make_model(hidden_size=128, head_dim=64, intermediate_size=256, **changes)
        network.generation_config.eos_token_id = [1, *range(110, 180)]
        network.save_pretrained(self.model)
        tokenizer.save_pretrained(self.model)
        with socket.socket() as unserved:
            unserved.bind(("127.0.0.1", 0))
            self.url, self.commands = f"http://127.0.0.1:{unserved.getsockname()[1]}", {}
            for lora in (True, False):
                with pytest.raises(oc.UsageError, match="vllm serve") as raised:
                    self.grpo("refused", lora=lora, wait=0)
                self.commands[lora] = str(raised.value).splitlines()[-1]

    def serving(self, lora):
        return serving(self.commands[lora], self.log)

    def grpo(self, folder, reward=tiny_reward, wait=900, **options):
        sampler = Audited(self.url, wait=wait, retries=20)
        options |= {"model": self.model, "data": PROMPTS, "steps": 4, "batch_size": 2}
        options |= {"set": {"num_generations": 4, "max_new_tokens": 8, "temperature": 0.8}}
        self.train("grpo", folder, sampler=sampler, reward=reward, learning_rate=1e-3, **options)
        print(f"{folder}: {sampler.gap:.1e} from the policy, {sampler.gap_to_base:.2f} from base")
        assert sampler.gap < 1e-3 < 0.1 < sampler.gap_to_base


def test_lora_full_weights_and_a_restart(train, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a-key-for-this-test")  # The server reads it too.
    runs = Runs(train, tokenizer, tmp_path)

    def restarting(completions, trainer_state):
        if trainer_state.global_step == 1:
            server.close()
            server.enter_context(runs.serving(lora=False))
        return tiny_reward(completions)

    with ExitStack() as server:
        server.enter_context(runs.serving(lora=True))
        runs.grpo("lora", lora=True)
        runs.grpo("lora-stale", lora=True, max_staleness=1)
        runs.grpo("full")
        with pytest.raises(oc.UsageError, match="replaced its base weights"):
            runs.grpo("refused", lora=True)
        runs.grpo("full-restarted", restarting)
        check_stops(runs.url, runs.model, tokenizer)


@pytest.mark.skipif(torch.cuda.is_available(), reason="concerns vLLM's CPU backend")
def test_a_tied_head_is_refused_on_a_cpu(train, tokenizer, tmp_path):
    runs = Runs(train, tokenizer, tmp_path, tie_word_embeddings=True)
    with runs.serving(lora=False), pytest.raises(oc.UsageError, match="tied to the embeddings"):
        runs.grpo("full")
