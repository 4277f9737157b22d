"""A row for a classifier, as it was given."""

from dataclasses import dataclass
from typing import Any

from onnxloss.scoring.chat.conversations import Conversation

Words = tuple[str, ...]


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
