"""The keys and values of tokens that have been run, for a body with past state. They are in the host's memory."""

from collections.abc import Sequence

import numpy as np

from onnxloss.graph.contract import PAST_PLACES, PastTensor
from onnxloss.runtime.batch import BatchWithPast
from onnxloss.runtime.heads import HiddenStates
from onnxloss.runtime.session import on_the_host

CAPACITY_STEP = 64  # tokens. Attention reads all the capacity, and to change that copies everything.


def rounded_up(length: int) -> int:
    return max(-(-length // CAPACITY_STEP), 1) * CAPACITY_STEP


class Past:
    """A row for each text. Row r holds the first `lengths[r]` tokens of its text."""

    def __init__(self, tensors: Sequence[PastTensor]) -> None:
        self.bytes_per_token = sum(tensor.heads * tensor.size for tensor in tensors) * np.dtype(np.float32).itemsize
        self.lengths = np.zeros(0, np.int64)
        self.capacity = 0
        self._arrays = {tensor: np.zeros((0, tensor.heads, 0, tensor.size), np.float32) for tensor in tensors}

    def resize(self, rows: int, capacity: int) -> None:
        """One layer at a time, so that it is never held twice. New rows are empty."""
        kept_rows, kept_tokens = min(rows, len(self.lengths)), min(capacity, self.capacity)
        for tensor, old in self._arrays.items():
            self._arrays[tensor] = np.zeros((rows, tensor.heads, capacity, tensor.size), np.float32)
            self._arrays[tensor][:kept_rows, :, :kept_tokens] = old[:kept_rows, :, :kept_tokens]
        self.lengths = np.pad(self.lengths[:kept_rows].clip(max=capacity), (0, rows - kept_rows))
        self.capacity = capacity

    def copy(self, source: int, target: int, length: int) -> None:
        """Row `target` becomes the first `length` tokens of row `source`."""
        for array in self._arrays.values():
            array[target, :, :length] = array[source, :, :length]
        self.lengths[target] = length

    def remove(self, row: int) -> None:
        """The last row takes its place."""
        last = len(self.lengths) - 1
        if row != last:
            self.copy(last, row, self.lengths[last])
        self.lengths = self.lengths[:last]
        self._arrays = {tensor: array[:last] for tensor, array in self._arrays.items()}

    def batch(self, rows: Sequence[int], new_ids: Sequence[Sequence[int] | np.ndarray]) -> BatchWithPast:
        """Each of these rows goes on with its new ids. The prediction after the last of those is the one target."""
        lengths, counts = self.lengths[list(rows)], np.array(list(map(len, new_ids)))
        columns = np.arange(counts.max())
        is_real = columns < counts[:, None]
        input_ids = np.zeros(is_real.shape, np.int64)
        input_ids[is_real] = np.concatenate(new_ids)
        depths = np.where(is_real, lengths[:, None] + columns, 0)
        subtree_ends = np.where(is_real, counts[:, None], columns + 1)
        numbers = np.arange(len(rows))
        scored = numbers * len(columns) + counts - 1

        past: dict[str, np.ndarray]
        if list(rows) == list(range(len(self.lengths))) and len(columns) == 1:
            past = {tensor.input_name: array for tensor, array in self._arrays.items()}
        else:
            used = slice(max(lengths.max(), 1))
            past = {
                tensor.input_name: np.ascontiguousarray(array[list(rows), :, used])
                for tensor, array in self._arrays.items()
            }
        slots = np.arange(next(iter(past.values())).shape[2])
        ends = np.where(slots < lengths[:, None], len(columns), 0)
        past[PAST_PLACES] = np.stack(np.broadcast_arrays(0, ends, slots))
        return BatchWithPast(input_ids, depths, depths, subtree_ends, scored, numbers, np.zeros_like(numbers), past)

    def add(self, rows: Sequence[int], batch: BatchWithPast, states: HiddenStates) -> None:
        """File what the body gave for `batch`."""
        counts = batch.subtree_ends[:, 0]
        in_batch, columns = np.nonzero(np.arange(batch.input_ids.shape[1]) < counts[:, None])
        own_rows, slots = np.array(rows)[in_batch], batch.depths[in_batch, columns]
        for tensor, array in self._arrays.items():
            array[own_rows, :, slots] = on_the_host(states.head_inputs[tensor.output_name])[in_batch, :, columns]
        self.lengths[list(rows)] += counts
