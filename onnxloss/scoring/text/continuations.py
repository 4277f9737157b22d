"""Tokenise a context and its continuation, so that the scored tokens spell all of the continuation.

1. The context's trailing spaces move to the continuation, since tokenizers put a space with the next word. A line
   break or a tab before them stays, if a token ends with it. If not, all the trailing whitespace moves.
2. The two are tokenised together, and split where the context ends.
3. If one token spans that place, as " Paris" does for (" Par", "is"), the continuation is tokenised apart.

The context gets what the tokenizer adds in front. Nothing is added at the end: the text may go on.
"""

from typing import NamedTuple

import numpy as np

from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens

# Many tokenizers begin a text with a space of their own, which would turn "is" into " is". So a continuation is
# tokenised behind a short lead, which is then dropped. Some lead will not merge with it. WordPiece needs a letter.
_LEADS = ("", "\n", "0", "q", "z", "x", "Q", ".", "|")


class Split(NamedTuple):
    context_ids: np.ndarray  # at least one
    tokens: Tokens  # the continuation's, with offsets into it
    changes_context: bool = False  # as an accent does, which belongs to the context's last letter


def split(tokenizer: Tokenizer, context: str, continuation: str) -> Split:
    together = tokenizer.split(context + continuation)
    for kept in dict.fromkeys((context.rstrip(" "), context.rstrip())):
        context_tokens = tokenizer.split(kept)
        if not context_tokens:  # the opening ids stand in for it, also where the continuation spells them
            opened, opening_length = tokenizer.opened(together, bos=True), len(tokenizer.opening_ids)
            return Split(opened.ids[:opening_length], opened[opening_length:].shifted(-len(context)))
        whitespace = context[len(kept) :]
        count = _find_split(tokenizer, together, context_tokens, len(kept), whitespace + continuation)
        if count is not None:
            return Split(tokenizer.opened(together[:count]).ids, together[count:].shifted(-len(context)))

    wanted = tokenizer.decode(together.ids)
    apart, spells_it = _tokenise_apart(tokenizer, context_tokens, whitespace + continuation, wanted)
    return Split(tokenizer.opened(context_tokens).ids, apart.shifted(-len(whitespace)), not spells_it)


def _find_split(tokenizer: Tokenizer, whole: Tokens, start: Tokens, start_length: int, rest: str) -> int | None:
    """Where in `whole` the tokens of `rest` begin. None if a token spans that place.

    `whole` is the tokens of a text: `start_length` characters, then `rest`. `start` is those of the first part alone.
    """
    count = len(start)
    if not count:
        return 0
    if whole.starts_with(start.ids.tolist()):
        # The same id can still stand for more text: an unknown token takes in further unknown characters. That spans
        # the place. A special token that swallows the whitespace after it does not.
        taken_from_rest = rest[: max(int(whole.offsets[count - 1, 1]) - start_length, 0)]
        is_unknown = start.ids[-1] == tokenizer.unknown_id
        return None if taken_from_rest.strip() or (taken_from_rest and is_unknown) else count
    count = int(np.searchsorted(whole.offsets[:, 1], start_length, side="right"))  # the rest changed the start's tokens
    return count if count and tokenizer.decode(whole.ids[:count]) == tokenizer.decode(start.ids) else None


def _tokenise_apart(tokenizer: Tokenizer, context: Tokens, continuation: str, wanted: str) -> tuple[Tokens, bool]:
    """Tokens for `continuation` that, after those of `context`, decode to `wanted`; or the nearest, and False."""
    candidates = []
    for lead in _LEADS:
        whole = tokenizer.split(lead + continuation)
        count = _find_split(tokenizer, whole, tokenizer.split(lead), len(lead), continuation)
        if count is None:
            continue
        tokens = whole[count:].shifted(-len(lead))
        decoded = tokenizer.decode(np.concatenate([context.ids, tokens.ids]))
        if decoded == wanted:
            return tokens, True
        candidates.append((abs(len(decoded) - len(wanted)), tokens))
    # As when a context ends in half of a word that is unknown, or in a letter that takes the continuation's accent.
    return min(candidates, key=lambda candidate: candidate[0])[1], False
