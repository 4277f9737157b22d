"""Render a conversation as transformers' `apply_chat_template` does. A template is a stranger's code, so it runs in
Jinja's sandbox.
"""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.scoring.chat import passes
from onnxloss.scoring.chat.conversations import (
    DATE_VARIABLE,
    USUAL_ROLES,
    BadConversationError,
    Message,
    refuse_row_unless_allowed,
)
from onnxloss.scoring.chat.forms import MARK, Forms
from onnxloss.store import chat_files, model_config
from onnxloss.store.manifest import TOKENIZER_CONFIG_FILE

_DATE = "2024-07-26"  # scores must not change by the day. Llama 3's templates have this one where they have no clock.
_SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "a", "parameters": {"type": "object", "properties": {}, "required": []}},
}
_FOR_TOOLS = "tool_use"
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_SHOWS_MARKS = "onnxloss_shows_marks"


@dataclass(frozen=True)
class Rendering:
    text: str
    messages: list[Message]  # as the template was given them
    passes: list[passes.Pass]  # those that wrote more than white space

    @property
    def loop_end(self) -> int:
        return max((one.stop for one in self.passes), default=len(self.text))

    @property
    def ending(self) -> str:
        """What follows the last message."""
        return self.text[self.loop_end :]


class ChatTemplate:
    """A folder's templates. One called `tool_use` serves the conversations that have tools."""

    def __init__(self, folder: Path) -> None:
        self.sources = chat_files.read(folder)
        if chat_files.DEFAULT not in self.sources:
            raise OnnxLossError(
                "This model has no chat template, so it cannot read a conversation. Use a chat model, or export this "
                f"one with a chat model's --tokenizer, or put a {chat_files.TEMPLATE_FILE} into its exported folder."
            )
        config = model_config.read_json(folder / TOKENIZER_CONFIG_FILE)
        tokens = {name: value for name, value in config.items() if name.endswith("_token")}
        names = {name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()}
        self._special_tokens = {name: value for name, value in names.items() if isinstance(value, str)}
        self._forms: dict[str, Forms] = {}  # by the template's source
        _compile(self.sources[chat_files.DEFAULT])  # a broken template is no fault of any one conversation

    def has_generation_marks(self, variables: Mapping[str, Any]) -> bool:
        return _GENERATION_TAG.search(self._source(variables)) is not None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], generation_prompt: bool = False) -> str:
        return self.follow(messages, variables, generation_prompt).text

    def follow(
        self, messages: Sequence[Message], variables: Mapping[str, Any], generation_prompt: bool = False
    ) -> Rendering:
        """Render, and note what is written for each message. `variables` may override the names of special tokens."""
        source = self._source(variables)
        if source not in self._forms:
            tools = {} if source == self.sources[chat_files.DEFAULT] else {"tools": [_SAMPLE_TOOL]}
            self._forms[source] = Forms(lambda sample: self._run(sample, tools, generation_prompt=False).text)
        return self._run(list(map(self._forms[source].fit, messages)), variables, generation_prompt)

    def render_with_marks(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """With MARK at both ends of each `{% generation %}` block."""
        return self.render(messages, {**variables, _SHOWS_MARKS: True})

    def render_unfinished(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Up to the end of the last message's text, for the model to go on from there."""
        *earlier, last = messages
        rendered = self.render([*earlier, {**last, "content": f"{last['content']}{MARK} "}], variables)
        start, found, rest = rendered.rpartition(MARK)
        if not found:
            raise BadConversationError("the chat template leaves out the last message, so it cannot be continued")
        trims_messages = not rest.startswith(" ")
        return start.rstrip() if trims_messages else start

    def refuse_unknown_roles(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> None:
        """A role that neither we nor the template know could be the assistant's."""
        for role in dict.fromkeys(message["role"] for message in messages):
            if role not in USUAL_ROLES and not re.search(f"['\"]{re.escape(role)}['\"]", self._source(variables)):
                cause = f"the role {role!r:.40} is unknown, so its messages are not scored as turns."
                refuse_row_unless_allowed("unknown-role", cause, "Rename it to system, user, assistant or tool.")

    def _source(self, variables: Mapping[str, Any]) -> str:
        return self.sources[_FOR_TOOLS if variables.get("tools") and _FOR_TOOLS in self.sources else chat_files.DEFAULT]

    def _run(self, messages: list[Message], variables: Mapping[str, Any], generation_prompt: bool) -> Rendering:
        template, recorder, pieces = _compile(self._source(variables)), passes.Recorder(), []
        given = {"tools": None, "documents": None, **self._special_tokens, **variables}
        given |= {"strftime_now": lambda format: _today(variables).strftime(format), passes.RECORDER: recorder}
        try:
            for piece in template.generate(given, messages=messages, add_generation_prompt=generation_prompt):
                pieces.append(piece)
                recorder.length += len(piece)
        except Exception as error:  # a template can raise anything
            raise BadConversationError(f"the chat template refuses it: {first_line(error).rstrip('.')}") from error
        text = "".join(pieces)
        return Rendering(text, messages, [one for one in recorder.passes if text[one.start : one.stop].strip()])


def _today(variables: Mapping[str, Any]) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(variables.get(DATE_VARIABLE, _DATE))
    except (TypeError, ValueError):
        raise ValueError(f'{DATE_VARIABLE} must be a date, such as "2025-03-01"') from None


class _GenerationBlocks(jinja2.ext.Extension):
    """`{% generation %} ... {% endgeneration %}` stands around what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_write", [nodes.ContextReference()]), [], [], body).set_lineno(line)

    def _write(self, context: Any, caller: Callable[[], str]) -> str:
        return f"{MARK}{caller()}{MARK}" if context.get(_SHOWS_MARKS) else caller()


class _Namespace(jinja2.utils.Namespace):
    """Python would take an attribute such as `__html__` for one of its own hooks, outside the sandbox's view."""

    def __init__(self, /, *arguments: Any, **keywords: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **keywords).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise jinja2.sandbox.SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    """With the settings, filter and functions that templates are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
        """Jinja's own sorts the keys, and escapes < and >."""
        separators, sort_keys = layout.get("separators"), bool(layout.get("sort_keys"))
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = tojson
    sandbox.globals.update(
        raise_exception=raise_exception,
        # Functions, and not the classes: `dict.update(messages[0], ...)` would get past the ban on changes.
        dict=lambda *arguments, **keywords: dict(*arguments, **keywords),
        namespace=lambda *arguments, **keywords: _Namespace(*arguments, **keywords),
    )
    try:
        parsed = sandbox.parse(source)
        passes.add_calls(parsed)
        parsed.set_environment(sandbox)
        return sandbox.from_string(parsed)
    except jinja2.TemplateSyntaxError as error:
        raise OnnxLossError(
            f"The model's chat template is not valid Jinja, at its line {error.lineno}: {error.message} "
            f"Put a right {chat_files.TEMPLATE_FILE} into the model's folder."
        ) from error
