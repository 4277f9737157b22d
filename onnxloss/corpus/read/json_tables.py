"""Find the rows in a JSON file that is one object, and not a list of rows. The forms are:

{"data": [{"text": "a"}, {"text": "b"}]}         a list of rows; pandas' orient="table"
{"text": {"0": "a", "1": "b"}}                   columns; pandas' default
{"text": ["a", "b"]}                             columns as lists
{"columns": ["text"], "data": [["a"], ["b"]]}    pandas' orient="split"
{"0": {"text": "a"}, "1": {"text": "b"}}         pandas' orient="index"
"""

from collections.abc import Callable
from typing import Any

from onnxloss.corpus.read.formats import Fault
from onnxloss.notices import refuse_unless_allowed

_NAMES_FOR_ROWS = ("data", "rows", "records", "examples", "instances", "samples", "documents", "items", "results")


def rows_of(
    document: dict[str, Any], file_name: str, text_field: str, is_row: Callable[[Any], bool]
) -> list[Any] | Fault | None:
    """None if it has none of these forms, or is itself a row."""
    if is_row(document):
        return None
    lists = [name for name, value in document.items() if isinstance(value, list) and any(map(is_row, value))]
    if len(lists) > 1:
        names = ", ".join(map(repr, lists))
        return Fault(f"it holds several lists of rows: {names}. Save the one that you mean in its own file", fatal=True)
    if lists:
        # A post with its replies has this form too, and then its own text is in another field.
        could_hold_text = [name for name, value in document.items() if isinstance(value, str | dict | list)]
        if lists[0] not in _NAMES_FOR_ROWS and could_hold_text != lists:
            refuse_unless_allowed(
                "guessed-format",
                f"{file_name} is one object with no text in {text_field!r}, so the items of its {lists[0]!r} would be "
                "the rows.",
                "If the object itself is the row, name its text with --field.",
            )
        return document[lists[0]]
    values = list(document.values())
    if len(values) > 1 and all(isinstance(value, dict) for value in values) and any(map(is_row, values)):
        return _with_labels(values, list(document))
    if text_field in document or text_field.partition(".")[0] in document:
        return _from_columns(document)
    return _from_split_table(document, text_field)


def _from_columns(columns: dict[str, Any]) -> list[Any] | None:
    first = next(iter(columns.values()))
    if all(isinstance(column, list) and len(column) == len(first) for column in columns.values()):
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if all(isinstance(column, dict) and column.keys() == first.keys() for column in columns.values()):
        return _with_labels([{name: column[label] for name, column in columns.items()} for label in first], list(first))
    return None


def _from_split_table(document: dict[str, Any], text_field: str) -> list[Any] | None:
    names, rows = document.get("columns"), document.get("data")
    if not isinstance(names, list) or not isinstance(rows, list) or text_field not in names:
        return None
    if not all(isinstance(row, list) and len(row) == len(names) for row in rows):
        return None
    return _with_labels([dict(zip(map(str, names), row, strict=True)) for row in rows], document.get("index"))


def _with_labels(rows: list[dict[str, Any]], labels: Any) -> list[dict[str, Any]]:
    """Each row's label becomes its field `index`, unless the labels just count from 0."""
    if not isinstance(labels, list) or len(labels) != len(rows):
        return rows
    if all(str(label) == str(number) for number, label in enumerate(labels)):
        return rows
    return [{"index": label, **row} for label, row in zip(labels, rows, strict=True)]
