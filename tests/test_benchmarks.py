"""The benchmarks' arithmetic, and one small job run end to end. Nothing is timed."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from support import ROOT, start
from tiny import COMPLETIONS, PAIRS, make_model


@pytest.fixture(autouse=True)
def benchmarks_on_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def test_distinct_tokens_are_counted_once():
    from necessary import Counts

    sequences = [([1, 2, 3, 4, 5], [3, 4]), ([1, 2, 3, 6], [3]), ([1, 7], [1])]
    assert Counts.of(sequences, score_head=False) == Counts(4, 1 + 2 + 3 + 4, 3, 1 + 3 + 4)
    assert Counts.of(sequences, score_head=True) == Counts(7, 21, 3, 5 + 4 + 2)


def test_necessary_flops_are_just_under_the_engines():
    from necessary import Counts, forward_flops

    engine, batch = start("sft", make_model(num_hidden_layers=8), COMPLETIONS, lora=True)
    field = batch.completion
    positions = [row[:n].tolist() for row, n in zip(field.places, field.lengths, strict=True)]
    counts = Counts.of(list(zip(field.tolist(context=True), positions, strict=True)), False)
    weights, _, adapter = forward_flops(engine.policy.module.config, counts, 16, False)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        engine.policy.logprobs(field)
    measured = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    # The counter's hooks turn the fused ops off, so the last of the 8 layers runs on every token.
    unscored_fraction = (1 - counts.outputs / counts.tokens) / 8
    assert weights + adapter <= measured < (1 + unscored_fraction) * (weights + adapter)


def test_a_missed_target_and_a_different_loss_are_reported():
    from job import Job, Measurement
    from report import Report

    results = {
        "objectives": Measurement([9, 1, 2, 4], [1, 1, 1, 1], peak_bytes=2, grad_norms=[2]),
        "tuned": Measurement([1, 4, 3, 4], [1, 1, 1, 1], peak_bytes=1, grad_norms=[3]),
        "eager": Measurement([1, 9, 9, 9], [1, 1, float("nan"), 1], grad_norms=[2]),
        "defaults": Measurement(peak_bytes=10, stopped=True),
    }
    figures = Report(Job("dpo", "", "", timed_steps=3), results).figures()
    assert [str(figure) for figure in figures] == [
        "Speed over tuned TRL: 1.50 (1.00 to 4.00); at least 2.0: MISSED",
        "Peak memory, of TRL's defaults: under 0.20; at most 0.25: met",
        "Largest gap in loss: inf; at most 0.001: MISSED",
        "Largest relative gap in the gradient's norm: 0.50; at most 0.01: MISSED",
    ]


def test_a_job_matches_the_plain_implementation_and_is_charted(model_folder, tmp_path):
    from chart import chart
    from job import Job, Measurement
    from report import Report

    data, result = tmp_path / "pairs.jsonl", tmp_path / "result.json"
    data.write_text("".join(json.dumps(row) + "\n" for row in PAIRS * 2))
    options = ["--data", data, "--model", model_folder, "--json", result, "--steps", "2"]
    options += ["--batch-size", "3", "--sides", "objectives", "plain"]
    subprocess.run([sys.executable, ROOT / "benchmarks/compare.py", "dpo", *options], check=False)
    saved = json.loads(result.read_text())
    ours, plain = (saved["sides"][side]["losses"] for side in ("objectives", "plain"))
    assert len(set(ours)) == 3
    assert ours == pytest.approx(plain, abs=1e-5)

    fields = vars(Measurement())
    sides = {n: Measurement(**{k: side[k] for k in fields}) for n, side in saved["sides"].items()}
    svg = ElementTree.fromstring(chart([Report(Job(**saved["job"]), sides)]))
    assert "Speed over plain, float32" in svg.itertext()


def test_a_gpu_part_that_fails_or_hangs_loses_no_other(tmp_path, monkeypatch):
    import gpu

    def run_stand_in(arguments, env, log, seconds):
        part = next((argument for argument in arguments if argument in scripts), None)
        return run(["-c", scripts.get(part, "")], env, log, 2 if part == "dpo/kernels-on" else 60)

    report = "print('MEASURED', '{\"step_seconds\": [9, 9, 0.5]}')"
    scripts = {"dpo/objectives": "1 / 0", "grpo/objectives": report}
    scripts["dpo/kernels-on"] = "import time; time.sleep(600)"
    run = gpu.run
    monkeypatch.setattr(gpu, "run", run_stand_in)
    monkeypatch.setattr(gpu.signal, "signal", lambda *_: None)
    parts = ["dpo/objectives", "dpo/kernels-on", "grpo/objectives"]
    assert gpu.main(["--rehearse", "--output", str(tmp_path), "--parts", *parts]) == 1
    results = json.loads((tmp_path / "results.json").read_text())
    assert [results[part]["status"] for part in parts] == ["failed", "out of time", "ok"]
    assert "0.5 s a step" in (tmp_path / "summary.md").read_text()
    assert "ZeroDivisionError" in (tmp_path / "logs.txt").read_text()


def test_a_gpu_job_is_held_against_the_fastest_whole_run_of_trl():
    from gpu import figures

    ours = {"step_seconds": [9, 9, 1, 2], "necessary_flops": [0, 0, 6e12, 12e12]}
    results = {
        "dpo-8b/objectives": ours | {"product_rate": 1e13},
        "dpo-8b/trl": {"step_seconds": [1, 1, 4, 8], "loss": []},
        "dpo-8b/trl-liger": {"step_seconds": [9, 9, 1, 4], "loss": []},
        "dpo/trl": {"step_seconds": [1, 1, 1, 1], "loss": []},
    }
    assert [str(figure) for figure in figures("dpo-8b/objectives", results)] == [
        "speed over dpo-8b/trl-liger: 1.50 (1.00 to 2.00); at least 2: MISSED",
        "necessary work, as a share of 10 TFLOP/s: 0.60 (0.60 to 0.60); at least 0.5: met",
    ]
    del results["dpo-8b/trl-liger"]["loss"]
    assert figures("dpo-8b/objectives", results)[0].value == 4


def test_the_memory_benchmarks_pairs_have_the_stated_length(tmp_path):
    from memory import parse, write_pairs
    from random_model import write_checkpoint

    model = write_checkpoint("tiny", tmp_path / "model")
    arguments = parse(["bf16", "--model", model, "--tokens", "42", "--prompt-share", "0.25"])
    pairs = write_pairs(arguments, 2, tmp_path / "pairs.jsonl")
    _, batch = start("dpo-sigmoid", model, pairs, tokenizer=model)
    for field in (batch.chosen, batch.rejected):
        assert [len(ids) for ids in field.tolist(context=True)] == [42, 42]
        assert field.lengths.tolist() == [32, 32]


def test_the_simulation_counts_the_memory_that_real_arithmetic_takes():
    import simulate

    case = simulate.Case("tiny", gpus=2, lora=False, parallel="fsdp", checkpointing="off")
    simulated, real = (simulate.in_new_process(case, arithmetic=flag) for flag in (False, True))
    assert simulated["peak"] == pytest.approx(real["peak"], rel=0.01)
    # Half of each weight: in float32 with AdamW's two moments, and in bf16 for the reference.
    weights = 2 * 512 * 64 + 2 * 64 * (3 * 64 + 3 * 128)
    assert simulated["held"] == pytest.approx(weights / 2 * (12 + 2), rel=0.1)
