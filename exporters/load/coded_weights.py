"""PyTorch's operators on quantised tensors, for those that can do without unpacking the whole."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from onnxloss.graph.precision.quantised.coded import Rows

aten = torch.ops.aten

_NUMBERS_AT_A_TIME = 2**21  # unpacked for one part of a product
_VIEWS = (
    *(aten.alias.default, aten.detach.default, aten.t.default, aten.transpose.int, aten.permute.default),
    *(aten.select.int, aten.slice.Tensor, aten.split.Tensor, aten.unbind.int),
)


def values(rows: Rows) -> Tensor:
    return torch.from_numpy(np.asarray(rows)).contiguous()


def apply(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """The result, in which a quantised tensor is a `Rows`, as it is in `args`. Or else NotImplemented."""
    first = args[0] if args else None
    if isinstance(first, Rows):
        if operator is aten.clone.default:
            return first
        if operator in _VIEWS:
            return _viewed(first, lambda shadow: operator(shadow, *args[1:], **kwargs))
        if operator is aten.index_select.default and (axis := _axis_of_places(first, args[1])) is not None:
            return Rows(first.sources, first.places.take(args[2].numpy(), axis), first.is_transposed)
        if operator is aten.embedding.default and not first.is_transposed:
            return values(Rows(first.sources, first.places[args[1].numpy()]))
    if operator in (aten.cat.default, aten.stack.default) and all(isinstance(part, Rows) for part in args[0]):
        return _joined(operator is aten.stack.default, *args, **kwargs)
    if operator in (aten.mm.default, aten.addmm.default) and isinstance(args[-1], Rows) and not kwargs:
        *bias, x, matrix = args
        if matrix.is_transposed and type(x) is Tensor:
            return _multiplied(x, matrix).add_(bias[0]) if bias else _multiplied(x, matrix)
    return NotImplemented


def _viewed(rows: Rows, view: Callable[[Tensor], Any]) -> Any:
    """The view is taken of a tensor of the same shape, in which each weight's place holds the place of its row.

    That takes no memory, since its stride along a row is 0. That stride also shows where the rows run afterwards.
    """
    shadow = torch.from_numpy(np.ascontiguousarray(rows.places)).unsqueeze(-1).expand(*rows.places.shape, rows.width)
    result = view(shadow.mT if rows.is_transposed else shadow)

    def as_rows(part: Tensor) -> Rows | None:
        for axis in (-1, -2) if part.ndim > 1 else ():
            if part.stride(axis) == 0 and part.size(axis) == rows.width:
                return Rows(rows.sources, part.select(axis, 0).numpy(), is_transposed=axis == -2)
        return None

    viewed = tree_map_only(Tensor, as_rows, result)
    return viewed if all(isinstance(part, Rows) for part in tree_leaves(viewed)) else NotImplemented


def _axis_of_places(rows: Rows, axis: int) -> int | None:
    """None for the axis along a row."""
    axis %= len(rows.shape)
    along_a_row = len(rows.shape) - 1 - rows.is_transposed
    return None if axis == along_a_row else min(axis, rows.places.ndim - 1)


def _joined(is_stack: bool, several: list[Rows], dim: int = 0) -> Any:
    first = several[0]
    axis = (0 if dim == 0 else None) if is_stack else _axis_of_places(first, dim)
    if axis is None or any((rows.width, rows.is_transposed) != (first.width, first.is_transposed) for rows in several):
        return NotImplemented
    several = Rows.on_one_list(several)
    places = [rows.places for rows in several]
    return Rows(several[0].sources, np.stack(places) if is_stack else np.concatenate(places, axis), first.is_transposed)


def _multiplied(x: Tensor, matrix: Rows) -> Tensor:
    """x @ matrix, where only some of its columns are unpacked at a time."""
    product = x.new_empty(x.shape[0], len(matrix.places))
    step = max(_NUMBERS_AT_A_TIME // matrix.width, 1)
    for start in range(0, len(matrix.places), step):
        columns = values(Rows(matrix.sources, matrix.places[start : start + step]))
        torch.mm(x, columns.T, out=product[:, start : start + step])
    return product
