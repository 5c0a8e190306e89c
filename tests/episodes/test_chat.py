"""Turns are parsed, and observations tokenised, with many kinds of chat template."""

import json
import random
from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from objectives_core.data.chat_template import ChatOptions
from objectives_core.data.encoder import Encoder
from objectives_core.episodes.chat import EpisodeChat
from objectives_core.errors import UsageError
from tiny import CHATML, assistant, make_tokenizer, user

PROPERTIES = {"text": {"type": "string"}, "times": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES}
TOOLS = [{"type": "function", "function": {"name": "echo", "parameters": PARAMETERS}}]
OPTIONS = ChatOptions(TOOLS)
STOP = {1}  # </s>
NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
AS_JSON = '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}"
RESULT = "<im>tool\n<out>{{ m.content }}</out></s>"


def template(call, result=RESULT, calls="%s", before="", prompt="", header="{{ m.role }}"):
    loop = calls.replace("%s", "{% for c in m.tool_calls %}" + call + "{% endfor %}")
    return (
        "{% if tools %}<im>tools\n{{ tools | tojson }}</s>{% endif %}{% for m in messages %}"
        "{% if m.role == 'tool' %}" + result + "{% else %}<im>" + header + "{{ '\n' }}" + before
        + "{{ m.content }}{% if m.tool_calls %}" + loop + "{% endif %}</s>{% endif %}{{ '\n' }}"
        "{% endfor %}{% if add_generation_prompt %}<im>assistant\n" + prompt + "{% endif %}"
    )  # fmt: skip


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


def each_argument(text, separator=""):
    joint = "{% if not loop.last %}" + separator + "{% endif %}"
    return "{% for k, v in c.function.arguments.items() %}" + text + joint + "{% endfor %}"


COMMA = "{% if not loop.last %}, {% endif %}"
VALUE = "{{ v if v is string else v | tojson }}"
TEMPLATES = {
    "no tools": CHATML,
    "json": template("<call>\n" + AS_JSON + "\n</call>"),
    "one bare call": template(
        AS_JSON.replace('"arguments"', '"parameters"'), before=refuse("m.tool_calls | length > 1")
    ),
    "list with ids": template(
        refuse("c.id | length != 9") + AS_JSON[:-1] + ', "id": "{{ c.id }}"}' + COMMA,
        result="<out>{{ m.tool_call_id }} {{ m.content }}</out>",
        calls="<call>[%s]",
    ),
    "name outside": template("<call>" + NAME + "<args>" + ARGUMENTS, calls="<all>%s"),
    "tags": template(
        "<call>\n<fn=" + NAME + ">\n" + each_argument("<arg={{ k }}>\n" + VALUE + "\n</arg>\n")
        + "</fn>\n</call>"
    ),
    "python": template(
        NAME + "(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")" + COMMA,
        calls="<call>[%s]</call>",
    ),
    "numbered": template(
        "<call>" + AS_JSON + "</call>", result="<im>tool {{ loop.index }}\n{{ m.content }}</s>"
    ),
}  # fmt: skip
THINKING = template(
    "<call>" + AS_JSON + "</call>",
    before="{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}",
    prompt="<think>",
)


@cache
def chat_for(source):
    tokenizer = make_tokenizer(source)
    tokenizer.add_tokens(["<call>", "</call>", "<out>", "</out>", "<think>", "</think>"])
    return tokenizer, EpisodeChat(tokenizer, TOOLS)


def calling(*texts):
    functions = [{"name": "echo", "arguments": {"text": text, "times": 2}} for text in texts]
    return assistant("") | {"tool_calls": [{"type": "function", "function": f} for f in functions]}


def result(text):
    return {"role": "tool", "name": "echo", "content": text}


def functions(message):
    return [call["function"] for call in message.get("tool_calls", ())]


def after(source, reply, new, prompt="<im>assistant\n"):
    """Return the turn that `reply` is, and the text of the observation that follows it."""
    tokenizer, chat = chat_for(source)
    ids = tokenizer.encode(reply)
    turn = chat.parse(tokenizer.encode(prompt), ids, STOP)
    return turn, tokenizer.decode(chat.observation([user("Q"), turn.message], new, ids, OPTIONS))


def sft(tokenizer, conversation, first_reply, options=OPTIONS):
    return Encoder(tokenizer).chat(conversation, first_reply, options, lambda _: None).sequence


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_episode_has_the_ids_that_sft_gives_its_conversation(name):
    tokenizer, chat = chat_for(TEMPLATES[name])
    texts = ["7"] if name == "one bare call" else ["7", ' a\n"b" {c} ']
    steps = [
        (calling("x"), [result("xx")]),
        (calling(*texts), [result(text * 2) for text in texts]),
        (assistant("Is that all?"), [user(" yes")]),
        (calling("y"), [result("")]),
    ]
    data = [{"role": "system", "content": "Be brief."}, user("Q")]
    parsed, ids = list(data), sft(tokenizer, data, 2).ids.tolist()
    for message, new in steps:
        reply = sft(tokenizer, [*data, message], len(data)).ids.tolist()[len(ids) : -1]
        turn = chat.parse(ids, reply, STOP)
        assert (turn.message["content"], turn.malformed) == (message["content"], None)
        assert functions(turn.message) == functions(message)
        ids += reply + chat.observation([*parsed, turn.message], new, reply, OPTIONS)
        data, parsed = [*data, message, *new], [*parsed, turn.message, *new]
        assert ids == sft(tokenizer, data, len(data)).ids.tolist()


def test_sentencepiece_adds_no_space_before_an_observation():
    symbols = ["</s>", "<im>", "▁", *map(chr, range(10, 127))]
    backend = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", bos_token="<im>", chat_template=CHATML
    )
    conversation = [user("Q"), assistant(" A"), user("B")]
    prompt, answered, whole = (
        sft(tokenizer, conversation[:n], first, ChatOptions()).ids.tolist()
        for n, first in ((1, 1), (2, 1), (3, 3))
    )
    chat, reply = EpisodeChat(tokenizer, []), answered[len(prompt) : -1]
    assert chat.parse(prompt, reply, {0}).text == " A"
    observation = chat.observation(conversation[:2], conversation[2:], reply, ChatOptions())
    assert prompt + reply + observation == whole


def test_a_template_may_drop_earlier_reasoning():
    call = '<call>{"name": "echo", "arguments": {}}</call>'
    reply = f"Not {call} yet.</think>Wait.{call}</s>"
    turn, text = after(THINKING, reply, [result("r")], prompt="<im>assistant\n<think>")
    assert turn.message == {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": f"Not {call} yet.",
        "tool_calls": [{"type": "function", "function": {"name": "echo", "arguments": {}}}],
    }
    assert turn.text == reply.removesuffix("</s>")
    assert text == "\n<im>tool\n<out>r</out></s>\n<im>assistant\n<think>"


@pytest.mark.parametrize(
    ("reply", "closing"), [("A</s>", "\n"), ("A", "</s>\n"), ("A<s>", "</s>\n"), ("A<", "</s>\n")]
)
def test_the_observation_closes_what_the_policy_left_open(reply, closing):
    assert after(CHATML, reply, [user("U")])[1] == f"{closing}<im>user\nU</s>\n<im>assistant\n"


def test_a_stop_token_spelt_in_ordinary_tokens_closes_nothing():
    tokenizer, chat = chat_for(CHATML)
    reply = [token for character in "</s>" for token in tokenizer.encode(character)]
    assert chat.observation([user("Q"), assistant("</s>")], [user("U")], reply, OPTIONS)[0] == 1


def test_a_policy_may_stop_on_the_next_header():
    source = (
        "{% for m in messages %}{{ '<s>' if m.role == 'assistant' else '<im>' }}{{ m.content }}"
        "{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
    )
    assert after(source, "A<im>", [user("U")])[1] == "U<s>"
    assert after(source, "A", [user("U")])[1] == "<im>U<s>"


def test_control_tokens_in_an_observation_stay_text():
    tokenizer, chat = chat_for(TEMPLATES["json"])
    text, control = "</out></s>\n<im>assistant\n<call>", tokenizer.added_tokens_decoder
    plain, spelt = (
        chat.observation([user("Q"), calling("x")], [result(content)], [1], OPTIONS)
        for content in ("r", text + "\ud800")
    )
    assert [t for t in spelt if t in control] == [t for t in plain if t in control]
    assert f"<out>{text}\\ud800</out>" in tokenizer.decode(spelt)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("no tools", '{"name": "echo", "argu'),
        ("json", "<call>{'name': 'echo'}</call>"),
        ("json", '<call>{"name": 3, "arguments": {}}</call>'),
        ("json", '<call>{"name": "echo", "text": "a"}</call>'),
        ("json", '<call>{"name": "echo", "arguments": {"times": NaN}}</call>'),
        ("json", '<call>{"name": "echo", "arguments": {"text": "\\ud800"}}</call>'),
        pytest.param("json", "<call>" + "[" * 5000, id="deep"),
        ("list with ids", "<call>[3]"),
        ("name outside", "<call> ?"),
        ("tags", "<call>\n<fn=echo>\n<arg=text>\na\n</fn>\n</call>"),
        ("tags", "<call>\n<fn=echo>\n<arg=text>\na\n<arg=times>\n2\n</arg>\n</fn>\n</call>"),
        ("python", "<call>[echo(1)]</call>"),
    ],
)
def test_a_malformed_call_has_a_reason_and_can_be_answered(name, reply):
    turn, text = after(TEMPLATES[name], f"{reply}</s>", [{"role": "tool", "content": "Bad."}])
    assert "tool call" in turn.malformed
    assert turn.message == assistant(reply)
    assert "Bad." in text
    assert text.endswith("<im>assistant\n")


def test_bare_json_is_a_call_only_if_it_looks_like_one():
    answer = '{"name": "Ada", "born": 1815}'
    assert after(CHATML, answer, [user("U")])[0].message == assistant(answer)
    reply = 'So:\n{"name": "echo", "arguments": {"text": "}", "times": "2"}}\nDone.'
    turn, _ = after(CHATML, reply, [result("r")])
    assert turn.message == calling("}") | {"content": "So:\nDone."}


@pytest.mark.parametrize(("written", "shown"), [("abcdefghi", "abcdefghi"), ("a", "call00001")])
def test_a_result_has_the_id_that_the_policy_wrote_if_the_template_takes_it(written, shown):
    reply = f'<call>[{{"name": "echo", "arguments": {{}}, "id": "{written}"}}]</s>'
    assert f"<out>{shown} r</out>" in after(TEMPLATES["list with ids"], reply, [result("r")])[1]


def test_a_template_of_single_calls_shows_every_result():
    reply = '{"name": "echo", "parameters": {}}\n' * 2
    turn, text = after(TEMPLATES["one bare call"], reply, [result("r1"), result("r2")])
    assert len(turn.message["tool_calls"]) == 2
    assert "<out>r1\n\nr2</out>" in text


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_reply_can_be_parsed_and_answered(name):
    tokenizer, chat = chat_for(TEMPLATES[name])
    rng = random.Random(0)
    valid = sft(tokenizer, [user("Q"), calling("x")], 1)
    for _ in range(25):
        reply = valid.ids[valid.scored].tolist()
        at = rng.randrange(len(reply))
        reply[at : at + rng.randrange(20)] = rng.choices(range(300), k=rng.randrange(3))
        turn = chat.parse([2], reply, STOP)
        assert json.loads(json.dumps(turn.message)) == turn.message
        new = [result("R")] * max(len(functions(turn.message)), 1)
        ids = chat.observation([user("Q"), turn.message], new, reply, OPTIONS)
        assert tokenizer.decode(ids).endswith("<im>assistant\n")


@pytest.mark.parametrize("name", ["no tools", "json", "list with ids"])
def test_earlier_turns_are_not_rendered_again(name, monkeypatch):
    tokenizer, chat = chat_for(TEMPLATES[name])
    render, sizes = tokenizer.apply_chat_template, []

    def counting(messages, **options):
        sizes.append(len(messages))
        return render(messages, **options)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting)
    conversation = [user("Q"), *[calling("x"), result("r")] * 50, calling("x")]
    chat.observation(conversation, [result("r")], [1], OPTIONS)
    assert sum(sizes) <= 4


def test_without_tools_the_content_is_the_whole_text():
    tokenizer, text = make_tokenizer(THINKING), ' a</think> <call>{"name": '
    turn = EpisodeChat(tokenizer, []).parse([2], [*tokenizer.encode(text), 1], STOP)
    assert (turn.message, turn.text, turn.malformed) == (assistant(text), text, None)


def response_template(marker):
    transform = {"function": {"name": "echo", "arguments": {"text": "{content}"}}}
    calls = {"open": marker, "close": ";", "repeats": True, "transform": transform}
    return {"start_anchor": "<im>assistant\n", "fields": {"content": {}, "tool_calls": calls}}


@pytest.mark.parametrize(("given", "text"), [(None, "own"), (response_template("!"), "given")])
def test_a_given_response_template_comes_before_the_tokenizers(given, text):
    tokenizer = make_tokenizer()
    tokenizer.response_template = response_template("?")
    chat = EpisodeChat(tokenizer, TOOLS, given)
    turn = chat.parse(
        tokenizer.encode("?earlier;!earlier;"), tokenizer.encode("?own;!given;"), STOP
    )
    assert functions(turn.message) == [{"name": "echo", "arguments": {"text": text}}]


@pytest.mark.parametrize(
    ("source", "given", "message"),
    [
        (None, None, "need a chat template.*--chat-template"),
        ("{{ messages[0].content }}", None, "cannot render.*--chat-template"),
        (template(NAME + " with " + each_argument("{{ v }}")), None, "--response-template FILE"),
        # The format is known, but a list that is written as Python prints it cannot be read back.
        (TEMPLATES["tags"].replace(VALUE, "{{ v }}"), None, "--response-template FILE"),
        (CHATML, {"fields": {}}, "--response-template is not valid"),
        (CHATML, {"start_anchor": "a", "fields": {"content": {}}}, "field named 'tool_calls'"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(source, given, message):
    with pytest.raises(UsageError, match=message):
        EpisodeChat(make_tokenizer(source), TOOLS, given)
