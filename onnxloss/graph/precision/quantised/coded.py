"""One form for the matrices of every quantised format. Each row is cut into blocks of equal length, and

    weight = level * the block's scale + the block's offset

where the level is either `levels[code]`, or else `code - the block's zero`.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_NUMBERS_AT_A_TIME = 2**18  # so few stay in the processor's cache
_ROWS_OF_A_SOURCE = 2**32


@dataclass(frozen=True, eq=False)
class Coded:
    """A matrix [rows, width] with a row for each output, as in `torch.nn.Linear`."""

    codes: np.ndarray  # uint8 [rows, width]
    scales: np.ndarray  # float32 [rows, blocks]
    zeros: np.ndarray | int = 0  # uint8 [rows, blocks], or one for all
    levels: np.ndarray | None = None  # float32 [16] or [256], for a format whose steps are uneven
    offsets: np.ndarray | None = None  # float32 [rows, blocks]
    order: np.ndarray | None = None  # int64 [width]: the input that each column of `codes` is for
    input_scales: np.ndarray | None = None  # float32 [width]: each input is multiplied with its own first

    @property
    def width(self) -> int:
        return self.codes.shape[1]

    @property
    def block(self) -> int:
        return self.width // self.scales.shape[1]

    @functools.cached_property  # each expert of a stack asks
    def highest_code(self) -> int:
        """Or zero point."""
        return int(max(self.codes.max(), np.max(self.zeros)))

    def values(self, rows: np.ndarray) -> np.ndarray:
        """float32 [rows, width]"""
        result = np.empty((len(rows), self.width), np.float32)
        step = max(_NUMBERS_AT_A_TIME // self.width, 1)
        for start in range(0, len(rows), step):
            own, strip = rows[start : start + step], result[start : start + step]
            strip[:] = self.codes[own] if self.levels is None else self.levels.take(self.codes[own])
            blocks = strip.reshape(len(own), -1, self.block)
            blocks -= self.zeros if isinstance(self.zeros, int) else self.zeros[own, :, None].astype(np.float32)
            blocks *= self.scales[own, :, None]
            if self.offsets is not None:
                blocks += self.offsets[own, :, None]
            if self.order is not None:
                strip[:, self.order] = strip.copy()
        return result if self.input_scales is None else result * self.input_scales


@dataclass(frozen=True, eq=False)
class Rows:
    """A tensor [..., rows, width] whose rows are those of some coded matrices. NumPy can take it for an array.

    Loading stacks experts, joins projections and reorders rows. This form survives all that without being unpacked.
    """

    sources: tuple[Coded, ...]
    places: np.ndarray  # int64 [..., rows]: the index of a source, times 2**32, plus that of its row
    is_transposed: bool = False  # then it is [..., width, rows]

    @classmethod
    def of(cls, matrix: Coded, shape: Sequence[int] = (-1,)) -> "Rows":
        """`shape` is without the width."""
        return cls((matrix,), np.arange(len(matrix.codes)).reshape(shape))

    @classmethod
    def on_one_list(cls, several: Sequence["Rows"]) -> list["Rows"]:
        """The same tensors, each with the sources of all, so that their `places` can be joined."""
        sources = tuple(source for rows in several for source in rows.sources)
        firsts = np.cumsum([0, *(len(rows.sources) for rows in several)])
        return [
            cls(sources, rows.places + first * _ROWS_OF_A_SOURCE, rows.is_transposed)
            for rows, first in zip(several, firsts, strict=False)
        ]

    @property
    def width(self) -> int:
        return self.sources[0].width

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, rows = self.places.shape
        return (*leading, self.width, rows) if self.is_transposed else (*leading, rows, self.width)

    @property
    def T(self) -> "Rows":
        """With the last two axes swapped."""
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

    def __getitem__(self, matrix: int) -> "Rows":
        """One of a stack."""
        return dataclasses.replace(self, places=self.places[matrix])

    def by_source(self) -> Iterator[tuple[Coded, np.ndarray, np.ndarray]]:
        """Each source that is used, which of the flattened rows are from it, and their numbers in it."""
        indices, numbers = np.divmod(self.places.reshape(-1), _ROWS_OF_A_SOURCE)
        for index in np.unique(indices):
            own = np.flatnonzero(indices == index)
            yield self.sources[index], own, numbers[own]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        parts = list(self.by_source())
        if len(parts) == 1:
            result = parts[0][0].values(parts[0][2])
        else:
            result = np.empty((self.places.size, self.width), np.float32)
            for source, own, numbers in parts:
                result[own] = source.values(numbers)
        result = result.reshape(*self.places.shape, self.width)
        return result.swapaxes(-1, -2) if self.is_transposed else result
