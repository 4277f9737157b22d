"""The most that one request may ask, and all of them together. docs/server.md lists these."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.serving.errors import HttpError

BODY_BYTES = 2**23
NESTING = 64
LISTS_AND_OBJECTS = 2**16
TOKENS = 2**19  # in all the texts of a request
READ_TOKENS = 2**21  # in all its windows, which may overlap
ROWS = 2**16  # texts, windows of a text, or masked copies of one
LOG_PROBS = 2**24  # in a reply; see `BYTES_OF_A_LOG_PROB`
OBJECTS = 2**20  # tokens and alternatives in the lists of /score
TOP_K = 1000
NEW_TOKENS = 4096  # of one choice
DEFAULT_MAX_LENGTH = 2**15

REQUESTS = 512  # in flight
QUEUE_BYTES = 2**30  # what their bodies and replies take in memory
SMALL_BYTES = 2**21  # a request that takes no more is let in regardless
SECONDS_TO_WAIT = 60  # for a client to send its body, or to take a part of its reply

# In memory.
BYTES_OF_A_BODY_BYTE = 16
BYTES_OF_A_LOG_PROB = 12
BYTES_OF_AN_OBJECT = 256

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_PIECE_CHARACTERS = 2**15
_TOKENS_FROM_A_CUT = 8  # at most, more than a piece would have inside its text
_BYTES_OF_A_CHARACTER = 4  # at most, and so its tokens


def refuse_past(limit: int, count: int, what: str, fix: str = "Send it in several parts") -> None:
    if count > limit:
        raise HttpError(f"The request is past the limit of {limit:,} {what}. {fix}.", status=413, code="too_large")


def check_structure(body: bytes) -> None:
    """Before it is parsed, since each of its lists then takes many times its bytes."""
    brackets = np.frombuffer(_STRING.sub(b"", body).translate(None, _NOT_BRACKETS), np.uint8)
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    refuse_past(LISTS_AND_OBJECTS, int(opens.sum()), "lists and objects")
    depths = np.cumsum(np.where(opens[: 2 * LISTS_AND_OBJECTS], 1, -1))
    refuse_past(NESTING, int(depths.max(initial=0)), "levels of nesting", "Flatten it")


def has_more_tokens(limit: int, tokenizer: Tokenizer, given: Any) -> bool:
    """Whether the texts and ids in a part of a body certainly do. It stops tokenising as soon as that is so."""
    leaves = list(_leaves(given))
    texts = [leaf for leaf in leaves if isinstance(leaf, str)]
    count = sum(isinstance(leaf, int) for leaf in leaves)
    if count + _BYTES_OF_A_CHARACTER * sum(map(len, texts)) <= limit:
        return False
    for text in texts:
        for start in range(0, len(text), _PIECE_CHARACTERS):
            if count > limit:
                return True
            count += len(tokenizer.split(text[start : start + _PIECE_CHARACTERS])) - (
                _TOKENS_FROM_A_CUT if start else 0
            )
    return count > limit


def _leaves(value: Any) -> Iterator[Any]:
    """A row's labels and masks only repeat its ids."""
    if isinstance(value, dict):
        value = [own for name, own in value.items() if not name.endswith(("labels", "mask", "masks", "position_ids"))]
    if not isinstance(value, list):
        yield value
        return
    for item in value:
        yield from _leaves(item) if isinstance(item, list | dict) else [item]
