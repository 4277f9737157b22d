"""Check the texts that a caller passes in Python."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onnxloss.errors import OnnxLossError


def as_items(given: Any) -> Iterable[Any]:
    """One text as a list of one; any other collection as it is."""
    if isinstance(given, str):
        return [given]
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise OnnxLossError(f"Expected a text or a list of texts, and got {type(given).__name__}.")
    return given


def as_texts(given: Any, name: str = "texts") -> Iterator[str]:
    """`given` is checked at once, and each of its texts as it is read."""
    refuse_table(given)
    return (_checked(text, f"index {index} of {name}") for index, text in enumerate(as_items(given)))


def as_pairs(given: Any) -> list[tuple[str, str]]:
    refuse_table(given, advice='Pass two columns, such as zip(table["context"], table["text"])')
    pairs = []
    for index, pair in enumerate(as_items(given)):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise OnnxLossError(f"Expected a list of (context, continuation) pairs, and index {index} is {pair!r:.60}.")
        context, continuation = (_checked(text, f"index {index} of pairs") for text in pair)
        pairs.append((context, continuation))
    return pairs


def refuse_table(given: Any, advice: str = 'Pass one column, such as table["text"]') -> None:
    """To go through a pandas DataFrame gives the names of its columns, which would be scored."""
    if hasattr(type(given), "columns") or hasattr(type(given), "column_names"):
        raise OnnxLossError(f"This {type(given).__name__} is a whole table. {advice}.")


def _checked(text: object, place: str) -> str:
    if not isinstance(text, str):
        raise OnnxLossError(
            f"Expected text at {place}, and got {type(text).__name__}: {text!r:.60}. Drop or fill missing values first."
        )
    return text
