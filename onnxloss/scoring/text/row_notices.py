"""What a single row must say about its figures, because something changed what they mean."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from onnxloss.notices import Notice, tell

UNREADABLE = "unreadable"
UNREADABLE_CONTEXT = "unreadable-context"
CUT_CONTEXT = "cut-context"
BLANK_SOURCE = "blank-source"
TOKENISED_APART = "tokenised-apart"
HOLDS_MASK = "holds-mask"
OTHER_WHITESPACE = "other-whitespace"
NO_TURN = "no-turn"
CUT_TEXT = "cut-text"
IN_WINDOWS = "in-windows"
UNREADABLE_TEXT = "unreadable-text"

# What it costs to spell out a byte with no model at all. Wherever texts or tokenizers compete, text that the model did
# not predict is charged this, so that none wins by it.
NATS_FOR_A_BYTE = math.log(256)

_MESSAGES = {
    UNREADABLE: (
        "{amount:,} byte(s) of the scored text are characters that the tokenizer lacks or drops. The model does not "
        "predict them, so the loss is too low."
    ),
    UNREADABLE_CONTEXT: "The context holds characters that the tokenizer lacks, so the model does not read all of it.",
    CUT_CONTEXT: "The context does not fit in the window, so it loses its beginning: {amount:,} token(s).",
    BLANK_SOURCE: "The source is blank, so the target is scored with nothing to go on.",
    TOKENISED_APART: "The continuation changes the end of its context, as an accent does. It is tokenised apart.",
    HOLDS_MASK: "{amount:,} byte(s) of the text spell a mask or another special token, and are not scored.",
    OTHER_WHITESPACE: (
        "--word-boundary takes a space as the end of a word. Beside a line break or a tab, the two words' corrections "
        "cancel, and neither means much alone."
    ),
    NO_TURN: "The conversation has no turn of the assistant's to score. --turns all counts every role.",
    CUT_TEXT: "The text does not fit in the window, so it is cut: {amount:,} token(s) are not read.",
    IN_WINDOWS: "The text does not fit in the window, so each word is classified with only the text around it.",
    UNREADABLE_TEXT: "The text holds characters that the tokenizer lacks, so the model does not read all of it.",
}


@dataclass(frozen=True)
class RowNotice(Notice):
    amount: int | None = None  # the number in the message, if it has one


def flag(kind: str, applies: bool) -> list[RowNotice]:
    return [RowNotice(kind, _MESSAGES[kind])] if applies else []


def counted(kind: str, amount: int) -> list[RowNotice]:
    return [RowNotice(kind, _MESSAGES[kind].format(amount=amount), int(amount))] if amount else []


def charge(of_one_row: Iterable[RowNotice]) -> float:
    """In nats, for the text that they say was not predicted."""
    return NATS_FOR_A_BYTE * sum(notice.amount or 0 for notice in of_one_row if notice.kind in (UNREADABLE, HOLDS_MASK))


class RowCounts:
    """Sums the notices of many rows into one for each kind."""

    def __init__(self) -> None:
        self.rows: Counter[str] = Counter()
        self._amounts: Counter[str] = Counter()

    def add(self, of_one_row: Iterable[RowNotice]) -> None:
        kinds = {}  # in order
        for notice in of_one_row:
            kinds[notice.kind] = 1
            self._amounts[notice.kind] += notice.amount or 0
        self.rows.update(kinds)

    def tell(self, noun: str) -> None:
        for kind, count in self.rows.items():
            tell(kind, f"In {count:,} {noun}(s): {_MESSAGES[kind].format(amount=self._amounts[kind])}")
