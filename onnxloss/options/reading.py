"""How to read a corpus, and what to take from each of its records."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from onnxloss.errors import OnnxLossError, check_choice
from onnxloss.notices import warn
from onnxloss.options.group import Flag, Group, given

ASSISTANT = "assistant"
TEXT_FIELD, MESSAGES_FIELD, IDS_FIELD = "text", "messages", "input_ids"
FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "plain-tsv")

_reading = functools.partial(Flag, panel="Reading the text")
_parts = functools.partial(Flag, panel="Contexts, choices and regions")


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Group):
    chat: Annotated[
        bool,
        _reading(
            "Each row is a conversation. Render it with the model's chat template, and count the assistant's turns."
        ),
    ] = False
    turns: Annotated[
        str | None,
        _reading(
            "With --chat, what counts: the assistant's turns (the default), only its last one, or every token.",
            "assistant|last|all",
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("turns", self.counted_turns, (ASSISTANT, "last", "all"))

    @property
    def counted_turns(self) -> str:
        """Where a text is a conversation."""
        return ASSISTANT if self.turns is None else self.turns

    @property
    def chat_turns(self) -> str | None:
        """The two flags as one value, which is None for plain text."""
        self.refuse_turns_of_text()
        return self.counted_turns if self.chat else None

    def refuse_turns_of_text(self, has_contexts: bool = False) -> None:
        """A context may hold messages, and that makes a conversation without --chat."""
        if self.turns is not None and not self.chat and not has_contexts:
            raise OnnxLossError("--turns picks among the turns of a conversation. Pass --chat too.")


@dataclass(frozen=True, kw_only=True)
class ContentOptions(ChatOptions):
    """What a row holds: text, unless one of these says otherwise."""

    ids: Annotated[
        bool, _reading("Each row holds token ids, and perhaps labels and an attention_mask. They are fed as they are.")
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ids and (self.chat or self.turns is not None):
            raise OnnxLossError("With --ids, a row's labels say what counts. Leave out --chat and --turns.")


@dataclass(frozen=True, kw_only=True)
class FileOptions(Group):
    field: Annotated[
        str | None,
        _reading(
            "The field or column that holds the text; a.b for a nested one. Default: text (for chats, messages; for "
            "ids, input_ids)."
        ),
    ] = None
    unit: Annotated[
        str | None,
        _reading(
            "In a plain text file, whether each line is a document, or the whole file. Default: line for `score` "
            "and for ids, and file otherwise.",
            "line|file",
        ),
    ] = None
    format: Annotated[
        str | None,
        _reading(
            "The input's format: text, jsonl, json, csv, tsv, plain-tsv (whose quotes are just text), parquet or "
            "arrow. Default: what its name says."
        ),
    ] = None
    encoding: Annotated[
        str | None, _reading("The input's encoding, such as cp1252, if it is not UTF-8 and has no BOM.")
    ] = None
    skip_bad_rows: Annotated[bool, _reading("Leave out rows that cannot be read, and count them.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("unit", "line" if self.unit is None else self.unit, ("line", "file"))
        check_choice("format", "text" if self.format is None else self.format, FORMATS)


@dataclass(frozen=True, kw_only=True)
class SourceField(Group):
    context_field: Annotated[
        str | None,
        _reading("The field that holds an encoder-decoder model's source, or the first text of a classifier's pair."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class LabelKind(Group):
    label_kind: Annotated[
        str | None,
        _reading(
            "What the labels are, where that could be in doubt: names, numbers, or a 0 or 1 for each class.",
            "name|number|vector",
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_kind is not None:
            check_choice("--label-kind", self.label_kind, ("name", "number", "vector"))


@dataclass(frozen=True, kw_only=True)
class LabelOptions(LabelKind):
    label_field: Annotated[
        str | None, _reading("For a classifier, the field that holds each row's right answer, by name or by number.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_kind is not None and self.label_field is None:
            raise OnnxLossError("--label-kind says how --label-field is read. Pass that too.")


@dataclass(frozen=True, kw_only=True)
class RowOptions(LabelOptions, FileOptions, ContentOptions):
    """Those of `score`."""

    context_field: Annotated[
        str | None,
        _parts(
            "The field that holds a prompt, as text or as messages, or an encoder-decoder model's source. The model "
            "reads it, and it is not scored. For a classifier, the first text of a pair."
        ),
    ] = None
    choices: Annotated[
        str | Sequence[str] | None,
        _parts(
            "Score each of these fields, or each item of one field that holds a list, and name the likeliest.",
            "A,B",
            typed=str,
        ),
    ] = None
    separator: Annotated[
        str | None, _parts("Put this text, such as a space, between the context and what follows it.")
    ] = None
    group_by: Annotated[
        str | Sequence[str] | None,
        _parts(
            "Join consecutive rows that agree in these fields into one text. Each row gets its part's figures.",
            "A,B",
            typed=str,
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.choices and self.field is not None:
            raise OnnxLossError("--choices names the fields to score. Leave out --field.")
        if self.ids and (self.separator is not None or self.group_by):
            raise OnnxLossError("--separator and --group-by join plain texts. Leave them out, or leave out --ids.")
        if self.separator is not None and (self.context_field is None or self.chat):
            raise OnnxLossError("--separator goes after a context of plain text. Pass --context-field, and no --chat.")
        if self.group_by and (self.chat or self.choices or self.context_field):
            raise OnnxLossError("--group-by joins plain texts. Leave out --chat, --choices and --context-field.")
        if self.group_by and self.skip_bad_rows:
            raise OnnxLossError("With --group-by, a skipped row would leave a hole in a text. Drop --skip-bad-rows.")

    @property
    def choice_fields(self) -> tuple[str, ...]:
        return _field_names(self.choices)

    @property
    def group_fields(self) -> tuple[str, ...]:
        return _field_names(self.group_by)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(RowOptions):
    """What a reader is given. Each job has some of these fields, and makes one with `part`."""

    for_score: bool = False  # it reads text by the line, and holds even a whole file to the limit of a row
    as_examples: bool = False  # for a classifier
    takes_words: bool = False  # in place of a text, a row may hold a list of them

    @property
    def text_field(self) -> str:
        """The field that is scored, or the first of them."""
        if self.choice_fields:
            return self.choice_fields[0]
        if self.field is not None:
            return self.field
        return MESSAGES_FIELD if self.chat else IDS_FIELD if self.ids else TEXT_FIELD

    @property
    def text_unit(self) -> str:
        """What one record is in a text file."""
        return self.unit or ("line" if self.for_score or self.ids else "file")

    def warn_if_unused(self, reason: str) -> None:
        """For a command that reads no file with these options."""
        for name in given(dataclasses.replace(self, chat=False, ids=False, turns=None, for_score=False)):
            warn(f"--{name.replace('_', '-')} has no effect, since {reason}.")


def _field_names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    """A list, or one text with commas."""
    return tuple(names.split(",") if isinstance(names, str) else names or ())
