"""Conversations as data sets store them, checked and brought into the form that chat templates take."""

import dataclasses
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxloss.errors import OnnxLossError, check_choice
from onnxloss.notices import warn

Message = dict[str, Any]

ASSISTANT = "assistant"
TURNS = (ASSISTANT, "last", "all")  # which of a conversation count
FIELD, SHAREGPT_FIELD = "messages", "conversations"
NO_TURNS = 'no conversation has a message with the role "assistant". Check the roles, or pass --turns all.'
_SHAREGPT_ROLES = {
    **{role: role for role in ("system", "user", ASSISTANT, "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "model", "function_call"), ASSISTANT),
    "human": "user",
    "observation": "tool",
}
_USUAL_ROLES = ("system", "developer", "user", ASSISTANT, "tool", "function", "ipython")
_PYTHON_MESSAGES = re.compile(r"\[\{'(role|content|from|value)': ")  # as pandas writes them into a CSV
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_FORM = 'A conversation is a list such as [{"role": "user", "content": "Hello"}]'


class BadConversationError(OnnxLossError):
    """One conversation cannot be scored, though others may be. The caller adds which one it is."""


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`
    prompt_length: int = 0  # this many messages are only context, whatever their roles

    @property
    def characters(self) -> int:
        return len(json.dumps([self.messages, self.variables], ensure_ascii=False))


Document = str | Conversation


def chosen_turns(chat: bool, turns: str | None) -> str | None:
    """The two flags as one value, which is None for plain text."""
    if turns is not None:
        check_choice("turns", turns, TURNS)
        if not chat:
            raise OnnxLossError("--turns picks among the turns of a conversation. Pass --chat too.")
    return (turns or ASSISTANT) if chat else None


def turns_to_score(chat: bool, turns: str | None, has_context: bool) -> str:
    """For `ScoreOptions`. A context may hold messages, and that makes a conversation without --chat."""
    return chosen_turns(chat or has_context, turns) or ASSISTANT


def looks_like_messages(value: Any) -> bool:
    is_array = getattr(value, "ndim", 0) == 1 and not hasattr(value, "iloc")  # pandas reads Parquet's lists so
    first = value[0] if (isinstance(value, list) or is_array) and len(value) else None
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def from_cell(value: Any) -> Any:
    """A table's cell holds messages as JSON. Any other value comes back as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    if _PYTHON_MESSAGES.match(value):
        raise BadConversationError(
            "its messages are written as Python prints them, and not as JSON. Save the table as JSON Lines or Parquet"
        )
    try:
        stored = json.loads(value)
    except (ValueError, RecursionError):
        return value
    return stored if looks_like_messages(stored) else value


def read(messages: Any, row: Mapping[str, Any] | None = None) -> Conversation:
    """`row` is the record of `messages`. It may have `tools`, `chat_template_kwargs` and a `system` prompt."""
    row = row or {}
    given = _plain(from_cell(messages), "the conversation")
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
        raise BadConversationError(f"{given!r:.60} is not a list of messages. {_FORM}")
    checked = [_read_message(message, number) for number, message in enumerate(given, start=1)]
    system = row.get("system")
    if checked and checked[0]["role"] != "system" and isinstance(system, str) and system:
        checked.insert(0, {"role": "system", "content": system})

    variables = _plain(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise BadConversationError('chat_template_kwargs must be an object, such as {"enable_thinking": false}')
    variables = {name: value for name, value in variables.items() if value is not None}
    if tools := _plain(row.get("tools"), "tools"):
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise BadConversationError("tools must be a list of objects, each with the JSON schema of a function")
        variables["tools"] = tools
    return Conversation(checked, variables)


def reply_to(prompt: Any, reply: Any, row: Mapping[str, Any] | None = None) -> Conversation:
    """`prompt`, then `reply`, of which only the reply counts. Each is a list of messages, or the text of one message.

    Preference data often hold the whole conversation as the reply. The prompt is then taken once.
    """
    start = read(_as_messages(prompt, "user"), row)
    reply_messages = _as_messages(reply, ASSISTANT)
    added = read(reply_messages).messages
    if not (start.messages and added) or added[0]["role"] not in ("system", "user"):
        return dataclasses.replace(start, messages=start.messages + added, prompt_length=len(start.messages))

    whole = read(reply_messages, row).messages
    spoken = [message for message in start.messages if message["role"] != "system"]
    repeat_end = _end_of_repeat(spoken, whole)
    if repeat_end is None and spoken and spoken[-1]["role"] == "user":
        raise BadConversationError(
            "the reply does not begin with a turn of the assistant's, and does not repeat the prompt. "
            "If it is a whole conversation, score it with --chat --turns last, and leave out --context-field"
        )
    if repeat_end is None:
        before, after = start.messages, added
    else:
        lacks_system = start.messages[0]["role"] == "system" and whole[0]["role"] != "system"
        before, after = (start.messages[:1] if lacks_system else []) + whole[:repeat_end], whole[repeat_end:]
    return dataclasses.replace(start, messages=before + after, prompt_length=len(before))


def _end_of_repeat(prompt: list[Message], whole: list[Message]) -> int | None:
    """The index in `whole` after the last place where it has the prompt's messages, give or take outer whitespace."""

    def gist(messages: list[Message]) -> list[tuple[str, Any]]:
        contents = (message.get("content") for message in messages)
        stripped = (content.strip() if isinstance(content, str) else content for content in contents)
        return list(zip((message["role"] for message in messages), stripped, strict=True))

    wanted, found = gist(prompt), gist(whole)
    ends = range(len(found), len(wanted) - 1, -1)
    return next((end for end in ends if wanted and found[end - len(wanted) : end] == wanted), None)


def _as_messages(value: Any, role: str) -> Any:
    value = from_cell(value)
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    return [value] if isinstance(value, Mapping) else value


def _plain(value: Any, name: str) -> Any:
    """Only JSON's types, so that a template can call no method of a user's object. A text is read as JSON."""
    try:
        if isinstance(value, str):
            value = json.loads(value) if value.strip() else None
        elif isinstance(value, float):  # pandas has NaN for a missing value
            return None
        return json.loads(json.dumps(value, ensure_ascii=False, default=_to_json_type).encode())
    except json.JSONDecodeError:
        raise BadConversationError(f"{name} is the text {value!r:.60}, and not a list. {_FORM}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise BadConversationError(f"{name} holds something that JSON cannot ({error})") from None


def _to_json_type(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # pandas reads Parquet's lists as NumPy arrays
        return value.tolist()
    raise TypeError(f"a {type(value).__name__}")


def _read_message(given: Message, number: int) -> Message:
    """As in transformers, keys that hold null are dropped, and reasoning gets the names that templates look for."""
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message and "from" in message:
        message = _from_sharegpt(message, number)
    if not isinstance(message.get("role"), str) or not ("content" in message or "tool_calls" in message):
        raise BadConversationError(f"message {number} needs a role and a content, or ShareGPT's from and value")
    if message["role"] not in _USUAL_ROLES:
        warn(f'Messages with the role {message["role"]!r:.40} are not scored as turns. Only "assistant" is.')
    content = message.get("content", "")
    if isinstance(content, list):
        message["content"] = [_read_part(part, number) for part in content]
    elif not isinstance(content, str) and message["role"] != "tool":  # many templates write a tool's result as JSON
        raise BadConversationError(f"the content of message {number} is {content!r:.40}, not text")
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _from_sharegpt(message: Message, number: int) -> Message:
    speaker, content = message["from"], message.get("value")
    if not isinstance(speaker, str) or speaker not in _SHAREGPT_ROLES:
        raise BadConversationError(f"message {number} is from {speaker!r}. Use one of: {', '.join(_SHAREGPT_ROLES)}")
    if speaker == "function_call":
        calls = _plain(content, f"the function call in message {number}")
        functions = calls if isinstance(calls, list) else [calls]
        tool_calls = [{"type": "function", "function": function} for function in functions]
        return {"role": ASSISTANT, "content": "", "tool_calls": tool_calls}
    return {"role": _SHAREGPT_ROLES[speaker]} | ({} if content is None else {"content": content})


def _read_part(part: Any, number: int) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    raise BadConversationError(f"message {number} has a part of type {kind!r:.40}, and only text can be scored")
