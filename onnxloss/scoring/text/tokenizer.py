"""Text to ids as `tokenizer(text)` does in transformers, without the settings that are meant for training."""

import codecs
import copy
import functools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tokenizers

from onnxloss.errors import BadRowError, OnnxLossError, first_line
from onnxloss.scoring.text import sections
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.store import chat_files, model_config
from onnxloss.store.manifest import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, ModelFacts, damaged

if TYPE_CHECKING:
    from onnxloss.scoring.chat.template import ChatTemplate

_SAMPLING_SETTINGS = ("dropout", "alpha")  # of a BPE model, and of a Unigram one
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")  # how SentencePiece names a byte
_CONTINUATION_BYTES = range(0x80, 0xC0)  # in UTF-8, all but the first byte of a character
# How a byte-level vocabulary writes those: printable bytes as themselves, and the others from U+0122 on.
_BYTE_LEVEL_CONTINUATIONS = re.compile("[\u00a1-\u00ac\u00ae-\u00bf\u0122-\u0143]*")
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_BY_CHARACTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)), start=0x100)
}
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def switch_off_training_settings(backend: tokenizers.Tokenizer) -> None:
    """Truncation and padding change the length. Dropout and sampling split a text otherwise on each run."""
    backend.no_truncation()
    backend.no_padding()
    for setting in _SAMPLING_SETTINGS:
        if getattr(backend.model, setting, None):
            setattr(backend.model, setting, None)


class Tokenizer:
    """A folder's tokenizer.json.

    `ids_before` and `ids_after` are what it adds at the two ends of every text, such as [<s>] and []. `prefix_id` is
    the token that its configs call BOS, which need not be added. `opening_ids` is the first of these two that it has.
    """

    def __init__(self, path: Path, facts: ModelFacts) -> None:
        self._backend = self._read(path, facts)
        switch_off_training_settings(self._backend)
        config = model_config.read_json(path.with_name(TOKENIZER_CONFIG_FILE))
        self._backend.encode_special_tokens = bool(config.get("split_special_tokens"))  # tokenizer.json cannot hold it
        self.truncates_left = config.get("truncation_side") == "left"
        self.facts, self._folder = facts, path.parent
        self._is_dropped: dict[str, bool] = {}
        self._texts: dict[int, str] = {}
        self.ids_before, self.ids_after = _added_ids(self._backend)
        self._for_sources: Tokenizer | None = None

    def _read(self, path: Path, facts: ModelFacts) -> tokenizers.Tokenizer:
        try:
            return tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            raise _lacks(path, facts) from None
        except Exception as error:  # tokenizers raises plain Exception
            raise damaged(path, first_line(error)) from error

    def ensure_reads_text(self) -> None:
        """`NoTokenizer` refuses."""

    @property
    def for_sources(self) -> "Tokenizer":
        """An encoder-decoder model may tokenise its sources otherwise than the targets that it scores."""
        return self._for_sources or self

    @for_sources.setter
    def for_sources(self, tokenizer: "Tokenizer") -> None:
        self._for_sources = tokenizer

    @functools.cached_property
    def with_special_tokens_as_text(self) -> "Tokenizer":
        """The same, but "</s>" in a text is four characters like any others."""
        twin = copy.copy(self)
        twin._backend = copy.deepcopy(self._backend)
        twin._backend.encode_special_tokens = True
        return twin

    @property
    def size(self) -> int:
        """With the added tokens. A model's vocabulary is often padded beyond it."""
        return self._backend.get_vocab_size()

    @property
    def added_bos_id(self) -> int | None:
        """The first token that this tokenizer puts in front of every text, whatever the configs call BOS."""
        return self.ids_before[0] if self.ids_before else None

    @property
    def prefix_id(self) -> int:
        """What lm-eval and `evaluate` put before a text: the token that is called BOS, else EOS."""
        for token_id in (self.facts.bos_token_id, self.facts.eos_token_id, self.added_bos_id):
            if token_id is not None:
                return token_id
        raise OnnxLossError(
            "This model has neither a BOS nor an EOS token, so a text's first token cannot be scored. Leave out "
            "--bos, give a context, or name a bos_token in tokenizer_config.json and export or attach again."
        )

    @property
    def opening_ids(self) -> list[int]:
        """What stands before a text whose first token should count."""
        return self.ids_before or [self.prefix_id]

    @functools.cached_property
    def unknown_id(self) -> int | None:
        """The token that stands for any characters which the vocabulary lacks."""
        model = self._backend.model
        if isinstance(model, tokenizers.models.Unigram):  # it shows this only in its stored form
            return json.loads(model.__getstate__())["unk_id"]
        return None if model.unk_token is None else self._backend.token_to_id(model.unk_token)

    @functools.cached_property
    def has_chat_template(self) -> bool:
        return chat_files.DEFAULT in chat_files.read(self._folder)

    @functools.cached_property
    def chat_template(self) -> "ChatTemplate":
        from onnxloss.scoring.chat.template import ChatTemplate

        self.ensure_reads_text()
        return ChatTemplate(self._folder)

    @functools.cached_property
    def begins_word(self) -> np.ndarray:
        """bool [the model's vocabulary]: whether a token, decoded after a letter, has a space in front."""
        letter = self.split("a").ids.tolist()
        with_space = self.decode(letter) + " "
        ids = range(min(self.size, self.facts.vocab_size))
        decoded = self._backend.decode_batch([[*letter, token_id] for token_id in ids], skip_special_tokens=False)
        begins = np.zeros(self.facts.vocab_size, bool)
        begins[: len(ids)] = [text.startswith(with_space) for text in decoded]
        return begins

    @functools.cached_property
    def splits_words(self) -> bool:
        """Whether it cuts a text into words before it looks for tokens."""
        return len(set(self._backend.encode("a b", add_special_tokens=False).word_ids)) > 1

    def shares_vocabulary(self, other: "Tokenizer") -> bool:
        """Special tokens that only one of them has, such as the pad token of a fine-tune, make no difference."""
        if isinstance(self, NoTokenizer) or isinstance(other, NoTokenizer):  # nothing says that their ids differ
            return True
        mine, theirs = self._backend.get_vocab(), other._backend.get_vocab()
        differing = {token for token, _ in mine.items() ^ theirs.items()}
        in_only_one = mine.keys() ^ theirs.keys()
        return differing <= in_only_one & (self._special_tokens() | other._special_tokens())

    def encode(self, text: str, bos: bool | None = None) -> Tokens:
        """The text's tokens, between those that the tokenizer adds.

        `bos` True puts `opening_ids` in front, and False nothing. A text that begins with them does not get them twice.
        """
        return self.opened(self.split(text), bos).before(self.ids_after, len(text))

    def split(self, text: str, with_words: bool = False) -> Tokens:
        """The text's own tokens, with none added."""
        self.ensure_reads_text()
        return sections.encode(self._backend, text, with_words)

    def split_words(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, with none added, as with `is_split_into_words`. Also the index of each token's word."""
        self.ensure_reads_text()
        try:
            encoding = self._backend.encode(list(words), is_pretokenized=True, add_special_tokens=False)
        except Exception as error:  # tokenizers raises plain Exception
            raise BadRowError(f"the tokenizer cannot split its words ({first_line(error)})") from error
        return np.array(encoding.ids, np.int32), np.array(encoding.word_ids, np.int64)

    @functools.cached_property
    def forms(self) -> dict[int, list[tuple[int | None, int]]]:
        """For one text and for two: each id that it puts around them, or None for a text, with its token type."""
        sample = _of_one_token()
        sample.post_processor = self._backend.post_processor
        forms = {}
        for count in (1, 2):
            own = sample.encode("a", "a" if count == 2 else None)
            parts = zip(own.ids, own.special_tokens_mask, own.type_ids, strict=True)
            forms[count] = [(token_id if is_added else None, type_id) for token_id, is_added, type_id in parts]
        return forms

    def between_added(self, tokens: Tokens, text_length: int) -> Tokens:
        """`tokens` with all that the tokenizer adds at both ends, even if they begin with some of it."""
        return tokens.after(self.ids_before).before(self.ids_after, text_length)

    def opened(self, tokens: Tokens, bos: bool | None = None) -> Tokens:
        """`tokens` after what goes in front of them. `encode` says what `bos` means."""
        if bos is False:
            return tokens
        front = self.opening_ids if bos else self.ids_before
        return tokens if tokens.starts_with(front) else tokens.after(front)

    def drops(self, character: str) -> bool:
        """Whether no token stands for this character, or for all its bytes. Whitespace does not count."""
        if character not in self._is_dropped:
            try:
                left = self.decode(self.split(character).ids)
            except OnnxLossError:  # it knows the character only inside words, and has no unknown token
                left = character
            is_lost = not left.strip() or ("\ufffd" in left and character != "\ufffd")
            self._is_dropped[character] = is_lost and not character.isspace()
        return self._is_dropped[character]

    def decode(self, ids: np.ndarray | Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(np.asarray(ids).tolist(), skip_special_tokens=skip_special_tokens)

    def name_of(self, token_id: int) -> str:
        """As the vocabulary writes it."""
        return self._backend.id_to_token(token_id) or ""

    def text_of(self, token_id: int) -> str:
        """What it adds to a text. A token that holds only part of a character gives U+FFFD, as in transformers."""
        if token_id not in self._texts:
            self._texts[token_id] = self.decode([*self._letter, token_id]).removeprefix(self.decode(self._letter))
        return self._texts[token_id]

    def spell(self, text: str, tokens: Tokens) -> Iterator[str]:
        """The part of `text` that each token stands for, and for an added token its name."""
        cuts = tokens.cuts(len(text))
        for token_id, is_added, start, stop in zip(tokens.ids, tokens.is_added, cuts, cuts[1:], strict=False):
            yield self.name_of(token_id) if is_added else text[start:stop]

    def bytes_of(self, token_id: int) -> bytes:
        """Those that it adds to a text in UTF-8, which may be only a part of a character."""
        text, name = self.text_of(token_id), self.name_of(token_id)
        if "\ufffd" in text and (byte := _FALLBACK_BYTE.fullmatch(name)) is not None:
            return bytes.fromhex(byte[1])
        if "\ufffd" in text and self._is_byte_level and _BYTE_BY_CHARACTER.keys() >= set(name):
            return bytes(map(_BYTE_BY_CHARACTER.__getitem__, name))
        return text.encode()

    def spellings(self, ids: np.ndarray, goes_on: bool = False, is_finished: bool = False) -> list[str]:
        """`spell` for ids without their text: what each adds when they are decoded.

        If they go on from other text, the first keeps its space. If they are finished, so is a character that they
        cut short: it is U+FFFD. A stream would hold back such bytes, and all that follows them, so it gets none.
        """
        characters = _Utf8Decoder("replace")
        spellings: list[str] = []
        stream = None if goes_on else tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        for token_id in ids.tolist():
            if not self.name_of(token_id):  # a model may have more ids than its tokenizer
                spellings.append("")
                continue
            if "\ufffd" in self.text_of(token_id):
                spellings.append(characters.decode(self.bytes_of(token_id)))
                stream = None
                continue
            if stream is None:
                if unfinished := characters.decode(b"", final=True):
                    spellings[-1] += unfinished
                stream = tokenizers.decoders.DecodeStream(self._letter, skip_special_tokens=False)
            spellings.append(stream.step(self._backend, token_id) or "")
        if is_finished and spellings:
            spellings[-1] += characters.decode(b"", final=True)
        return spellings

    def bytes_of_cut_character(self, ids: np.ndarray) -> int:
        """How many bytes at the start of `ids` finish a character that an earlier token began."""
        count = 0
        for name in map(self.name_of, ids[:3].tolist()):  # a character has at most three such bytes
            if (byte := _FALLBACK_BYTE.fullmatch(name)) is not None:
                if int(byte[1], 16) not in _CONTINUATION_BYTES:
                    break
                count += 1
                continue
            continuations = _BYTE_LEVEL_CONTINUATIONS.match(name)
            length = len(continuations[0]) if continuations and self._is_byte_level else 0
            count += length
            if length < len(name):
                break
        return count

    @functools.cached_property
    def _letter(self) -> list[int]:
        """To decode other ids after, since a text's first token may lose its space."""
        try:
            return self.split("a").ids.tolist()
        except OnnxLossError:  # it knows no letters
            return []

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        return "ByteLevel" in f"{self._backend.pre_tokenizer}{self._backend.normalizer}"

    @functools.cached_property
    def marker_ids(self) -> list[int]:
        """The special tokens, such as the end of a turn, but for the unknown token, which stands for text."""
        added = self._backend.get_added_tokens_decoder()
        return [token_id for token_id, token in added.items() if token.special and token_id != self.unknown_id]

    def _special_tokens(self) -> set[str]:
        return {token.content for token in self._backend.get_added_tokens_decoder().values() if token.special}


class NoTokenizer(Tokenizer):
    """For a folder without one. It serves rows of ids, which then spell nothing."""

    def _read(self, path: Path, facts: ModelFacts) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer(tokenizers.models.BPE())

    def text_of(self, token_id: int) -> str:
        return ""

    def ensure_reads_text(self) -> None:
        raise _lacks(self._folder / TOKENIZER_FILE, self.facts)


def _lacks(path: Path, facts: ModelFacts) -> OnnxLossError:
    advice = facts.why_no_tokenizer or "Put the model's own there, or export with --tokenizer."
    return OnnxLossError(f"{path.parent} has no {path.name}, so it scores token ids, but no text. {advice}")


def _of_one_token() -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))


def _added_ids(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """What it puts before and after a text of one token. That is made elsewhere, since it may know no letter."""
    processed = backend.post_process(_of_one_token().encode("a"))
    index = processed.special_tokens_mask.index(0)
    return processed.ids[:index], processed.ids[index + 1 :]
