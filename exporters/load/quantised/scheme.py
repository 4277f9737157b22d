"""What the readers of quantised checkpoints share."""

import importlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxloss.errors import require
from onnxloss.graph.precision.quantised.coded import Coded, Rows

Settings = Mapping[str, Any]  # a `quantization_config`
Tensors = dict[str, Tensor]
Matrices = Iterator[tuple[str, Rows]]  # each with the name that it would have in a plain checkpoint


class UnreadableError(Exception):
    """Its message is a clause, such as "its bits are 5"."""


@dataclass(frozen=True)
class Scheme:
    name: str  # as results show it
    read: Callable[[Tensors], Matrices]  # it takes out each tensor that it has used
    also_rounds: str | None = None  # what the format's own kernels round beside the weights


@dataclass(frozen=True)
class Layer:
    """The tensors whose names begin with one layer's."""

    name: str
    tensors: Tensors

    def __contains__(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def take(self, part: str) -> Tensor:
        if part not in self:
            raise UnreadableError(f"it lacks {self.name}.{part}")
        return self.tensors.pop(f"{self.name}.{part}")


def what_is_rounded(activations: bool, cache: bool) -> str | None:
    """The words for `Scheme.also_rounds`."""
    parts = {"activations": activations, "cached keys and values": cache}
    return " and its ".join(name for name, is_rounded in parts.items() if is_rounded) or None


def each_layer(tensors: Tensors, with_part: str, read: Callable[[Layer], Coded]) -> Matrices:
    for name in [name.removesuffix(f".{with_part}") for name in tensors if name.endswith(f".{with_part}")]:
        try:
            yield f"{name}.weight", Rows.of(read(Layer(name, tensors)))
        except (ValueError, RuntimeError, IndexError, ZeroDivisionError) as error:
            raise UnreadableError(f"the tensors of {name} do not fit together ({error})") from error


def in_groups(
    codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray | int, groups: np.ndarray, **others: Any
) -> Coded:
    """`groups` [width] says which column of `scales` and `zeros` goes with each column of `codes`.

    Groups may be scattered, or of several lengths. So the columns are sorted, and cut into blocks that divide them all.
    """
    if groups.shape != codes.shape[1:] or len(scales) != len(codes) or groups.min() < 0:
        raise ValueError(f"{list(codes.shape)} codes, and {list(scales.shape)} scales")
    if not isinstance(zeros, int) and zeros.shape != scales.shape:
        raise ValueError(f"{list(zeros.shape)} zero points, and {list(scales.shape)} scales")
    order = np.argsort(groups, kind="stable")
    is_sorted = bool(np.all(np.diff(order) == 1))
    of_blocks = groups[order][:: int(np.gcd.reduce(np.bincount(groups)))]
    if not isinstance(zeros, int):
        zeros = int(zeros.flat[0]) if np.all(zeros == zeros.flat[0]) else zeros[:, of_blocks].astype(np.uint8)
    codes = codes if is_sorted else codes[:, order]
    return Coded(codes, scales[:, of_blocks], zeros, order=None if is_sorted else order, **others)


def groups_of(size: int, count: int, stated_lengths: Any = ()) -> np.ndarray:
    """The group of each of `size` numbers. A length from the settings counts, since the last group may be shorter."""
    fitting = {length for length in stated_lengths if length and length > 0 and math.ceil(size / length) == count}
    if size % count == 0 and (size // count in fitting or not fitting or count == 1):
        fitting = {size // count}
    if len(fitting) != 1:
        raise ValueError(f"{size} weights in {count} groups")
    return np.arange(size) // fitting.pop()


def as_floats(tensor: Tensor) -> np.ndarray:
    """A scale in one unsigned byte is a power of two."""
    return (torch.exp2(tensor.float() - 127) if tensor.dtype == torch.uint8 else tensor.float()).numpy()


def library(module: str, title: str) -> Any:
    require("quant", f"A {title} checkpoint", module.partition(".")[0])
    return importlib.import_module(module)
