"""Text to ids as `tokenizer(text)` does in transformers, for text of any length."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.scoring.windows import prepend
from onnxloss.store.manifest import ModelFacts, damaged

# Tokenising takes about 200 bytes a character, so long text goes in sections that overlap.
_SECTION_CHARACTERS = 2**15
_OVERLAP_CHARACTERS = 2**11
_AGREEING_TOKENS = 16  # two sections are joined where this many tokens on each side are the same in both


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray  # int32 [tokens]
    offsets: np.ndarray  # [tokens, 2]: the start and end of each, in characters; equal for a token that was added

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[part], self.offsets[part])

    def starting_with(self, token_id: int) -> "Tokens":
        """These tokens with `token_id` in front, unless they begin with it already."""
        if len(self.ids) and self.ids[0] == token_id:
            return self
        return Tokens(prepend(token_id, self.ids), np.insert(self.offsets, 0, values=0, axis=0))


def as_text(text: object) -> str:
    if not isinstance(text, str):
        raise OnnxLossError(f"Expected text, and got {type(text).__name__}: {text!r:.60}.")
    return text


class Tokenizer:
    """A folder's tokenizer.json. `ids_before` and `ids_after` are what it adds at the two ends of every text."""

    def __init__(self, path: Path, facts: ModelFacts) -> None:
        try:
            self._backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            raise OnnxLossError(
                f"{path.parent} has no {path.name}, so it cannot score text. Put the model's own there, "
                "export with --tokenizer, or pass token ids to `.loss`."
            ) from None
        except Exception as error:  # tokenizers raises plain Exception
            raise damaged(path, first_line(error)) from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self._facts = facts
        probe = self._backend.encode("a")
        from_text = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        self.ids_before: list[int] = probe.ids[: from_text[0]] if from_text else []
        self.ids_after: list[int] = probe.ids[from_text[-1] + 1 :] if from_text else []

    @property
    def added_bos_id(self) -> int | None:
        """The token that this tokenizer puts in front of every text."""
        return self.ids_before[0] if self.ids_before else None

    @property
    def prefix_id(self) -> int:
        """What stands before a text whose first token should count: BOS, else EOS."""
        for token_id in (self._facts.bos_token_id, self.added_bos_id, self._facts.eos_token_id):
            if token_id is not None:
                return token_id
        raise OnnxLossError(
            "This model has neither a BOS nor an EOS token, so a text's first token cannot be scored. "
            "Leave out --bos, or give a context."
        )

    def shares_vocabulary(self, other: "Tokenizer") -> bool:
        """Special tokens that only one of them has, such as the pad token of a fine-tune, make no difference."""
        mine, theirs = self._backend.get_vocab(), other._backend.get_vocab()
        differing = {token for token, _ in mine.items() ^ theirs.items()}
        in_only_one = mine.keys() ^ theirs.keys()
        return differing <= in_only_one & (self._special_tokens() | other._special_tokens())

    def encode(self, text: str, add_special_tokens: bool = True) -> Tokens:
        """A text that begins with the tokens which would be put in front does not get them twice."""
        tokens = self._encode_in_sections(as_text(text))
        if not add_special_tokens:
            return tokens
        has_them_already = tokens.ids[: len(self.ids_before)].tolist() == self.ids_before
        before, after = [] if has_them_already else self.ids_before, self.ids_after
        if not before and not after:
            return tokens
        ids = np.concatenate([np.array(before, np.int32), tokens.ids, np.array(after, np.int32)])
        offsets_before = np.zeros((len(before), 2), tokens.offsets.dtype)
        offsets_after = np.full((len(after), 2), len(text), tokens.offsets.dtype)
        return Tokens(ids, np.concatenate([offsets_before, tokens.offsets, offsets_after]))

    def decode(self, ids: np.ndarray | list[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(np.asarray(ids).tolist(), skip_special_tokens=skip_special_tokens)

    def spellings(self, ids: np.ndarray) -> list[str]:
        """The text that each token adds. A character of several tokens goes with the last of them."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        return [stream.step(self._backend, token_id) or "" for token_id in ids.tolist()]

    def _special_tokens(self) -> set[str]:
        return {token.content for token in self._backend.get_added_tokens_decoder().values() if token.special}

    def _encode_in_sections(self, text: str) -> Tokens:
        """Each section overlaps the next, and they are joined at a seam where both give the same tokens."""
        finished: list[Tokens] = []
        start, stop = 0, _SECTION_CHARACTERS
        section = self._encode_section(text, start, stop)
        first_kept = 0  # the section's tokens before this one came from the section before
        while stop < len(text):
            next_start, next_stop = stop - _OVERLAP_CHARACTERS, stop + _SECTION_CHARACTERS
            next_section = self._encode_section(text, next_start, next_stop)
            seam = _find_seam(section, next_section, near=stop - _OVERLAP_CHARACTERS // 2)
            if seam is None:  # try again with a section twice as long
                stop += stop - start
                section = self._encode_section(text, start, stop)
                continue
            index_in_section, index_in_next = seam
            finished.append(section[first_kept:index_in_section])
            section, first_kept = next_section, index_in_next
            start, stop = next_start, next_stop
        if not finished:
            return section
        finished.append(section[first_kept:])
        ids = np.concatenate([part.ids for part in finished])
        return Tokens(ids, np.concatenate([part.offsets for part in finished]))

    def _encode_section(self, text: str, start: int, stop: int) -> Tokens:
        try:  # the batch call lets other threads run
            encoding = self._backend.encode_batch([text[start:stop]], add_special_tokens=False)[0]
        except (TypeError, UnicodeError) as error:
            raise OnnxLossError(
                f"The text that begins {text[:30]!r} holds half of a surrogate pair, which is not Unicode. "
                "Repair its encoding."
            ) from error
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2) + start
        offset_type = np.uint32 if len(text) < 2**32 else np.int64
        return Tokens(np.array(encoding.ids, np.int32), offsets.astype(offset_type))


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
