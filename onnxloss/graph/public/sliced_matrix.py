"""The tiles of a projection, as slices of its one stored weight. A runtime folds them into constants as it loads.

An embedding table that is the projection too reaches its slices through a Transpose or a Gather. ONNX Runtime's
quantiser passes through those. At a Slice it would stop, and keep a float32 copy of the table.
"""

import functools

import onnx_ir as ir

from onnxloss.graph.ops import FLOAT, input_of
from onnxloss.graph.projection import STORED_TILE_WIDTH, Copier, TiledMatrix, apply_tail
from onnxloss.graph.public.cross_entropy import Tile

_MOST_FOLDED_BYTES = 2**30  # ONNX Runtime computes a larger constant again in every run


def tiles(copier: Copier, found: TiledMatrix) -> Tile:
    op, matrix = copier.op, found.weight.const_value
    assert matrix is not None
    row_count, width = matrix.shape.numpy()

    def wide(factor: ir.Value) -> ir.Value:
        """See graph/precision/fp16/wide.py."""
        return factor if matrix.dtype == FLOAT else op.cast(factor, FLOAT)

    hidden = op.Reshape(wide(copier.copy(found.hidden)), [-1, width])
    is_table = matrix.dtype == found.hidden_type and any(node.op_type == "Gather" for node in found.weight.consumers())
    # Few parts, since the 4-bit quantiser writes the whole table again for each Gather.
    tiles_in_a_part = max(_MOST_FOLDED_BYTES * row_count // matrix.nbytes // STORED_TILE_WIDTH, 1)
    part_rows = tiles_in_a_part * STORED_TILE_WIDTH

    @functools.cache
    def part(first: int) -> ir.Value:
        return op.Gather(found.weight, op.Range(first, min(first + part_rows, row_count), 1))

    def product(start: int, stop: int) -> ir.Value:
        if is_table and matrix.nbytes <= _MOST_FOLDED_BYTES:
            return op.MatMul(hidden, wide(op.slice(copier.copy(input_of(found.matmul, 1)), start, stop, axis=1)))
        first = start // part_rows * part_rows if is_table else 0
        rows = op.slice(part(first) if is_table else found.weight, start - first, stop - first, axis=0)
        return op.Gemm(hidden, wide(rows), transB=1)

    return lambda start, stop: apply_tail(copier, found.tail, product(start, stop), start, stop)
