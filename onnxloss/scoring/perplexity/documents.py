"""What a corpus can consist of, for `perplexity` and `compare`."""

from dataclasses import dataclass

from onnxloss.scoring.chat.conversations import Document
from onnxloss.scoring.rows.examples import Example
from onnxloss.scoring.text.token_ids import TokenIds


@dataclass(frozen=True)
class Pair:
    """For an encoder-decoder model."""

    source: str
    target: str


AnyDocument = Document | Pair | TokenIds | Example


def as_document(context: str | None, document: Document | TokenIds | Example) -> AnyDocument:
    return document if context is None or not isinstance(document, str) else Pair(context, document)
