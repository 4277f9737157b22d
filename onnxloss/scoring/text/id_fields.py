"""Find a row's ids among its fields, with the labels and the masks that belong to them."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloss import notices
from onnxloss.errors import BadRowError
from onnxloss.graph.contract import IGNORE
from onnxloss.options.reading import IDS_FIELD
from onnxloss.scoring.tensors import unwrapped
from onnxloss.scoring.text.token_ids import TokenIds

_MASKS_OF_TARGETS = ("completion_mask", "assistant_masks")  # trl's, and those of transformers' chat templates
_KINDS = ("attention_mask", "labels", "position_ids", "mask", *_MASKS_OF_TARGETS)
_HARMLESS = ("special_tokens_mask",)
_NUMBERS_AS_TEXT = re.compile(r"[-\d\s,]*", re.ASCII)
_LEAST_LABELS_TO_JUDGE = 4


def names_beside(name: str, kind: str) -> list[str]:
    """What the `kind`, such as labels, of the ids in the field `name` may be called."""
    if IDS_FIELD in name:
        return [] if kind == "mask" else [name.replace(IDS_FIELD, kind)]
    stem = re.sub(r"(_token)?_ids$|_tokens$", "", name)
    return [f"{stem}_{kind}", f"{kind}_{stem}"]


@dataclass(frozen=True)
class Row:
    names: Collection[str]
    find: Callable[[str], Any]  # a field's value, or None

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Row":
        return cls(fields, fields.get)

    def read(self, name: str, context_name: str | None = None, is_a_choice: bool = False) -> TokenIds:
        """Plain `labels` and masks go with any field that is no choice, unless `input_ids` is the context."""
        takes_plain_names = not is_a_choice and context_name != IDS_FIELD
        scored = _Field(self, name, _as_numbers(name, self.find(name)), takes_plain_names)
        is_real, labels = scored.mask("attention_mask"), scored.labels()
        scored.refuse_packed(is_real)
        scored.refuse_other_masks()
        if context_name is None:
            return TokenIds(scored.ids, labels, is_real)
        context = _Field(self, context_name, _as_numbers(context_name, self.find(context_name)), False)
        context.refuse_other_masks()
        return TokenIds(scored.ids, labels, is_real, context.ids[context.mask("attention_mask") & context.mask("mask")])

    def item(self, name: str, index: int) -> "Row":
        """Where the field `name` holds several lists of ids. Its labels and masks then hold as many."""
        listed = {name, *(own for kind in _KINDS for own in names_beside(name, kind))}

        def find(own: str) -> Any:
            value = self.find(own)
            if own not in listed or _is_no_list(value):
                return value
            items = _parsed(value)
            if index >= len(items) or _is_no_list(items[index]):
                raise BadRowError(f"{own!r} does not hold a list for each choice in {name!r}")
            return items[index]

        return Row(self.names, find)


@dataclass(frozen=True)
class _Field:
    """One that holds ids."""

    row: Row
    name: str
    ids: np.ndarray
    takes_plain_names: bool

    def beside(self, kind: str) -> np.ndarray | None:
        for own_name in self._names_for(kind):
            if own_name != self.name and not _is_no_list(value := self.row.find(own_name)):
                values = _as_numbers(own_name, value)
                if len(values) != len(self.ids):
                    raise BadRowError(
                        f"{own_name!r} has {len(values):,} numbers and {self.name!r} has {len(self.ids):,}. They must "
                        "match; labels are not shifted"
                    )
                return values
        return None

    def mask(self, kind: str) -> np.ndarray:
        values = self.beside(kind)
        if values is not None and ((values != 0) & (values != 1)).any():
            raise BadRowError(
                f"its {kind} holds other numbers than 0 and 1. If the row is packed, give each text a row"
            )
        return np.ones(len(self.ids), bool) if values is None else values == 1

    def labels(self) -> np.ndarray:
        if (labels := self.beside("labels")) is not None:
            counts = labels[:-1] != IGNORE
            is_next = counts.sum() >= _LEAST_LABELS_TO_JUDGE and (labels[:-1] == self.ids[1:])[counts].all()
            if is_next and (labels != self.ids)[:-1][counts].any():
                raise BadRowError("each label is the id after its own. Give labels that are not shifted, or none")
            return labels
        counts = self.mask("mask")
        if counts.any() and not counts[0] and self.beside("attention_mask") is None:
            raise BadRowError(
                f"the mask of {self.name!r} begins with 0, which may be padding or a prompt. For padding, call it "
                f"{names_beside(self.name, 'attention_mask')[0]!r}. For a prompt, give labels"
            )
        return np.where(np.logical_and.reduce([counts, *map(self.mask, _MASKS_OF_TARGETS)]), self.ids, IGNORE)

    def refuse_packed(self, is_real: np.ndarray) -> None:
        position_ids, lengths = self.beside("position_ids"), self.row.find("seq_lengths")
        has_own_positions = position_ids is not None and (position_ids[is_real] != np.arange(is_real.sum())).any()
        if has_own_positions or (not _is_no_list(lengths) and len(_as_numbers("seq_lengths", lengths)) > 1):
            raise BadRowError(
                f"its {'position_ids' if has_own_positions else 'seq_lengths'} say that it holds several texts, or one "
                "that does not start at 0. Give each text a row without that field, or use Model.logprobs"
            )

    def refuse_other_masks(self) -> None:
        """A mask or labels that fit these ids, hide some of them, and belong to no field by their name."""
        suspects = [name for name in self.row.names if re.search("(?i)mask|label", str(name)) and name not in _HARMLESS]
        owned = {own for name in self.row.names for kind in _KINDS for own in names_beside(str(name), kind)}
        owned |= {own for kind in _KINDS for own in self._names_for(kind)}
        for name in (name for name in suspects if name not in owned and "guessed-format" not in notices.allowed()):
            try:
                values = _as_numbers(name, self.row.find(name))
            except BadRowError:
                continue
            if len(values) == len(self.ids) > 1 and (0 if "mask" in name.lower() else IGNORE) in values:
                mask, labels = (names_beside(self.name, kind)[0] for kind in ("attention_mask", "labels"))
                raise BadRowError(
                    f"{name!r} may say which ids of {self.name!r} count, and would not be used. Call it {mask!r} or "
                    f"{labels!r}, or pass --allow guessed-format to go on without it"
                )

    def _names_for(self, kind: str) -> list[str]:
        plain = [kind] if self.takes_plain_names and kind != "mask" else []
        return names_beside(self.name, kind) + plain


def of_python(row: Any, context: Any = None) -> TokenIds:
    """Each is a list, an array or a tensor, or a mapping with `input_ids`."""
    if isinstance(row, TokenIds):
        return row
    fields = dict(row) if isinstance(row, Mapping) else {IDS_FIELD: row}
    if context is None:
        return Row.of(fields).read(IDS_FIELD)
    of_context = context if isinstance(context, Mapping) else {IDS_FIELD: context}
    fields |= {f"context_{name}": of_context.get(name) for name in (IDS_FIELD, "attention_mask")}
    return Row.of(fields).read(IDS_FIELD, f"context_{IDS_FIELD}")


def rows_of(given: Any) -> Iterator[Any]:
    """One row or several, or a tokenizer's batch, as rows for `of_python`."""
    if not isinstance(given, Mapping):
        return iter([given] if is_one_row(given) else unwrapped(given))
    if is_one_row(given.get(IDS_FIELD)):
        return iter([given])
    columns = {name: unwrapped(values) for name, values in given.items() if isinstance(values, Iterable)}
    if len(set(map(len, columns.values()))) > 1:
        raise BadRowError(f"The batch's {', '.join(columns)} do not all have the same number of rows.")
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def is_one_row(value: Any) -> bool:
    """As against a list of rows."""
    items = unwrapped(value)
    if isinstance(items, str) or not isinstance(items, Iterable):
        return True
    if not isinstance(items, list | tuple | np.ndarray) or not len(items):
        return False
    return isinstance(unwrapped(items[0]), int | float | np.number)


def _is_no_list(value: Any) -> bool:
    """Such as an empty cell, or a class's label."""
    if isinstance(value, str):
        return "[" not in value and not re.search(r"\d[\s,]+-?\d", value)
    return not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0


def _parsed(value: Any) -> list[Any]:
    """A table's cell holds lists of lists as text."""
    return re.findall(r"\[[^][]*\]", value) if isinstance(value, str) else list(unwrapped(value))


def _as_numbers(name: str, value: Any) -> np.ndarray:
    """int64. A table's cell holds them as text, with commas or spaces between them."""
    try:
        text = value.lower().replace("true", "1").replace("false", "0") if isinstance(value, str) else None
        if text is not None and _NUMBERS_AS_TEXT.fullmatch(text.strip().strip("[]")):
            array = np.array(re.findall(r"[-\d]+", text), np.int64)
        else:
            array = np.asarray(unwrapped(value))
    except (ValueError, TypeError, OverflowError):
        array = np.asarray(None)
    array = array[0] if array.ndim == 2 and len(array) == 1 else array  # as a tokenizer's tensors are
    is_whole = array.dtype.kind in "iub" or (array.dtype.kind == "f" and (np.abs(array) < 2**24).all())
    if array.ndim != 1 or not is_whole or (array != array.astype(np.int64)).any():
        found = "null" if value is None else f"{value!r:.40}"
        raise BadRowError(f"the field {name!r} is {found}, not a list of whole numbers")
    return array.astype(np.int64)
