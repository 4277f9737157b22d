"""Correct a word's loss for where the word ends, after Pimentel and Meister (2024).

Most tokenizers mark the start of a word. So a word's tokens say that a word begins, which belongs to the end of the
word before, and they do not say that this one ends. With B for the tokens that begin a word, and EOS:

    corrected loss = loss + log P(B) before its first token - log P(B) after its last

A text's first word often has no such mark. Before it, the tokens that do not begin a word stand in for B.
"""

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.request import Request
from onnxloss.scoring.text.tokenizer import Tokenizer

_BOUNDARY, _INSIDE = 0, 1  # the columns of `token_sets`


def token_sets(tokenizer: Tokenizer, eos_id: int | None) -> np.ndarray:
    """[vocabulary, 2], for the head: B, and the tokens that do not begin a word."""
    begins_word = tokenizer.begins_word
    if not begins_word.any():
        raise OnnxLossError("No token of this tokenizer begins with a space. Leave out --word-boundary.")
    sets = np.stack([begins_word, ~begins_word], axis=1).astype(np.float32)
    if eos_id is not None:
        sets[eos_id, _BOUNDARY] = 1
    return sets


def after_the_end(last_window: Request, window: int) -> Request:
    """Asks for the prediction after a text's last token. Its target means nothing."""
    ids = np.concatenate([last_window.lead_in, last_window.targets])[-window:]
    return Request(ids, positions=np.array([len(ids) - 1]), targets=ids[-1:])


def terms(tokenizer: Tokenizer, ids: np.ndarray, set_log_probs: np.ndarray, scores_first_word: bool) -> TargetValues:
    """For each target, the two terms of a word that would start or end with it.

    `set_log_probs` is [targets + 1, 2]: at each target, and then after the end.
    """
    before = set_log_probs[:-1, _BOUNDARY].copy()
    if scores_first_word and not tokenizer.begins_word[ids[0]]:
        before[0] = set_log_probs[0, _INSIDE]
    return {"boundary_before": before, "boundary_after": set_log_probs[1:, _BOUNDARY]}


def has_other_whitespace(text: str) -> bool:
    return any(character.isspace() and character != " " for character in set(text.strip()))
