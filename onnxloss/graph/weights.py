"""Weights that stay on disk, or uncomputed, until their values are needed."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

_STRIP_WIDTH = 64


def initializers(model: ir.Model) -> Iterator[ir.Value]:
    """Those of the main graph and of every subgraph."""
    for graph in model.graphs():
        yield from graph.initializers.values()


def to_array(data: ir.TensorProtocol | None) -> np.ndarray:
    """A weight's values. One on disk is mapped, and leaves memory when the array does."""
    assert data is not None
    if isinstance(data, ir.ExternalTensor):
        return to_bytes(data).view(data.dtype.numpy()).reshape(data.shape.numpy())
    return data.numpy()


def to_bytes(data: ir.TensorProtocol) -> np.ndarray:
    """A weight as it is stored: a vector of uint8."""
    if isinstance(data, ir.ExternalTensor):  # mapped here, because onnx-ir refuses hard links
        return np.memmap(data.path, np.uint8, mode="r", offset=data.offset or 0, shape=(data.nbytes,))
    if data.dtype.bitwidth < 8:
        return np.frombuffer(data.tobytes(), np.uint8)
    return np.ascontiguousarray(data.numpy(), data.dtype.numpy()).reshape(-1).view(np.uint8)


class _Lazy(ir.LazyTensor):
    def __init__(self, dtype: ir.DataType, shape: Sequence[int], compute: Callable[..., np.ndarray]) -> None:
        super().__init__(lambda: ir.Tensor(_contiguous(np.asarray(compute()), dtype.numpy())), dtype, ir.Shape(shape))
        self.compute = compute


def lazy(dtype: ir.DataType, shape: Sequence[int], compute: Callable[..., np.ndarray]) -> ir.TensorProtocol:
    """A weight that is computed as it is written, so that only one is in memory at a time.

    `compute` may give a view, in a narrower type too, or anything else that NumPy can take for an array.
    """
    return _Lazy(dtype, shape, compute)


def to_view(data: ir.TensorProtocol | None) -> np.ndarray:
    """`to_array` for one who takes a part of it: a lazy weight is not yet copied into its final type and order."""
    return data.compute() if isinstance(data, _Lazy) else to_array(data)


def transposed(matrix: ir.TensorProtocol) -> ir.TensorProtocol:
    return lazy(matrix.dtype, matrix.shape.numpy()[::-1], lambda: to_view(matrix).T)


def _contiguous(view: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """NumPy transposes a large matrix several times faster in strips, which stay in the processor's cache."""
    if view.ndim != 2 or view.flags.c_contiguous:
        return np.ascontiguousarray(view, dtype)
    result = np.empty(view.shape, dtype)
    for start in range(0, view.shape[1], _STRIP_WIDTH):
        result[:, start : start + _STRIP_WIDTH] = view[:, start : start + _STRIP_WIDTH].astype(dtype, order="K")
    return result


def row_range(matrix: ir.TensorProtocol, start: int, stop: int) -> ir.TensorProtocol:
    """matrix[start:stop], over the same bytes."""
    if not isinstance(matrix, ir.ExternalTensor):
        return ir.Tensor(matrix.numpy()[start:stop])
    row_count, width = matrix.shape.numpy()
    row_bytes = matrix.nbytes // row_count
    offset = (matrix.offset or 0) + start * row_bytes
    return on_disk(matrix, Path(matrix.path), offset, shape=(stop - start, width))


def on_disk(like: ir.TensorProtocol, file: Path, offset: int, shape: Sequence[int] | None = None) -> ir.ExternalTensor:
    """The weight at `offset` in `file`, of the type of `like` and by default of its shape."""
    shape = like.shape.numpy() if shape is None else shape
    bits = int(np.prod(shape)) * like.dtype.bitwidth
    length = (bits + 7) // 8
    return ir.ExternalTensor(
        file.name, offset, length, like.dtype, shape=ir.Shape(shape), name="", base_dir=file.parent
    )


def in_memory(data: ir.TensorProtocol) -> ir.TensorProtocol:
    """A copy that is serialised inside the graph."""
    raw = to_bytes(data).tobytes() if data.nbytes else b""
    proto = onnx.TensorProto(data_type=int(data.dtype), dims=data.shape.numpy(), raw_data=raw)
    return ir.serde.TensorProtoTensor(proto)


def bring_into_memory(model: ir.Model) -> None:
    for value in initializers(model):
        if value.const_value is not None:
            value.const_value = in_memory(value.const_value)
