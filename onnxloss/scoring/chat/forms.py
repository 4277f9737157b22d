"""Bring messages into the form that one chat template expects.

Given another form, many a template writes nothing, or Python's source of a list, or JSON inside JSON. So we render
small samples, and look at what comes out. A message stays as it is wherever the template writes it well.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from onnxloss.options.reading import ASSISTANT
from onnxloss.scoring.chat.conversations import NEAREST_ROLES, BadConversationError, Message, is_parts

# Put into a rendering to find a place in it. No filter of a template changes its characters.
MARK = "9071562384093817265"
QUESTION = {"role": "user", "content": "a"}
_CALL_ID = "abcdefghi"  # Mistral's templates insist on nine characters
_SAMPLE_ARGUMENTS = {"city": MARK}
_NO_CONTENT: list[Message] = [{"content": ""}, {}, {"content": None}]


class Forms:
    def __init__(self, render: Callable[[list[Message]], str]) -> None:
        self._render = render
        self._renderings: dict[str, str] = {}
        self._takes_only_parts = self._needs_parts("user")

    def fit(self, message: Message) -> Message:
        fitted = {**message, "role": self._role(message["role"])}
        if "content" in message:
            fitted["content"] = self._content(fitted["role"], message["content"])
        if not message.get("tool_calls"):
            return {"content": self._content(fitted["role"], "")} | fitted
        fitted["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        if not message.get("content"):
            fitted = self._with_no_content(fitted)
        return fitted

    def _role(self, role: str) -> str:
        """A template that has no "developer" may well have a "system"."""
        nearest = NEAREST_ROLES.get(role)
        return nearest if nearest and not self._writes_text(role) and self._writes_text(nearest) else role

    def _content(self, role: str, content: Any) -> Any:
        if is_parts(content):
            if self._writes_parts(role):
                return content
            content = "".join(part["text"] for part in content)
        elif not isinstance(content, str):  # a tool's result
            if MARK in self._sample(role, _sample_like(content)):
                return content
            content = json.dumps(content, ensure_ascii=False)
        return _parts(content) if self._needs_parts(role) else content

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        from_object, from_text = map(self._sample_of_arguments, (_SAMPLE_ARGUMENTS, json.dumps(_SAMPLE_ARGUMENTS)))
        takes_object = MARK in from_object and str(_SAMPLE_ARGUMENTS) not in from_object
        if isinstance(arguments, str) and takes_object and from_text != from_object:
            with contextlib.suppress(ValueError, RecursionError):  # a model may have written broken JSON
                arguments = json.loads(arguments.strip() or "{}")
        elif not isinstance(arguments, str) and not takes_object and MARK in from_text:
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    def _with_no_content(self, message: Message) -> Message:
        """Some templates write calls only beside an empty content, and some only beside a null one."""
        rest = {key: value for key, value in message.items() if key != "content"}
        for form in [{"content": ""} if "content" in message else {}, *_NO_CONTENT]:
            if any(MARK in self._sample_call(form, arguments) for arguments in (_SAMPLE_ARGUMENTS, MARK)):
                return message if form == {"content": ""} and "content" in message else rest | form
        return {"content": ""} | message

    def _writes_text(self, role: str) -> bool:
        return MARK in self._sample(role, MARK) or self._needs_parts(role)

    def _needs_parts(self, role: str) -> bool:
        return MARK not in self._sample(role, MARK) and MARK in self._sample(role, _parts(MARK), others_as_parts=True)

    def _writes_parts(self, role: str) -> bool:
        """All of them, and not only the first."""
        rendered = self._sample(role, _parts(f"{MARK}1", f"{MARK}2"), self._takes_only_parts)
        return f"{MARK}1" in rendered and f"{MARK}2" in rendered and f"'{MARK}1'" not in rendered

    def _sample(self, role: str, content: Any, others_as_parts: bool = False) -> str:
        """The shortest conversation in which this role can say this."""
        own, text = {"role": role, "content": content}, _parts("a") if others_as_parts else "a"
        question, answer = {"role": "user", "content": text}, {"role": ASSISTANT, "content": text}
        role = NEAREST_ROLES.get(role, role)
        if role == "tool":
            result = own | {"name": "f", "tool_call_id": _CALL_ID}
            calls = (_calling({"content": ""}, {}), _calling({"content": ""}, "{}"))
            return "".join(self._rendered([question, call, result]) for call in calls)
        return self._rendered({"system": [own, question], "user": [own, answer]}.get(role, [question, own]))

    def _sample_of_arguments(self, arguments: Any) -> str:
        return "".join(self._sample_call(form, arguments) for form in _NO_CONTENT)

    def _sample_call(self, form: Message, arguments: Any) -> str:
        return self._rendered([QUESTION, _calling(form, arguments)])

    def _rendered(self, messages: list[Message]) -> str:
        """Empty if the template refuses them."""
        key = str(messages)
        if key not in self._renderings:
            try:
                self._renderings[key] = self._render(messages)
            except BadConversationError:
                self._renderings[key] = ""
        return self._renderings[key]


def _calling(form: Message, arguments: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": ASSISTANT, "tool_calls": [call], **form}


def _parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _sample_like(result: Any) -> Any:
    if isinstance(result, list):
        return [_sample_like(result[0] if result else "")]
    return {"a": MARK} if isinstance(result, dict) else MARK if isinstance(result, str) else int(MARK)
