"""A row for a classifier, as it was given."""

import ast
import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

from onnxloss.errors import BadRowError
from onnxloss.scoring.chat.conversations import Conversation

Words = tuple[str, ...]

_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[^\s,'"\[\]]++"""
_PRINTED_LIST = re.compile(rf"\s*\[\s*(?:(?:{_ITEM})(?:[\s,]++|(?=\])))*+\]\s*")


@dataclass(frozen=True)
class Example:
    content: str | Conversation | Words
    first: str | None = None  # where `content` is the second text of a pair
    label: Any = None
    label_kind: str | None = None  # as in --label-kind

    @property
    def characters(self) -> int:
        content = self.content
        own = content.characters if isinstance(content, Conversation) else len("".join(content))
        return own + len(self.first or "")


def as_words(value: Any) -> Words | None:
    """None unless it is a list of texts."""
    listed = value.tolist() if hasattr(value, "tolist") else value
    is_words = isinstance(listed, list | tuple) and all(isinstance(word, str) for word in listed)
    return tuple(listed) if is_words else None


def from_cell(value: Any) -> Any:
    """A table's cell holds a list as text: in JSON, or as Python or NumPy prints it. Any other value stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    if not _PRINTED_LIST.fullmatch(value):
        return value
    try:
        items = [None if item == "nan" else ast.literal_eval(item) for item in re.findall(_ITEM, value)]
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return value
    if ... in items and len(items) > 1:
        raise BadRowError("NumPy shortened this list with dots when it was written. Save it as JSON lines or Parquet")
    return items
