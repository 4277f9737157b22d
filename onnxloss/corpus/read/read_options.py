"""The flags that say how to read a corpus, and what to take from each of its records."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from onnxloss.corpus.read import csv_format, sources
from onnxloss.errors import OnnxLossError, check_choice
from onnxloss.notices import warn
from onnxloss.scoring.chat import conversations

TEXT_FIELD = "text"


def field_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """For `choices` and `group_by`, which take a list, or one text with commas."""
    return tuple(given.split(",") if isinstance(given, str) else given or ())


@dataclass(frozen=True)
class ReadOptions:
    """Each field but `for_score` is a flag. corpus/run/run_identity.py stores them."""

    field: str | None = None  # read it as `text_field`
    context_field: str | None = None
    unit: str | None = None  # read it as `text_unit`
    format: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    for_score: bool = False  # it reads text by the line, and holds even a whole file to `formats.ROW_LIMIT`
    chat: bool = False
    choices: tuple[str, ...] = ()
    separator: str | None = None  # between a context and what follows it
    group_by: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        check_choice("unit", self.text_unit, ("line", "file"))
        if self.format is not None:
            check_choice(
                "format", self.format, [*dict.fromkeys(sources.FORMAT_BY_SUFFIX.values()), csv_format.PLAIN_TSV]
            )
        if self.choices and self.field is not None:
            raise OnnxLossError("--choices names the fields to score. Leave out --field.")
        if self.separator is not None and (self.context_field is None or self.chat):
            raise OnnxLossError("--separator goes after a context of plain text. Pass --context-field, and no --chat.")
        if self.group_by and (self.chat or self.choices or self.context_field):
            raise OnnxLossError("--group-by joins plain texts. Leave out --chat, --choices and --context-field.")
        if self.group_by and self.skip_bad_rows:
            raise OnnxLossError("With --group-by, a skipped row would leave a hole in a text. Drop --skip-bad-rows.")

    @property
    def text_field(self) -> str:
        """The field that is scored, or the first of them."""
        if self.choices:
            return self.choices[0]
        if self.field is not None:
            return self.field
        return conversations.FIELD if self.chat else TEXT_FIELD

    @property
    def text_unit(self) -> str:
        """What one record is in a text file. Unless the user says, a line for `score`, and otherwise the file."""
        return self.unit or ("line" if self.for_score else "file")

    def warn_if_unused(self, reason: str) -> None:
        """For a command that reads no file with these options."""
        for name, value in vars(dataclasses.replace(self, chat=False, for_score=False)).items():
            if value != getattr(ReadOptions, name):
                warn(f"--{name.replace('_', '-')} has no effect, since {reason}.")
