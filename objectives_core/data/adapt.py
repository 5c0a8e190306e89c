"""Rewrite the roles, tool calls and tools that a chat template would drop or refuse."""

from collections import deque
from collections.abc import Mapping
from itertools import count, groupby

from objectives_core.data.chat_template import ChatOptions, ChatTemplate
from objectives_core.data.messages import (
    IMAGES,
    RESULT_LINKS,
    TURN_WEIGHT,
    Conversation,
    Message,
    calls_as_text,
    to_json,
)
from objectives_core.data.report import RowWarning, Warn

_SYSTEM_AS_USER = "with the system message put in the user's turn, as the chat template has none"
_CALLS_IN_TURN = "with parallel tool calls made one by one, as the chat template takes one a turn"
_RESULTS_IN_ORDER = "with tool results put in their calls' order, as the chat template has no ids"


def adapt(
    template: ChatTemplate, conversation: Conversation, options: ChatOptions, warn: Warn
) -> tuple[Conversation, ChatOptions]:
    roles = {message["role"] for message in conversation}
    calls = [message["tool_calls"] for message in conversation if "tool_calls" in message]
    if not all(isinstance(c["function"]["arguments"], Mapping) for turn in calls for c in turn):
        warn("with a tool call whose 'arguments' are not an object")
    if "developer" in roles and not template.shows_developer:
        conversation = [
            m | {"role": "system"} if m["role"] == "developer" else m for m in conversation
        ]
    if any(len(turn) > 1 for turn in calls) and not template.shows_parallel_call_ids:
        if (ordered := _results_in_call_order(conversation)) != conversation:
            warn(_RESULTS_IN_ORDER)
        conversation = ordered
    if calls and template.shows_calls:
        if not template.shows_calls_without_ids:
            conversation = _with_call_ids(conversation)
        if max(map(len, calls)) > 1 and not template.shows_parallel_calls:
            warn(_CALLS_IN_TURN)
            conversation = _one_call_a_turn(conversation)
    elif calls:
        warn(RowWarning.TOOLS_AS_TEXT)
        conversation = [calls_as_text(message) for message in conversation]
    if "tool" in roles and not (template.shows_calls or template.shows_bare_results):
        conversation = _as_user(conversation, "tool", join=not template.shows_two_user_turns)
    if options.tools and not template.shows_tools:
        warn(RowWarning.TOOLS_AS_TEXT)
        conversation = _with_tools_listed(conversation, options)
        options = ChatOptions(None, options.template_kwargs)
    if conversation[0]["role"] == "system" and template.source and not template.shows_system:
        warn(_SYSTEM_AS_USER)
        conversation = _as_user(conversation, "system", join=True)
    return conversation, options


def _as_user(conversation: Conversation, role: str, *, join: bool) -> Conversation:
    """Give this role's messages to the user. `join` makes one turn of neighbours."""
    result: Conversation = []
    texts: list[list[str]] = []
    for index, message in enumerate(conversation):
        if message["role"] == "tool" == role:
            message = {key: value for key, value in message.items() if key not in RESULT_LINKS}
        pair = {message["role"], conversation[index - 1]["role"]}
        if join and index and role in pair and pair <= {role, "user"}:
            images = result[-1].get(IMAGES, ()) + message.get(IMAGES, ())
            result[-1] = message | result[-1] | ({IMAGES: images} if images else {})
            texts[-1].append(message["content"])
        else:
            result.append(message | {"role": "user"} if message["role"] == role else message)
            texts.append([message["content"]])
    return [m | {"content": "\n\n".join(parts)} for m, parts in zip(result, texts, strict=True)]


def _with_tools_listed(conversation: Conversation, options: ChatOptions) -> Conversation:
    if conversation[0]["role"] != "system":
        conversation = [{"role": "system", "content": ""}, *conversation]
    system, *rest = conversation
    listed = f"{system['content']}\n\nTools: {to_json([t['function'] for t in options.tools])}"
    return [system | {"content": listed.lstrip()}, *rest]


def _with_call_ids(conversation: Conversation) -> Conversation:
    """Number the calls that have no id, and give each result that of the next call."""
    result, waiting = [], deque[str]()
    fresh = (f"call{number:05}" for number in count(1))  # Mistral's ids have nine characters.
    for message in conversation:
        if "tool_calls" in message:
            calls = [c | {"id": c.get("id") or next(fresh)} for c in message["tool_calls"]]
            message, waiting = message | {"tool_calls": calls}, deque(c["id"] for c in calls)
        elif message["role"] == "tool" and waiting:
            message = {"tool_call_id": waiting.popleft()} | message
        result.append(message)
    return result


def _results_in_call_order(conversation: Conversation) -> Conversation:
    result: Conversation = []
    for is_result, group in groupby(conversation, lambda message: message["role"] == "tool"):
        messages = list(group)
        calls = result[-1].get("tool_calls", ()) if is_result and result else ()
        order = {str(call.get("id")): number for number, call in enumerate(calls)}
        ids = [str(message.get("tool_call_id")) for message in messages]
        if all(key in order for key in ids):
            places = sorted(range(len(ids)), key=[order[key] for key in ids].__getitem__)
            messages = [messages[place] for place in places]
        result += messages
    return result


def _one_call_a_turn(conversation: Conversation) -> Conversation:
    """Split each turn of parallel calls, and put each result after its own call."""
    result, pending = [], deque(conversation)
    while pending:
        message = pending.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        replies: deque[Message] = deque()
        while pending and pending[0]["role"] == "tool":
            replies.append(pending.popleft())
        later = {key: message[key] for key in ("role", TURN_WEIGHT) if key in message}
        for number, call in enumerate(calls):
            result.append((later | {"content": ""} if number else message) | {"tool_calls": [call]})
            if replies:
                result.append(replies.popleft())
        result += replies
    return result
