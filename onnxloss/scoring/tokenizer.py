"""Text to ids as `tokenizer(text)` does in transformers, for text of any length."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.scoring.request import starting_with
from onnxloss.store import manifest

# Tokenising takes about 200 bytes a character, so long text goes in pieces that overlap.
_PIECE = 2**15
_OVERLAP = 2**11
_AGREEMENT = 16


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray  # int32 [tokens]
    offsets: np.ndarray  # [tokens, 2]: characters of the text; empty for a token that was added

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[part], self.offsets[part])

    def after(self, token: int) -> "Tokens":
        """These tokens behind `token`, unless they begin with it."""
        if len(self.ids) and self.ids[0] == token:
            return self
        return Tokens(starting_with(token, self.ids), np.insert(self.offsets, 0, 0, axis=0))


def as_text(text: object) -> str:
    if not isinstance(text, str):
        raise OnnxLossError(f"Expected text, and got {type(text).__name__}: {text!r:.60}.")
    return text


class Tokenizer:
    def __init__(self, path: Path, facts: manifest.ModelFacts) -> None:
        try:
            self._backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            raise OnnxLossError(
                f"{path.parent} has no {path.name}, so it cannot score text. Put the model's own there, "
                "export with --tokenizer, or pass token ids to `.loss`."
            ) from None
        except Exception as error:  # tokenizers raises plain Exception
            raise manifest.damaged(path, first_line(error)) from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._facts = facts
        probe = self._backend.encode("a")
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self._before = probe.ids[: own[0]] if own else []
        self._after = probe.ids[own[-1] + 1 :] if own else []

    @property
    def added_bos(self) -> int | None:
        """The token that this tokenizer puts in front of every text."""
        return self._before[0] if self._before else None

    @property
    def prefix(self) -> int:
        """What stands before a text whose first token should count: BOS, else EOS."""
        for token in (self._facts.bos_token_id, self.added_bos, self._facts.eos_token_id):
            if token is not None:
                return token
        raise OnnxLossError(
            "This model has neither a BOS nor an EOS token, so a text's first token cannot be scored. "
            "Leave out --bos, or give a context."
        )

    def shares_vocabulary(self, other: "Tokenizer") -> bool:
        """Special tokens that only one of them has, such as the pad token of a fine-tune, make no difference."""
        mine, theirs = self._backend.get_vocab(), other._backend.get_vocab()
        special = {
            token.content
            for tokenizer in (self, other)
            for token in tokenizer._backend.get_added_tokens_decoder().values()
            if token.special
        }
        return all(word in special and (word in mine) != (word in theirs) for word, _ in mine.items() ^ theirs.items())

    def encode(self, text: str, special: bool = True) -> Tokens:
        tokens = self._plain(as_text(text))
        if not special:
            return tokens
        before = [] if tokens.ids[: len(self._before)].tolist() == self._before else self._before
        if not before and not self._after:
            return tokens
        ids = np.concatenate([np.array(before, np.int32), tokens.ids, np.array(self._after, np.int32)])
        edges = ((len(before), len(self._after)), (0, 0))
        return Tokens(ids, np.pad(tokens.offsets, edges, constant_values=((0, len(text)), (0, 0))))

    def decode(self, ids: np.ndarray | list[int], special: bool = True) -> str:
        return self._backend.decode(np.asarray(ids).tolist(), skip_special_tokens=not special)

    def pieces(self, ids: np.ndarray) -> list[str]:
        """The text that each token adds. A character of several tokens goes with the last of them."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        return [stream.step(self._backend, token) or "" for token in ids.tolist()]

    def _plain(self, text: str) -> Tokens:
        """Pieces are joined where both give the same run of tokens. Without such a run, the piece grows."""
        done: list[Tokens] = []
        start, stop, skip = 0, _PIECE, 0
        piece = self._piece(text, start, stop)
        while stop < len(text):
            following = self._piece(text, stop - _OVERLAP, stop + _PIECE)
            if (seam := _seam(piece, following, stop - _OVERLAP // 2)) is None:
                stop += stop - start
                piece = self._piece(text, start, stop)
                continue
            done.append(piece[skip : seam[0]])
            piece, skip = following, seam[1]
            start, stop = stop - _OVERLAP, stop + _PIECE
        if not done:
            return piece
        done.append(piece[skip:])
        return Tokens(np.concatenate([p.ids for p in done]), np.concatenate([p.offsets for p in done]))

    def _piece(self, text: str, start: int, stop: int) -> Tokens:
        try:  # the batch call lets other threads run
            encoding = self._backend.encode_batch([text[start:stop]], add_special_tokens=False)[0]
        except (TypeError, UnicodeError) as error:
            raise OnnxLossError(
                f"The text that begins {text[:30]!r} holds half of a surrogate pair, which is not Unicode. "
                "Repair its encoding."
            ) from error
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2) + start
        return Tokens(np.array(encoding.ids, np.int32), offsets.astype(np.uint32 if len(text) < 2**32 else np.int64))


def _seam(left: Tokens, right: Tokens, near: int) -> tuple[int, int] | None:
    """Indices into both at which they agree, around character `near`, and not inside a repetition."""
    i, j = (int(np.searchsorted(tokens.offsets[:, 0], near)) for tokens in (left, right))
    if min(i, j) < _AGREEMENT:
        return None
    a, b = left[i - _AGREEMENT : i + _AGREEMENT], right[j - _AGREEMENT : j + _AGREEMENT]
    same = np.array_equal(a.ids, b.ids) and np.array_equal(a.offsets, b.offsets)
    return (i, j) if same and len(np.unique(a.ids)) > 2 else None
