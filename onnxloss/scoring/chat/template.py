"""Render a conversation as transformers' `apply_chat_template` does. A template is a stranger's code, so it runs in
Jinja's sandbox.
"""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.notices import warn
from onnxloss.scoring.chat.conversations import ASSISTANT, BadConversationError, Message
from onnxloss.store import chat_files, model_config
from onnxloss.store.manifest import TOKENIZER_CONFIG_FILE

# Put into a rendering to find a place in it, and taken out again. No filter of a template changes its characters.
MARK = "9071562384093817265"
_FOR_TOOLS = "tool_use"
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_SHOWS_MARKS = "onnxloss_shows_marks"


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
        self._forms: dict[tuple[str, str], tuple[bool, bool]] = {}
        _compile(self.sources[chat_files.DEFAULT])  # a broken template is no fault of any one conversation

    def has_generation_marks(self, variables: Mapping[str, Any]) -> bool:
        return _GENERATION_TAG.search(self._source(variables)) is not None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], generation_prompt: bool = False) -> str:
        """`variables` may override the names of special tokens."""
        fitted = [self._with_content_that_fits(message, variables) for message in messages]
        return self._run(fitted, variables, generation_prompt)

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

    def warn_of_dropped_parts(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> None:
        source = self._source(variables)
        if variables.get("tools") and "tools" not in source:
            warn("The chat template has no place for tools, so the model does not see them.")
        if "tool_calls" not in source and any(message.get("tool_calls") for message in messages):
            warn("The chat template has no place for tool calls, so they are not scored.")
        has_reasoning = any(message.get("reasoning_content") for message in messages)
        if has_reasoning and "reasoning" not in source and "thinking" not in source:
            warn("The chat template has no place for reasoning, so it is not scored.")

    def _source(self, variables: Mapping[str, Any]) -> str:
        return self.sources[_FOR_TOOLS if variables.get("tools") and _FOR_TOOLS in self.sources else chat_files.DEFAULT]

    def _run(self, messages: Sequence[Message], variables: Mapping[str, Any], generation_prompt: bool) -> str:
        template = _compile(self._source(variables))
        given = {"tools": None, "documents": None, **self._special_tokens, **variables}
        try:
            return template.render(given, messages=list(messages), add_generation_prompt=generation_prompt)
        except Exception as error:  # a template can raise anything
            raise BadConversationError(f"the chat template refuses it: {first_line(error).rstrip('.')}") from error

    def _with_content_that_fits(self, message: Message, variables: Mapping[str, Any]) -> Message:
        """Given the form that it does not expect, many a template writes nothing, or the Python source of a list."""
        content = message.get("content")
        if isinstance(content, str | list):
            takes_text, takes_parts = self._content_forms(message["role"], variables)
            if isinstance(content, list) and not takes_parts:
                return {**message, "content": "".join(part["text"] for part in content)}
            if isinstance(content, str) and takes_parts and not takes_text:
                return {**message, "content": [{"type": "text", "text": content}]}
        return message

    def _content_forms(self, role: str, variables: Mapping[str, Any]) -> tuple[bool, bool]:
        """Whether the template writes out this role's content when that is a text, and when it is a list of parts."""

        def is_written(as_parts: bool, others_as_parts: bool) -> bool:
            def message(own_role: str) -> Message:
                texts = [f"{MARK}1", f"{MARK}2"] if own_role == role else ["a"]
                parts = [{"type": "text", "text": text} for text in texts]
                in_parts = as_parts if own_role == role else others_as_parts
                return {"role": own_role, "content": parts if in_parts else "".join(texts)}

            roles = ["system", "user"] if role == "system" else dict.fromkeys(["user", ASSISTANT, role])
            try:
                rendered = self._run([message(own_role) for own_role in roles], variables, generation_prompt=False)
            except BadConversationError:
                return False
            return f"{MARK}1" in rendered and f"{MARK}2" in rendered and f"'{MARK}1'" not in rendered

        key = (self._source(variables), role)
        if key not in self._forms:
            takes_text = is_written(as_parts=False, others_as_parts=False)
            self._forms[key] = (takes_text, is_written(as_parts=True, others_as_parts=not takes_text))
        return self._forms[key]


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
        strftime_now=lambda pattern: datetime.datetime.now().strftime(pattern),
        # Functions, and not the classes: `dict.update(messages[0], ...)` would get past the ban on changes.
        dict=lambda *arguments, **keywords: dict(*arguments, **keywords),
        namespace=lambda *arguments, **keywords: _Namespace(*arguments, **keywords),
    )
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise OnnxLossError(
            f"The model's chat template is not valid Jinja, at its line {error.lineno}: {error.message} "
            f"Put a right {chat_files.TEMPLATE_FILE} into the model's folder."
        ) from error
