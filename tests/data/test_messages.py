"""Messages as people write them, and the settings that shape a conversation."""

import json

import pytest

import objectives_core as oc
from objectives_core import Demonstrations, Pairs
from objectives_core.cli.preview import build_preview
from objectives_core.data.messages import text_or_conversation
from support import marked, read
from tiny import CHATML, assistant, make_tokenizer, user

PROMPT = "<im>user\nQ</s>\n<im>assistant\n"
FUNCTION = {"name": "f", "arguments": {"x": 1}}
CALL = {"type": "function", "function": FUNCTION}
CALLING, RESULT = assistant("A") | {"tool_calls": [CALL]}, {"role": "tool", "content": "2"}
THINKING = assistant("A") | {"reasoning_content": "Hm"}


def demonstration(messages, template=CHATML):
    batch, report = read(Demonstrations, [{"messages": messages}], make_tokenizer(template))
    return marked(batch.completion)[0], " ".join(report.lines())


@pytest.mark.parametrize(
    ("given", "standard"),
    [
        ([assistant("A") | {"reasoning": "Hm", "thinking": "Hm", "refusal": None}], [THINKING]),
        ([assistant([{"type": "reasoning", "value": "Hm"}, {"value": "A"}])], [THINKING]),
        ([assistant([{"type": "thinking", "thinking": [{"text": "Hm"}]}, "A"])], [THINKING]),
        (
            [{"role": "model", "parts": [{"text": "Hm", "thought": True}, {"text": "A"}]}],
            [THINKING],
        ),
        ([assistant(None) | {"refusal": "No"}], [assistant("No")]),
        ([{"role": "ipython", "content": {"a": 1}}], [{"role": "tool", "content": '{"a": 1}'}]),
        (
            [assistant("A"), *[{"role": "tool_call", "content": json.dumps(FUNCTION)}] * 2],
            [CALLING | {"tool_calls": [CALL, CALL]}],
        ),
        (
            [
                assistant(["A", {"type": "tool_use", "name": "f", "input": {"x": 1}}]),
                user([{"type": "tool_result", "content": [{"type": "text", "text": "2"}]}]),
            ],
            [CALLING, RESULT],
        ),
        (
            [CALLING | {"tool_responses": [{"response": 2}]}],
            [CALLING | {"content": ""}, RESULT, assistant("A")],
        ),
        (
            [assistant("A") | {"tool_calls": [FUNCTION | {"arguments": json.dumps('{"x": 1}')}]}],
            [CALLING],
        ),
    ],
)
def test_other_shapes_equal_the_standard_one(given, standard):
    assert text_or_conversation(given, "messages") == standard
    assert text_or_conversation(standard, "messages") == standard


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (assistant([{"type": "audio", "text": "a.wav"}]), "part of type 'audio'"),
        (assistant([{"type": "text"}]), "must be text"),
        (assistant("A") | {"weight": 0.5}, "either scored or not"),
    ],
)
def test_what_cannot_be_read_is_refused(message, error):
    with pytest.raises(oc.UsageError, match=f"row 1.*message 2.*{error}"):
        demonstration([user("Q"), message])


@pytest.mark.parametrize(
    "off", [{"weight": 0}, {"loss_weight": 0.0}, {"loss": False}, {"masked": True}]
)
def test_a_turn_of_weight_0_is_context(off):
    chat = [user("Q") | off, assistant("A") | off, user("Q"), assistant("B") | {"weight": 1}]
    assert demonstration(chat) == (f"{PROMPT}A</s>\n{PROMPT}[B</s>\n]", "")
    _, report = read(Demonstrations, [{"messages": chat[:2]}, {"messages": chat}])
    assert report.counts()["dropped"] == 1


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{ m.reasoning }}|{{ m.content }}", "Hm|A"),
        ("{{ m.content }}{# It knows of </think>. #}", "<think>\nHm\n</think>\n\nA"),
        (
            "{% for p in ([{'text': m.content}] if m.content is string else m.content) %}"
            "{{ p.thinking }}{{ p.text }}|{% endfor %}",
            "Hm|A|",
        ),
    ],
)
def test_reasoning_goes_where_the_template_puts_it(content, expected):
    text, said = demonstration([user("Q"), THINKING], CHATML.replace("{{ m.content }}", content))
    assert (text.partition("[")[2], said) == (f"{expected}</s>\n]", "")


@pytest.mark.parametrize(
    ("message", "remark"),
    [
        (THINKING, "leaves out"),
        (user("Q") | {"name": "Ann"}, "key 'name' in a message of the user"),
        (user("Q") | {"train": True}, "key 'train'"),
        (assistant("A") | {"value": "B"}, "key 'value'"),
        (user([{"type": "text", "text": "Q", "lang": "en"}]), "key 'content.lang'"),
        (assistant("End with </s>."), "</s> inside a message"),
        (CALLING | {"tool_calls": [FUNCTION | {"arguments": "[1]"}]}, "not an object"),
    ],
)
def test_what_is_not_trained_on_as_written_is_reported(message, remark):
    assert remark in demonstration([user("Q"), message, assistant("A")])[1]


def test_a_key_that_the_template_reads_is_not_reported():
    chat = [user("Q") | {"name": "Ann"}, assistant("A")]
    text, said = demonstration(
        chat, CHATML.replace("{{ m.content }}", "{{ m.name }}{{ m.content }}")
    )
    assert ("AnnQ" in text, said) == (True, "")


def test_a_prefill_is_continued():
    prompt = [user("Q"), assistant("It is ")]
    assert marked(read(oc.get("grpo").schema, [{"prompt": prompt}])[0].prompt) == [
        f"[{PROMPT}It is ]"
    ]
    batch, report = read(Pairs, [{"prompt": prompt, "chosen": [assistant("A")], "rejected": "B"}])
    assert marked(batch.chosen) + marked(batch.rejected) == [
        f"{PROMPT}It is [A</s>\n]",
        f"{PROMPT}It is [B</s>\n]",
    ]
    assert "the reply continues" in report.lines()[0]


def test_a_conversation_that_ends_with_one_of_the_replies_is_no_prefill():
    row = {"messages": [user("Q"), assistant("A")], "chosen": "A", "rejected": "B"}
    assert marked(read(Pairs, [row])[0].rejected) == [f"{PROMPT}[B</s>\n]"]


TEXT, CHAT = {"prompt": "Q", "completion": "A"}, {"messages": [user("Q"), assistant("A")]}
SYSTEM = "<im>system\nS</s>\n"


@pytest.mark.parametrize(
    ("row", "settings", "expected", "remark"),
    [
        (TEXT, {}, "Q[A</s>]", "--chat on"),
        (TEXT, {"chat": "on"}, f"{PROMPT}[A</s>\n]", ""),
        (TEXT, {"system_prompt": "S"}, f"{SYSTEM}{PROMPT}[A</s>\n]", ""),
        ({"text": "QA"}, {"system_prompt": "S"}, "Q[A</s>]", "no prompt"),
        (CHAT | {"system": "S"}, {"system_prompt": "T"}, f"{SYSTEM}{PROMPT}[A</s>\n]", "their own"),
        (CHAT, {"chat_template_option": ["mood=!"]}, f"!{PROMPT}[A</s>\n]", ""),
        (CHAT, {"chat_template_option": ["mod=!"]}, f"{PROMPT}[A</s>\n]", "never reads"),
        (CHAT, {"train_on": "completions"}, f"<im>[{PROMPT[4:]}A</s>\n]", ""),
        (TEXT, {"train_on": "completions", "chat": "on"}, f"{PROMPT}[A</s>\n]", ""),
        (TEXT | {"prompt": "PQ"}, {"train_on": "all"}, "P[QA</s>]", "--chat on"),
        (
            {"messages": [user("Q"), assistant("A") | {"weight": 0}, user("R")]},
            {"train_on": "all"},
            f"<im>[{PROMPT[4:]}]A</s>\n[<im>user\nR</s>\n]",
            "",
        ),
    ],
)
def test_chat_settings(row, settings, expected, remark, model_folder, capsys):
    settings |= {"model": model_folder, "data": [row], "chat_template": "{{ mood }}" + CHATML}
    spans = build_preview("sft", settings, 1)["rows"][0]["fields"]["completion"]["spans"]
    assert "".join(f"[{s['text']}]" if s["scored"] else s["text"] for s in spans) == expected
    said = capsys.readouterr().err
    assert remark in said if remark else "1 of 1 rows" not in said


def test_train_on_is_refused_for_pairs(model_folder):
    settings = {
        "model": model_folder,
        "data": [{"chosen": "a", "rejected": "b"}],
        "train_on": "all",
    }
    with pytest.raises(oc.UsageError, match="--train-on all is for"):
        build_preview("dpo-sigmoid", settings, 1)
