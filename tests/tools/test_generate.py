"""`generate`: decoding from a finished run, in Python and on the command line."""

import json
import re

import pytest
from click.testing import CliRunner

import objectives_core as oc
from objectives_core.cli.main import cli
from support import (
    greedy_decode,
)
from tiny import CHATML, COMPLETIONS, make_tokenizer, user


def test_generate_uses_the_chat_template_only_if_the_run_did(model_folder, tmp_path):
    def expected(model, text):
        return tokenizer.decode(greedy_decode(model, tokenizer.encode(text), 5))

    tokenizer, options = make_tokenizer(), {"prompt": "Hi", "max_new_tokens": 5}
    rows = [{"prompt": "Hi", "completion": " there, you"}]
    run = oc.train(
        "sft", model=model_folder, data=rows, output=tmp_path, steps=30, learning_rate=1e-2
    )
    as_chat = expected(run.model, "<im>user\nHi</s>\n<im>assistant\n")
    assert oc.generate(model=run.output, **options) == " ther" != as_chat
    assert oc.generate(model=run.output, chat="on", **options) == as_chat
    assert oc.generate(model=run.output, prompt=[user("Hi")], max_new_tokens=5) == as_chat
    result = CliRunner().invoke(cli, ["generate", "--model", str(tmp_path), "--prompt", "Hi"])
    assert (result.exit_code, result.stdout) == (0, " there, you\n")

    # Older run folders record neither of these keys.
    record = json.loads((tmp_path / "run.json").read_text())
    del record["chosen"]["chat"], record["objective"]["has_sampler"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert oc.generate(model=run.output, **options) == as_chat


def test_generate_asks_for_an_objective_whose_sampler_is_not_installed(model_folder, tmp_path):
    class Echo(type(oc.get("sft"))):
        name = "echo"

        def generate(self, prompts, policy, *, max_new_tokens, temperature):
            return prompts.followed_by(prompts)

    run = oc.train(Echo(), model=model_folder, data=COMPLETIONS, output=tmp_path, steps=1)
    with pytest.raises(oc.UsageError, match="sampler of 'echo', which is not installed"):
        oc.generate(model=run.output, prompt="Hi")
    assert oc.generate(model=run.output, prompt="Hi", objective=Echo()) == "Hi"


def test_generate_prompts_a_run_as_it_was_trained(model_folder, tmp_path):
    template = "{{ raise_exception(mood + messages[0].content) if messages[-1].content == '?' }}"
    settings = {"system_prompt": "S", "chat_template_option": {"mood": "!"}, "steps": 1}
    data = [{"prompt": "Q", "completion": "A"}]
    oc.train(
        "sft",
        model=model_folder,
        data=data,
        output=tmp_path,
        chat_template=template + CHATML,
        **settings,
    )
    for changes, seen in (
        ({}, "!S"),
        ({"system_prompt": "T"}, "!T"),
        ({"system_prompt": ""}, "!?"),
    ):
        with pytest.raises(oc.UsageError, match=re.escape(seen)):
            oc.generate(model=tmp_path, prompt="?", **changes)


def test_a_checkpoint_is_told_from_a_model(tmp_path):
    (tmp_path / "checkpoint.json").write_text("{}")
    with pytest.raises(oc.UsageError, match=r"holds no model yet\. Finish it with --resume"):
        oc.generate(model=tmp_path, prompt="a")


def test_a_reply_that_ends_on_a_stop_string_was_not_cut(model_folder, capsys):
    options = {"model": model_folder, "prompt": "Hi", "max_new_tokens": 5}
    whole = oc.generate(**options)
    assert "was cut" in capsys.readouterr().err
    assert len(oc.generate(**options, stop=whole[0])) < len(whole)
    assert "was cut" not in capsys.readouterr().err
