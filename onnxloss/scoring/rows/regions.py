"""Score one text that comes in parts, such as the regions of a stimulus, and give each part its own figures."""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxloss.scoring.rows.answered import AnsweredText
from onnxloss.scoring.rows.scores import first_tokens
from onnxloss.scoring.text import scored_text
from onnxloss.scoring.text.tokenizer import Tokenizer


def join(parts: Sequence[str]) -> str:
    """With just one space between two parts. So a part loses the spaces at its ends, and a blank one is left out."""
    return " ".join(part.strip(" ") for part in parts if part.strip())


def split(tokenizer: Tokenizer, whole: AnsweredText, parts: Sequence[str]) -> Iterator[AnsweredText]:
    """`whole` is the answer for `join(parts)`. The offsets of each result count from the start of its own part."""
    # Where each part that is not blank ends in the joined text, in characters.
    ends = np.cumsum([len(part.strip(" ")) + 1 for part in parts if part.strip()], dtype=np.int64) - 1
    bounds = first_tokens(whole.tokens.offsets[:, 0], ends)
    targets_before = np.concatenate([[0], np.cumsum(whole.is_target)])
    number = 0  # among the parts that are not blank
    for part in parts:
        start = stop = offset = 0
        if part.strip():
            start, stop = bounds[number], bounds[number + 1]
            offset = ends[number] - len(part.rstrip(" "))  # where it would begin, had it kept its leading spaces
            number += 1
        values = {name: array[targets_before[start] : targets_before[stop]] for name, array in whole.values.items()}
        tokens, is_target, unread = whole.tokens[start:stop].shifted(-offset), whole.is_target[start:stop], whole.unread
        if unread.bytes:
            unread = scored_text.measure(tokenizer, part, tokens, is_target).unread
        yield AnsweredText(part, tokens, is_target, values, unread, whole.other_notices)
