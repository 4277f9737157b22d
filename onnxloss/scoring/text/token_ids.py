"""A row that comes as token ids. They are fed as they are: nothing is tokenised, and nothing is added."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloss.errors import BadRowError
from onnxloss.graph.contract import IGNORE
from onnxloss.options.reading import IDS_FIELD
from onnxloss.scoring.perplexity import windows
from onnxloss.scoring.request import Request
from onnxloss.scoring.tensors import unwrapped
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.store.manifest import ModelFacts

NO_LABELS = "no row has two ids, with a label for the second that is not -100. Check the input and --field."
_CHARACTERS_FOR_A_TOKEN = 4
_NUMBERS_AS_TEXT = re.compile(r"[-\d\s,]*", re.ASCII)
_MASKS_OF_TARGETS = ("completion_mask", "assistant_masks")  # trl's, and those of transformers' chat templates
_NO_IDS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class TokenIds:
    """The first three are [columns], and have the meaning that they have for model.onnx."""

    ids: np.ndarray
    labels: np.ndarray
    is_real: np.ndarray
    context: np.ndarray | None = None  # ids that are fed first, and are not scored

    @property
    def characters(self) -> int:
        """About those of its text."""
        return _CHARACTERS_FOR_A_TOKEN * (len(self.ids) + len(self._context))

    @property
    def is_target(self) -> np.ndarray:
        """[columns]. A label counts when it is not IGNORE, and its token and the one before it are real."""
        follows_a_token = np.concatenate([[len(self._context) > 0], self.is_real])[:-1]
        if len(self._context) and self.is_real.any():  # padding may lie between the context and the rest
            follows_a_token[self.is_real.argmax()] = True
        return (self.labels != IGNORE) & self.is_real & follows_a_token

    @property
    def whole(self) -> Request:
        """Without padding, and in one piece, however long."""
        ids = np.concatenate([self._context, self.ids[self.is_real]])
        positions = np.flatnonzero(self.is_target[self.is_real]) + len(self._context) - 1
        return Request(ids.astype(np.int32), positions, self.labels[self.is_target].astype(np.int32))

    @property
    def has_prompt(self) -> bool:
        """Whether some token, besides the very first, is only there to be read."""
        return len(self._context) > 0 or int(self.is_target.sum()) < int(self.is_real.sum()) - 1

    @property
    def _context(self) -> np.ndarray:
        return _NO_IDS if self.context is None else self.context

    def check(self, facts: ModelFacts) -> None:
        named = (
            ("the context's id", self._context, True, facts.input_vocab_size),
            ("the id", self.ids, self.is_real, facts.input_vocab_size),
            ("the label", self.labels, self.is_real & (self.labels != IGNORE), facts.vocab_size),
        )
        for name, values, matters, limit in named:
            outside = np.flatnonzero(matters & ((values < 0) | (values >= limit)))
            if len(outside):
                raise BadRowError(
                    f"{name} at index {outside[0]} is {values[outside[0]]}, and the model's vocabulary has "
                    f"{limit:,} ids, from 0. Use the ids of the model's own tokenizer"
                )

    def requests(self, windowing: windows.Windowing, bos_id: int | None) -> list[Request]:
        """In the windows that its text would get."""
        whole = self.whole
        if len(self._context):
            return list(windows.covering(whole, windows.rolling(whole.ids, len(self._context), windowing.window)))
        return windows.sliding_over(whole, windowing, bos_id)

    def spelt(self, tokenizer: Tokenizer, with_text: bool = True) -> tuple[str, Tokens]:
        """The text that it decodes to, and a token for each column. Padding and special tokens stand for no text."""
        shown = np.where(self.is_target, self.labels, self.ids).clip(0, np.iinfo(np.int32).max).astype(np.int32)
        is_added = ~self.is_real | np.isin(shown, tokenizer.marker_ids)
        lengths, text = np.zeros(len(shown), np.int64), ""
        if with_text:
            lead_in = self._context[-1:]  # so that the first token keeps its space
            spellings = tokenizer.spellings(np.concatenate([lead_in, shown[~is_added]]))[len(lead_in) :]
            lengths[~is_added], text = list(map(len, spellings)), "".join(spellings)
        ends = np.cumsum(lengths)
        return text, Tokens(shown, np.stack([ends - lengths, ends], axis=1), is_added)

    def without_padding(self) -> "TokenIds":
        labels = np.where(self.is_target, self.labels, IGNORE)
        return TokenIds(self.ids[self.is_real], labels[self.is_real], self.is_real[self.is_real], self.context)


def read(find: Callable[[str], Any], name: str, context_name: str | None = None, alone: bool = True) -> TokenIds:
    """`find` gives a field of the row, or None. `alone` is False for one of several choices.

    The fields that go with `chosen_input_ids` are `chosen_labels` and so on. Plain `labels` go with any `alone`.
    """
    ids, sibling = _with_siblings(find, name, alone)
    is_real = _as_mask("attention_mask", sibling("attention_mask"), len(ids))
    labels = sibling("labels")
    if labels is None:
        counts = [_as_mask(mask_name, sibling(mask_name), len(ids)) for mask_name in _MASKS_OF_TARGETS]
        labels = np.where(np.logical_and.reduce(counts), ids, IGNORE)
    _refuse_packed(sibling("position_ids"), is_real, find("seq_lengths"))
    if context_name is None:
        return TokenIds(ids, labels, is_real)
    context, of_context = _with_siblings(find, context_name, alone=False)
    return TokenIds(
        ids, labels, is_real, context[_as_mask("attention_mask", of_context("attention_mask"), len(context))]
    )


def of_python(row: Any, context: Any = None) -> TokenIds:
    """Each is a list, an array or a tensor, or a mapping with `input_ids`."""
    if isinstance(row, TokenIds):
        return row
    fields = dict(row) if isinstance(row, Mapping) else {IDS_FIELD: row}
    if context is None:
        return read(fields.get, IDS_FIELD)
    of_context = context if isinstance(context, Mapping) else {IDS_FIELD: context}
    fields |= {f"context_{name}": value for name, value in of_context.items()}
    return read(fields.get, IDS_FIELD, f"context_{IDS_FIELD}")


def rows_of(given: Any) -> Iterator[Any]:
    """One row or several, or a tokenizer's batch, as rows for `of_python`."""
    if isinstance(given, Mapping):
        if is_one_row(given.get(IDS_FIELD)):
            return iter([given])
        columns = {name: unwrapped(values) for name, values in given.items() if isinstance(values, Iterable)}
        if len(set(map(len, columns.values()))) > 1:
            raise BadRowError(f"The batch's {', '.join(columns)} do not all have the same number of rows.")
        return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    return iter([given] if is_one_row(given) else unwrapped(given))


def is_one_row(value: Any) -> bool:
    """As against a list of rows."""
    items = unwrapped(value)
    if isinstance(items, str) or not isinstance(items, Iterable):
        return True
    if not isinstance(items, list | tuple | np.ndarray) or not len(items):
        return False
    return isinstance(unwrapped(items[0]), int | float | np.number)


def _with_siblings(
    find: Callable[[str], Any], name: str, alone: bool
) -> tuple[np.ndarray, Callable[[str], np.ndarray | None]]:
    ids = _as_numbers(name, find(name))
    prefixes = [name.removesuffix(IDS_FIELD)] if name.endswith(IDS_FIELD) else []

    def sibling(kind: str) -> np.ndarray | None:
        for own_name in (prefix + kind for prefix in prefixes + [""] * alone):
            if own_name != name and not _is_absent(value := find(own_name)):
                values = _as_numbers(own_name, value)
                if len(values) != len(ids):
                    raise BadRowError(
                        f"{own_name!r} has {len(values):,} numbers and {name!r} has {len(ids):,}. They must match; "
                        "labels are not shifted"
                    )
                return values
        return None

    return ids, sibling


def _is_absent(value: Any) -> bool:
    """A table has an empty cell for that."""
    return value is None or (isinstance(value, str) and not value.strip())


def _as_numbers(name: str, value: Any) -> np.ndarray:
    """int64. A table's cell holds them as text, with commas or spaces between them."""
    try:
        is_text = isinstance(value, str) and _NUMBERS_AS_TEXT.fullmatch(value.strip().strip("[]"))
        array = np.array(re.findall(r"[-\d]+", value), np.int64) if is_text else np.asarray(unwrapped(value))
    except (ValueError, TypeError, OverflowError):
        array = np.asarray(None)
    array = array[0] if array.ndim == 2 and len(array) == 1 else array  # as a tokenizer's tensors are
    is_whole = array.dtype.kind in "iub" or (array.dtype.kind == "f" and (np.abs(array) < 2**24).all())
    if array.ndim != 1 or not is_whole or (array != array.astype(np.int64)).any():
        found = "null" if value is None else f"{value!r:.40}"
        raise BadRowError(f"the field {name!r} is {found}, not a list of whole numbers")
    return array.astype(np.int64)


def _as_mask(name: str, values: np.ndarray | None, length: int) -> np.ndarray:
    if values is None:
        return np.ones(length, bool)
    if ((values != 0) & (values != 1)).any():
        raise BadRowError(f"{name!r} holds other numbers than 0 and 1. If the row is packed, give each text a row")
    return values == 1


def _refuse_packed(position_ids: np.ndarray | None, is_real: np.ndarray, seq_lengths: Any) -> None:
    has_own_positions = position_ids is not None and (position_ids[is_real] != np.arange(is_real.sum())).any()
    if has_own_positions or (not _is_absent(seq_lengths) and len(_as_numbers("seq_lengths", seq_lengths)) > 1):
        raise BadRowError(
            f"its {'position_ids' if has_own_positions else 'seq_lengths'} say that it holds several texts, or one "
            "that does not start at 0. Give each text a row, or use Model.logprobs, which takes position_ids"
        )
