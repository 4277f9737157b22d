"""Refuse a conversation of which the chat template leaves out a part, since its figures would be for something else.

Each part gets a mark of its own, and we look for the marks in the rendering. Templates drop the reasoning of earlier
turns by design, and the words beside a tool call. Those are not looked for.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from onnxloss import notices
from onnxloss.scoring.chat.conversations import REASONING_KEYS, Conversation, Message, refuse_row_unless_allowed
from onnxloss.scoring.chat.forms import MARK, QUESTION
from onnxloss.scoring.chat.template import ChatTemplate

_WORD = "dropped-parts"
_NUMBERED_MARK = re.compile(rf"{MARK}(\d+)x")
_REASONING_IN_CONTENT = re.compile(r"\s*<think>\s*(?=\S)(?!</think>)(?=.*</think>)", re.DOTALL)
_SYSTEM = "a message with the role 'system'"


def refuse_dropped_parts(template: ChatTemplate, conversation: Conversation, counted: Sequence[int]) -> None:
    """`counted` has the indices of the messages that are scored."""
    names: list[str] = []

    def mark(name: str) -> str:
        names.append(name)
        return f"{MARK}{len(names) - 1}x"

    messages = [_marked(message, mark) for message in conversation.messages]
    variables = dict(conversation.variables)
    if "tools" in variables:
        shared_mark = mark("the tools")  # a template may hold some of them back
        variables["tools"] = [_with_marked_name(tool, shared_mark) for tool in variables["tools"]]
    written = set(map(int, _NUMBERED_MARK.findall(template.render(messages, variables))))
    dropped = dict.fromkeys(name for number, name in enumerate(names) if number not in written)
    if _drops_last_reasoning(template, conversation, counted):
        dropped["the reasoning"] = None
    if _SYSTEM in dropped and _is_shown_only_in_prompts(template, conversation):
        del dropped[_SYSTEM]
        notices.tell(_WORD, "The chat template shows a system prompt only before an open question, so it is not read.")
    for name in dropped:
        fix = "Take that out of the row, or put a chat_template.jinja that writes it into the model's folder."
        refuse_row_unless_allowed(_WORD, f"the chat template leaves out {name}.", fix)


def _marked(message: Message, mark: Callable[[str], str]) -> Message:
    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [_with_marked_name(call, mark("a tool call")) for call in calls]}
    content = message.get("content")
    if not content or (isinstance(content, str) and content.isspace()):
        return message
    own_mark = mark(f"a message with the role {message['role']!r:.40}")
    return {**message, "content": content + own_mark if isinstance(content, str) else own_mark}


def _with_marked_name(tool: dict[str, Any], mark: str) -> dict[str, Any]:
    if isinstance(tool.get("function"), dict):
        return {**tool, "function": _with_marked_name(tool["function"], mark)}
    return {**tool, "name": f"{tool.get('name')}{mark}"}


def _is_shown_only_in_prompts(template: ChatTemplate, conversation: Conversation) -> bool:
    """Some of Mistral's templates write the system prompt only while the last question has no answer."""
    if any(message["role"] == "system" for message in conversation.messages[1:]):
        return False
    return MARK in template.render([{"role": "system", "content": MARK}, QUESTION], conversation.variables)


def _drops_last_reasoning(template: ChatTemplate, conversation: Conversation, counted: Sequence[int]) -> bool:
    """Whether the last reasoning that is scored is dropped even while its turn is the last one."""
    for index in reversed(counted):
        message = conversation.messages[index]
        content = message.get("content")
        if str(message.get("reasoning_content", "")).strip():
            marked = {key: MARK for key in REASONING_KEYS if key in message}
        elif isinstance(content, str) and (opening := _REASONING_IN_CONTENT.match(content)):
            marked = {"content": opening[0] + MARK + content[opening.end() :]}
        else:
            continue
        return MARK not in template.render([QUESTION, message | marked], conversation.variables)
    return False
