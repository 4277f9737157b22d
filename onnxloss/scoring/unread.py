"""Count the text that a tokenizer cannot read. The model never predicts it, so its loss comes out too low."""

from dataclasses import dataclass

from onnxloss.notices import warn
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.scoring.tokens import Tokens


@dataclass(frozen=True)
class Unread:
    unknown_tokens: int = 0
    dropped_characters: int = 0  # besides whitespace

    def __add__(self, other: "Unread") -> "Unread":
        return Unread(self.unknown_tokens + other.unknown_tokens, self.dropped_characters + other.dropped_characters)

    def warn(self, token_count: int) -> None:
        consequence = "The model does not predict that text, so the loss and the bits per byte are too low."
        if self.unknown_tokens:
            share = min(self.unknown_tokens / max(token_count, 1), 1)
            warn(
                f"{self.unknown_tokens:,} token(s), {100 * share:.3g}% of those scored, are the unknown token, which "
                f"stands for characters that the tokenizer lacks. {consequence}"
            )
        if self.dropped_characters:
            warn(f"The tokenizer dropped {self.dropped_characters:,} character(s). {consequence}")


def count(tokenizer: Tokenizer, text: str, tokens: Tokens, part: slice = slice(None)) -> Unread:
    """`tokens` are those of text[part], with offsets into all of `text`."""
    unknown_count = 0
    if tokenizer.unknown_id is not None:
        name = tokenizer.name_of(tokenizer.unknown_id)
        spans = tokens.offsets[(tokens.ids == tokenizer.unknown_id) & ~tokens.is_added].tolist()
        unknown_count = sum(text[start:stop].strip() != name for start, stop in spans)  # unless the text spells it
    own_text = text[part]
    return Unread(unknown_count, sum(map(own_text.count, filter(tokenizer.drops, set(own_text)))))
