"""The tokenizers of Marian and M2M100, which transformers has only in Python.

Each lets SentencePiece cut a text into pieces, and looks those up in a vocabulary of its own, which need not hold the
same ones. No tokenizer.json computes that, so theirs holds only the vocabulary and the special tokens, and
SentencePiece does the cutting here too.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from onnxloss.errors import OnnxLossError, first_line, require
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.store import model_config
from onnxloss.store.manifest import (
    SENTENCEPIECE_FILES,
    TARGET_TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    Manifest,
    ModelFacts,
    damaged,
)

_MARIAN_LANGUAGE = re.compile(">>.*?<<", re.DOTALL)  # one token, where a text begins with it


class PieceTokenizer(Tokenizer):
    def __init__(self, path: Path, facts: ModelFacts, pieces_file: Path) -> None:
        super().__init__(path, facts)
        require("sentencepiece", "This model's tokenizer", "sentencepiece")
        import sentencepiece

        try:
            self._cutter = sentencepiece.SentencePieceProcessor(model_file=str(pieces_file))
        except (OSError, RuntimeError) as error:
            raise damaged(pieces_file, first_line(error)) from error
        config = model_config.read_json(path.with_name(TOKENIZER_CONFIG_FILE))
        self._is_marian = config.get("tokenizer_class") == "MarianTokenizer"
        longest_first = sorted(self._special_tokens(), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)))

    def split(self, text: str, with_words: bool = False) -> Tokens:
        try:
            pieces = list(self._pieces(text))
        except (UnicodeError, TypeError, RuntimeError) as error:
            raise OnnxLossError(f"The text that begins {text[:30]!r} is not Unicode. Repair its encoding.") from error
        ids = [self._backend.token_to_id(piece) for piece, _, _ in pieces]
        return Tokens(
            np.array([self.unknown_id if found is None else found for found in ids], np.int32),
            np.array([span for _, *span in pieces], np.int64).reshape(-1, 2),
            np.zeros(len(pieces), bool),
        )

    def _pieces(self, text: str) -> Iterator[tuple[str, int, int]]:
        """Each with its start and its end. A special token that the text spells is one piece."""
        start = 0
        for special in self._special.finditer(text):
            yield from self._cut(text, start, special.start())
            yield special[0], *special.span()
            start = special.end()
        yield from self._cut(text, start, len(text))

    def _cut(self, text: str, start: int, stop: int) -> Iterator[tuple[str, int, int]]:
        if self._is_marian and (language := _MARIAN_LANGUAGE.match(text, start, stop)):
            yield language[0], *language.span()
            start = language.end()
        cut = self._cutter.encode(text[start:stop], return_type="offset_mapping")
        for piece, (begin, end) in zip(cut["pieces"], cut["offsets"], strict=True):
            yield piece, start + begin, start + end


def open_tokenizer(folder: Path, manifest: Manifest) -> Tokenizer:
    """That of the targets, which holds that of the sources. A file that the manifest lists must be there."""

    def has(name: str) -> bool:
        return name in manifest.files or (folder / name).exists()

    def read(name: str) -> Tokenizer:
        pieces = SENTENCEPIECE_FILES[name]
        if has(pieces):
            return PieceTokenizer(folder / name, manifest.model, folder / pieces)
        return Tokenizer(folder / name, manifest.model)

    if not has(TARGET_TOKENIZER_FILE):
        return read(TOKENIZER_FILE)
    tokenizer = read(TARGET_TOKENIZER_FILE)
    tokenizer.for_sources = read(TOKENIZER_FILE)
    return tokenizer
