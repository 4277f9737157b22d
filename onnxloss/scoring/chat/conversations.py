"""Conversations as data sets store them, checked and brought into the form that chat templates take."""

import dataclasses
import datetime
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxloss import notices
from onnxloss.errors import BadRowError, OnnxLossError
from onnxloss.options.reading import ASSISTANT
from onnxloss.scoring.chat import stored

Message = dict[str, Any]

SHAREGPT_FIELD = "conversations"
NO_TURNS = (
    'no conversation has a message with the role "assistant", other than of weight 0. '
    "Check the roles, or pass --turns all."
)
DATE_VARIABLE = "today"  # in chat_template_kwargs
# Each of these stays if the template writes it, and otherwise becomes the role that it is a kind of.
NEAREST_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}
USUAL_ROLES = ("system", "user", ASSISTANT, "tool", *NEAREST_ROLES)
_ROLE_BY_SPELLING = {
    **{role: role for role in USUAL_ROLES},
    **dict.fromkeys(("gpt", "chatgpt", "model", "ai", "bot", "chatbot", "function_call"), ASSISTANT),
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
_KEYS_WITHOUT_TEXT = {"role", "name", "weight", "tool_call_id"}
_OTHER_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file")
_TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_FORM = 'A conversation is a list such as [{"role": "user", "content": "Hello"}]'


class BadConversationError(BadRowError):
    """One conversation cannot be scored, though others may be. The caller adds which one it is."""


def refuse_row_unless_allowed(word: str, cause: str, fix: str) -> None:
    """As `notices.refuse_unless_allowed`, for one conversation. `cause` begins in lower case."""
    try:
        notices.refuse_unless_allowed(word, f"In a conversation, {cause}", fix)
    except OnnxLossError as error:
        raise BadConversationError(str(error).removeprefix("In a conversation, ").removesuffix(".")) from None


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`
    prompt_length: int = 0  # this many messages are only context, whatever their roles

    def texts(self) -> list[str]:
        """The messages' contents and their parts of text, without the whitespace that a template may trim."""
        contents = (message.get("content") for message in self.messages)
        parts: list[Any] = [part for each in contents for part in (each if isinstance(each, list) else [each])]
        texts = (part["text"] if _is_text_part(part) else part for part in parts)
        return [text.strip() for text in texts if isinstance(text, str) and text.strip()]

    @property
    def characters(self) -> int:
        return len(json.dumps([self.messages, self.variables], ensure_ascii=False))


Document = str | Conversation


def looks_like_messages(value: Any) -> bool:
    is_array = getattr(value, "ndim", 0) == 1 and not hasattr(value, "iloc")  # pandas reads Parquet's lists so
    first = value[0] if (isinstance(value, list) or is_array) and len(value) else None
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def is_parts(content: Any) -> bool:
    """As against a text, or a tool's result that is a list of something else."""
    return isinstance(content, list) and bool(content) and all(map(_is_text_part, content))


def from_cell(value: Any) -> Any:
    """A table's cell holds messages as text. Any other value comes back as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    try:
        parsed = stored.parse(value)
    except ValueError:
        if stored.PRINTED_MESSAGES.match(value):
            raise BadConversationError(
                "its messages are written as Python prints them, and cannot be read back. "
                "Save the table as JSON Lines or Parquet"
            ) from None
        return value
    return parsed if looks_like_messages(parsed) else value


def read(messages: Any, row: Mapping[str, Any] | None = None) -> Conversation:
    """`row` is the record of `messages`. It may have `tools`, `chat_template_kwargs` and a `system` prompt."""
    row = row or {}
    given = _plain(from_cell(messages), "the conversation")
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
        raise BadConversationError(f"{given!r:.60} is not a list of messages. {_FORM}")
    is_padded = stored.has_padded_messages(given)
    messages = stored.without_nulls(given) if is_padded else given
    checked = [_read_message(message, number) for number, message in enumerate(messages, start=1)]
    system = row.get("system")
    if checked and checked[0]["role"] != "system" and isinstance(system, str) and system:
        checked.insert(0, {"role": "system", "content": system})

    variables = _read_variables(row.get("chat_template_kwargs"))
    if tools := _plain(row.get("tools"), "tools"):
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise BadConversationError("tools must be a list of objects, each with the JSON schema of a function")
        unpadded = stored.without_nulls(tools) if is_padded or stored.has_padded_schema(tools) else tools
        variables["tools"] = stored.with_parsed_schemas(unpadded)
    return Conversation(checked, variables)


def _read_variables(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping) and isinstance(given.get(DATE_VARIABLE), datetime.date):  # as Arrow reads one
        given = {**given, DATE_VARIABLE: given[DATE_VARIABLE].isoformat()}
    variables = _plain(given, "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise BadConversationError('chat_template_kwargs must be an object, such as {"enable_thinking": false}')
    return {name: value for name, value in variables.items() if value is not None}


def reply_to(prompt: Any, reply: Any, row: Mapping[str, Any] | None) -> Conversation:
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
    """Only JSON's types, so that a template can call no method of a user's object. A text is parsed."""
    if isinstance(value, float):  # pandas has NaN for a missing value
        return None
    if isinstance(value, str):
        try:
            value = stored.parse(value) if value.strip() else None
        except ValueError:
            raise BadConversationError(f"{name} is the text {value!r:.60}, and not a list. {_FORM}") from None
    try:
        value = json.loads(json.dumps(value, ensure_ascii=False, default=_to_json_type).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise BadConversationError(f"{name} holds something that JSON cannot ({error})") from None
    return stored.with_objects(value)


def _to_json_type(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # pandas reads Parquet's lists as NumPy arrays
        return value.tolist()
    raise TypeError(f"a {type(value).__name__}")


def _read_message(given: Message, number: int) -> Message:
    """As in transformers, keys that hold null are dropped, and reasoning gets the names that templates look for."""
    message = {key: value for key, value in given.items() if not _is_missing(value)}
    if "role" not in message and "from" in message:
        message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
    if not isinstance(message.get("role"), str):
        raise BadConversationError(f"message {number} needs a role and a content, or ShareGPT's from and value")
    spelling = message["role"].strip().lower()
    message["role"] = _ROLE_BY_SPELLING.get(spelling, message["role"])
    if spelling == "function_call" and "content" in message:
        message["function_call"], message["content"] = message["content"], ""
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if calls := _plain(calls, f"the tool call in message {number}"):
        message["tool_calls"] = [_read_call(call, number) for call in (calls if isinstance(calls, list) else [calls])]
    reasoning = max((message[key] for key in REASONING_KEYS if key in message), key=bool, default=None)
    if reasoning is not None:
        message = {**message, "thinking": message.get("thinking") or reasoning, "reasoning_content": reasoning}

    if "content" in message:
        message["content"] = _read_content(message["content"], message["role"], number)
    elif not calls and not reasoning and any(message[key] for key in message.keys() - _KEYS_WITHOUT_TEXT):
        raise BadConversationError(f"message {number} needs a role and a content, and has {', '.join(message):.80}")
    if message["role"] == ASSISTANT and message.get("weight", 1) not in (0, 1):
        raise BadConversationError(f"the weight of message {number} is {message['weight']!r:.40}. Use 0 or 1")
    return message


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _read_call(given: Any, number: int) -> dict[str, Any]:
    """In OpenAI's layout, which every template takes."""
    call = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if "function" not in call:
        call = {"type": "function", "function": call} | ({"id": call.pop("id")} if "id" in call else {})
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadConversationError(f"a tool call in message {number} needs a function, with a name and arguments")
    arguments = {} if function.get("arguments") is None else function["arguments"]
    return call | {"type": call.get("type", "function"), "function": function | {"arguments": arguments}}


def _read_content(content: Any, role: str, number: int) -> Any:
    is_result = NEAREST_ROLES.get(role, role) == "tool"  # which may be any JSON
    if not isinstance(content, list):
        if not isinstance(content, str) and not is_result:
            raise BadConversationError(f"the content of message {number} is {content!r:.40}, not text")
        return content
    if is_result and not (content and all(_is_text_part(part) or _is_other_part(part) for part in content)):
        return content
    return [_read_part(part, number) for part in content] or ""


def _read_part(part: Any, number: int) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict) and _is_text_part({"type": "text"} | part):
        return {"type": "text", "text": part["text"]}
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    raise BadConversationError(f"message {number} has a part of type {kind!r:.40}, and only text can be scored")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)


def _is_other_part(part: Any) -> bool:
    """An image, say. A tool may list files too, but a part holds its content, or nothing but its type."""
    is_of_that_type = isinstance(part, dict) and part.get("type") in _OTHER_PARTS
    return is_of_that_type and (len(part) == 1 or not part.keys().isdisjoint((*_OTHER_PARTS, "source", "data")))
