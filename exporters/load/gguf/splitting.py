"""How each byte-level tokenizer cuts a text before it merges. A GGUF file has only a name for that."""

from dataclasses import dataclass

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_words(digits: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    takes_whole_words: bool = False  # a piece that is a token stays one, whatever the merges would make of it
    adds_bos: bool = False  # where the file does not say
    composes: bool = False  # the text is put in NFC first, as the model's own tokenizer does and llama.cpp does not


_NAMES = {
    Splitting((_GPT_2,)): "gpt-2 phi-2",
    Splitting((_DIGIT, _GPT_2)): "smollm starcoder refact",
    Splitting((_by_words(_THREE_DIGITS),), takes_whole_words=True, adds_bos=True): "llama3 llama-v3 llama-bpe",
    Splitting((_by_words(_THREE_DIGITS),)): "dbrx smaug-bpe",
    Splitting((_by_words(_DIGIT),), composes=True): "qwen2 deepseek-r1-qwen",
    Splitting((_by_case("", _DIGIT),), takes_whole_words=True, adds_bos=True): "tekken",
    Splitting((_by_case(f"{_ENDINGS}?", _THREE_DIGITS),)): "gpt-4o",
}
BY_NAME = {name: splitting for splitting, names in _NAMES.items() for name in names.split()}
