"""From one value of an input to a record: its fields, and the texts or conversations to score."""

import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxloss.corpus.read import fields, formats
from onnxloss.corpus.read.arrow_format import ArrowRow
from onnxloss.corpus.read.fields import Fields
from onnxloss.corpus.read.formats import Fault
from onnxloss.errors import BadRowError
from onnxloss.notices import tell, warn
from onnxloss.options.reading import IDS_FIELD, MESSAGES_FIELD, TEXT_FIELD, ReadOptions
from onnxloss.scoring.chat import conversations
from onnxloss.scoring.chat.conversations import Conversation
from onnxloss.scoring.rows.examples import Example, as_words, from_cell
from onnxloss.scoring.rows.prepared import ContextAndText
from onnxloss.scoring.text import id_fields
from onnxloss.scoring.text.token_ids import TokenIds

_SURROGATE = re.compile("[\ud800-\udfff]")
_WORDS_WITH_NO_SPACE = re.compile(r"[A-Za-z.,:;?!][A-Za-z0-9]")


@dataclass(frozen=True)
class Record:
    fields: Fields  # all that the input has, to be written out again
    items: list[ContextAndText]  # one, or with --choices one for each choice
    group: list[Any] | None = None  # its values in the fields of --group-by
    continues_group: bool = False  # it is the next part of the text of the record before it

    @property
    def characters(self) -> int:
        documents = (document for item in self.items for document in item if document)
        return sum(len(document) if isinstance(document, str) else document.characters for document in documents)


def read(value: Any, options: ReadOptions) -> Record | Fault:
    takes_a_list = options.chat or options.ids or options.takes_words
    is_bare = isinstance(value, str) or (takes_a_list and isinstance(value, list))
    row = {options.text_field: value} if is_bare else value
    if not isinstance(row, Mapping):
        return Fault(f"it is {json.dumps(value)[:40]}, not an object or a text")
    try:
        if options.ids:
            return Record(row, [(None, own) for own in _rows_of_ids(row, options)])
        meant = row.without_padding() if isinstance(row, ArrowRow) else row
        scored = _choices(meant, options) if options.choice_fields else [_main_field(meant, options)]
        make_item = _example if options.as_examples else _item
        items = [make_item(name, own_value, meant, options) for name, own_value in scored]
        group = [_find(row, name, "--group-by") for name in options.group_fields] or None
    except BadRowError as error:
        return Fault(str(error))
    return Record(row, items, group)


def could_be_one(value: Any, options: ReadOptions) -> bool:
    """Whether a JSON value has the form of a record, as against that of a table of them."""
    if not isinstance(value, dict):
        return False
    scored = fields.find(value, _main_field_name(value, options))
    if options.ids:
        return len(options.choice_fields) == 1 or (isinstance(scored, list | str) and id_fields.is_one_row(scored))
    holds_choices = len(options.choice_fields) == 1 and isinstance(scored, list)
    holds_words = options.takes_words and as_words(scored) is not None
    return isinstance(scored, str) or conversations.looks_like_messages(scored) or holds_choices or holds_words


def _rows_of_ids(row: Fields, options: ReadOptions) -> list[TokenIds]:
    def find(name: str) -> Any:
        value = row.numbers(name) if isinstance(row, ArrowRow) and name in row else fields.find(row, name)
        return None if value is fields.MISSING else value

    flag = "--choices" if options.choice_fields else "--field"
    context = options.context_field
    names = list(options.choice_fields) or [options.text_field]
    for name, own_flag in (*((name, flag) for name in names), (context, "--context-field")):
        if name is not None and find(name) is None and fields.find(row, name) is fields.MISSING:
            raise _no_such_field(row, name, own_flag)
    of_ids = id_fields.Row(row, find)
    if len(options.choice_fields) != 1:
        return [of_ids.read(name, context, is_a_choice=len(names) > 1) for name in names]
    (name,), count = names, len(_choices(row, options))
    return [of_ids.item(name, index).read(name, context, is_a_choice=True) for index in range(count)]


def _main_field_name(row: Fields, options: ReadOptions) -> str:
    is_sharegpt = conversations.SHAREGPT_FIELD in row and row.get(MESSAGES_FIELD) is None
    uses_default = options.chat and options.field is None and not options.choice_fields
    return conversations.SHAREGPT_FIELD if uses_default and is_sharegpt else options.text_field


def _main_field(row: Fields, options: ReadOptions) -> tuple[str, Any]:
    name = _main_field_name(row, options)
    return name, _find(row, name, "--field")


def _choices(row: Fields, options: ReadOptions) -> list[tuple[str, Any]]:
    """The name and the value of each."""
    named = [(name, _find(row, name, "--choices")) for name in options.choice_fields]
    if len(named) > 1:
        return named
    ((name, value),) = named
    if isinstance(value, str):  # a table's cell holds a list as JSON
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list) or not value or conversations.looks_like_messages(value):
        raise BadRowError(
            f'the field {name!r} holds no list of choices, such as ["yes", "no"]. Give --choices such a field, '
            "or several fields with commas between them"
        )
    return [(f"{name}.{index}", choice) for index, choice in enumerate(value)]


def _item(name: str, value: Any, row: Fields, options: ReadOptions) -> ContextAndText:
    if options.context_field is None:
        if options.chat:
            return None, _within_limit(conversations.read(_not_null(name, value), row))
        return None, _text(name, conversations.from_cell(value) if options.choice_fields else value, options)
    context = _not_null(options.context_field, _find(row, options.context_field, "--context-field"))
    if options.chat or conversations.looks_like_messages(conversations.from_cell(context)):
        if options.separator is not None:
            warn("--separator has no effect after a context of messages.")
        return None, _within_limit(conversations.reply_to(context, _not_null(name, value), row))
    context = _text(options.context_field, context, options) + (options.separator or "")
    text = _text(name, value, options)
    if options.choice_fields and options.separator is None and _WORDS_WITH_NO_SPACE.fullmatch(context[-1:] + text[:1]):
        tell("no-space", "A choice follows its context with no space between them. For one, pass --separator ' '.")
    return context, text


def _example(name: str, value: Any, row: Fields, options: ReadOptions) -> ContextAndText:
    label = None if options.label_field is None else _find(row, options.label_field, "--label-field")
    words = as_words(from_cell(value)) if options.takes_words and options.context_field is None else None
    if words is not None:
        _text(name, "".join(words), options)  # only to refuse what it refuses in any text
    item: Any = _item(name, value, row, options) if words is None else (None, words)
    first, content = item
    return None, Example(content, first, label, options.label_kind)


def _find(row: Fields, name: str, flag: str) -> Any:
    value = fields.find(row, name)
    is_several_fields = isinstance(value, dict) and not conversations.looks_like_messages([value])
    if value is fields.MISSING or is_several_fields:
        raise _no_such_field(row, name, flag, is_several_fields)
    return value


def _no_such_field(row: Fields, name: str, flag: str, is_several_fields: bool = False) -> BadRowError:
    problem = f"the field {name!r} is not text" if is_several_fields else f"there is no field {name!r}"
    present = ", ".join(map(repr, itertools.islice(fields.names_for_find(row), 100)))[:300] or "none"
    has_messages = flag == "--field" and any(map(conversations.looks_like_messages, row.values()))
    chat_advice = ", or pass --chat" if has_messages and name != MESSAGES_FIELD else ""
    ids_advice = ", or pass --ids" if flag == "--field" and name == TEXT_FIELD and IDS_FIELD in row else ""
    return BadRowError(f"{problem}. The fields are: {present}. Pick one with {flag}{chat_advice}{ids_advice}")


def _not_null(name: str, value: Any) -> Any:
    if value is None:
        raise BadRowError(f"the field {name!r} is null, not text")
    return value


def _text(name: str, value: Any, options: ReadOptions) -> str:
    if conversations.looks_like_messages(value):
        raise BadRowError(f"the field {name!r} holds messages, not text. To score conversations, pass --chat")
    if isinstance(value, list) and value and isinstance(value[0], int):
        raise BadRowError(f"the field {name!r} holds numbers, not text. To score token ids, pass --ids")
    if not isinstance(_not_null(name, value), str):
        raise BadRowError(f"the field {name!r} is {value!r:.40}, not text")
    if _SURROGATE.search(value):
        raise BadRowError(f"the field {name!r} holds half of a surrogate pair, which is not Unicode")
    if options.for_score and len(value) > formats.ROW_LIMIT:
        raise BadRowError(formats.TOO_LONG.reason)
    return value


def _within_limit(conversation: Conversation) -> Conversation:
    if conversation.characters > formats.ROW_LIMIT:
        raise BadRowError(f"the conversation is past the limit of {formats.ROW_LIMIT:,} characters. Split it")
    return conversation
