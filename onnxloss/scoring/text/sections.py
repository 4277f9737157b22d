"""Tokenise a text of any length. A tokenizer takes about 200 bytes a character, so a long text goes in sections.

Each section overlaps the next, and the two are joined at a seam where both give the same tokens.
"""

import functools

import numpy as np
import tokenizers

from onnxloss.errors import OnnxLossError
from onnxloss.scoring.text.tokens import Tokens, join

_SECTION_CHARACTERS = 2**15
_OVERLAP_CHARACTERS = 2**11
_AGREEING_TOKENS = 16  # at a seam, this many tokens on each side are the same in both sections


def encode(backend: tokenizers.Tokenizer, text: str, with_words: bool = False) -> Tokens:
    """The text's own tokens, with none added."""
    encode_section = functools.partial(_encode_section, backend, text, with_words)
    finished: list[Tokens] = []
    start, stop = 0, _SECTION_CHARACTERS
    section = encode_section(start, stop)
    first_kept = 0  # the section's tokens before this one came from the section before
    while stop < len(text):
        next_start, next_stop = stop - _OVERLAP_CHARACTERS, stop + _SECTION_CHARACTERS
        next_section = encode_section(next_start, next_stop)
        seam = _find_seam(section, next_section, near=stop - _OVERLAP_CHARACTERS // 2)
        if seam is None:  # try again with a section twice as long
            stop += stop - start
            section = encode_section(start, stop)
            continue
        index_in_section, index_in_next = seam
        finished.append(section[first_kept:index_in_section])
        section, first_kept = next_section, index_in_next
        start, stop = next_start, next_stop
    return join([*finished, section[first_kept:]]) if finished else section


def _encode_section(backend: tokenizers.Tokenizer, text: str, with_words: bool, start: int, stop: int) -> Tokens:
    try:  # the batch call lets other threads run
        encoding = backend.encode_batch([text[start:stop]], add_special_tokens=False)[0]
    except (TypeError, UnicodeError) as error:
        raise OnnxLossError(
            f"The text that begins {text[:30]!r} holds half of a surrogate pair, which is not Unicode. "
            "Repair its encoding."
        ) from error
    except Exception as error:  # tokenizers raises plain Exception, as when it lacks the unknown token that it needs
        raise OnnxLossError(
            f"The tokenizer cannot split the text that begins {text[:30]!r} ({error}). Use a model for such text."
        ) from error
    offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2) + start
    offset_type = np.uint32 if len(text) < 2**32 else np.int64
    begins_word = np.diff(np.array(encoding.word_ids), prepend=-1) != 0 if with_words else None
    return Tokens(
        np.array(encoding.ids, np.int32), offsets.astype(offset_type), np.zeros(len(offsets), bool), begins_word
    )


def _find_seam(left: Tokens, right: Tokens, near: int) -> tuple[int, int] | None:
    """The index in each of the token at character `near`, if both agree around it."""
    left_index = int(np.searchsorted(left.offsets[:, 0], near))
    right_index = int(np.searchsorted(right.offsets[:, 0], near))
    if min(left_index, right_index) < _AGREEING_TOKENS:
        return None
    in_left = left[left_index - _AGREEING_TOKENS : left_index + _AGREEING_TOKENS]
    in_right = right[right_index - _AGREEING_TOKENS : right_index + _AGREEING_TOKENS]
    agree = np.array_equal(in_left.ids, in_right.ids) and np.array_equal(in_left.offsets, in_right.offsets)
    # Inside a repetition such as "aaaa...", how the tokens fall depends on where it began, far outside the overlap.
    is_repetition = len(np.unique(in_left.ids)) <= 2
    return (left_index, right_index) if agree and not is_repetition else None
