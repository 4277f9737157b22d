"""Attention for a GPU, in memory that grows with a row's width and not with its square.

A layer has up to two forms, and an If picks one for each batch:

- **Causal**, when each row holds one text: one fused kernel, with no mask.
- **Masked**, for packed rows and for layers that no causal kernel computes: a Scan over blocks of queries, each
  against the whole row. A block's mask is built on the device.

docs/cuda.md lists the kernel that ONNX Runtime takes for each.
"""

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph import attention, marks, matching
from onnxloss.graph.attention import Attention, Trees
from onnxloss.graph.contract import ONE_TEXT_A_ROW, WIDTH_MULTIPLE
from onnxloss.graph.lowering import rotations
from onnxloss.graph.ops import BOOL, CONTRIB, FLOAT, HALF, INT32, INT64, Ops, tensor

_KERNEL_BLOCK = 512  # queries; a block's mask is [rows, queries, keys]
_STANDARD_BLOCK = 128  # without a kernel there is such an array of scores for every head
_HEAD_SIZE_MULTIPLE = 8  # what the fused kernels take
_LARGEST_FLASH_HEAD = 256
# Flash splits the keys of a batch that is too small to fill the GPU, and may then count a sink once in each part. With
# this many tokens times heads it does not split on any GPU, and a smaller batch costs little in the masked form.
_LEAST_WORK_WITH_SINKS = 2**15
# The bias of a hidden key. A kernel scales it before it subtracts the largest score, so it is kept small enough that
# the rounding of that product cannot overflow an exponential.
_MASKED = {FLOAT: -1e8, HALF: -6e4}
_RANK_3 = [None] * 3


@dataclass(frozen=True)
class _Layer:
    """A marked node, with its query, key and value as kernels take them: [batch, sequence, heads * size]."""

    marked: Attention
    query: ir.Value
    key: ir.Value
    value: ir.Value
    dtype: ir.DataType


@dataclass(frozen=True)
class _AlignedKeys:
    """The masked kernel needs an aligned number of keys, and a row cannot be padded if its width sets its rotations."""

    columns: ir.Value  # a row's, and then the last of them again
    is_real: ir.Value  # False for those repeats

    @classmethod
    def of(cls, op: Ops, width: ir.Value) -> "_AlignedKeys":
        numbers = op.arange(_aligned(op, width))
        return cls(op.Min(numbers, op.Sub(width, 1)), op.Less(numbers, width))


def lower(op: Ops, in_fp16: bool, has_flash: bool) -> None:
    """Replace every marked attention node. `has_flash` says that the flash kernel takes this GPU and precision."""
    trees = Trees.add_to(op)
    one_text_a_row = op.input(ONE_TEXT_A_ROW, BOOL, [1])
    width = op.sizes(trees.depths, 1)
    keys = _AlignedKeys.of(op, width)
    dtype = HALF if in_fp16 else FLOAT
    rotary_kernel = rotations.Kernel(op, dtype)

    @functools.cache
    def query_blocks(largest: int) -> ir.Value:
        return _query_blocks(op, width, largest)

    @functools.cache
    def is_causal(widest: int) -> ir.Value:
        return op.And(one_text_a_row, op.LessOrEqual(width, [widest])) if widest else one_text_a_row

    def rotated_and_merged(x: ir.Value, heads: int, size: int) -> ir.Value:
        rotation = rotations.find(x, size)
        if rotation is None:
            return _merged(op, x, dtype)
        return rotary_kernel.rotate(rotation, _merged(op, rotation.x, dtype), heads, size, sequence_axis=1)

    def lower_layer(op: Ops, node: ir.Node) -> ir.Value:
        marked = Attention.of(node)
        query = rotated_and_merged(marked.query, marked.heads, marked.head_size)
        key = rotated_and_merged(marked.key, marked.kv_heads, marked.head_size)
        layer = _Layer(marked, query, key, _merged(op, marked.value, dtype), dtype)
        blocks = query_blocks(_KERNEL_BLOCK if _fits_multi_head(marked) else _STANDARD_BLOCK)
        use_grouped = has_flash and _wants_grouped_kernel(marked)
        if use_grouped or _fits_multi_head(marked):
            causal, masked = op.subgraph("causal"), op.subgraph("masked")
            kernel = _grouped_kernel if use_grouped else _multi_head_kernel
            causal.result(kernel(causal, layer), dtype, _RANK_3)
            masked.result(_masked(masked, layer, trees, blocks, keys), dtype, _RANK_3)
            # A window or a chunk that the kernel does not know has no effect on rows that fit inside it.
            limits = [marked.span.chunk] if use_grouped else [marked.span.chunk, marked.span.window]
            condition = is_causal(min(filter(None, limits), default=0))
            if marked.sinks is not None:
                work = op.Mul(op.Size(trees.depths), marked.heads)
                condition = op.And(condition, op.GreaterOrEqual(work, _LEAST_WORK_WITH_SINKS))
            result = op.If(condition, then_branch=causal.graph, else_branch=masked.graph)
        else:
            result = _masked(op, layer, trees, blocks, keys)
        result = attention.split_heads(op, marked, result)
        result.type = ir.TensorType(dtype)
        return op.cast(result, FLOAT)

    marks.lower(op, "Attention", lower_layer)


def masks_lose_the_kernel(graph: ir.Graph) -> bool:
    """Whether some layer has a fused kernel, given flash, only while it needs no mask."""
    layers = map(Attention.of, marks.find(graph, "Attention"))
    return any(_wants_grouped_kernel(layer) and not _fits_multi_head(layer) for layer in layers)


def _merged(op: Ops, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    """[batch, heads, sequence, size] to [batch, sequence, heads * size]. Most models have just done the opposite."""
    if (unswapped := matching.before_transpose(x, attention.SWAP_HEADS_AND_SEQUENCE)) is not None:
        return op.cast(op.Reshape(unswapped, [0, 0, -1]), dtype)
    return attention.merge_heads(op, op.cast(x, dtype))


def _fits_multi_head(layer: Attention) -> bool:
    sizes_fit = layer.head_size % _HEAD_SIZE_MULTIPLE == 0 and layer.value_size % _HEAD_SIZE_MULTIPLE == 0
    return sizes_fit and layer.sinks is None and not layer.softcap


def _wants_grouped_kernel(layer: Attention) -> bool:
    """Only where flash takes the layer: ONNX Runtime would otherwise pass it to a kernel that has no sinks."""
    size = layer.head_size
    fits_flash = size == layer.value_size and size % _HEAD_SIZE_MULTIPLE == 0 and size <= _LARGEST_FLASH_HEAD
    is_plain = layer.heads == layer.kv_heads and not layer.span.window and _fits_multi_head(layer)
    return fits_flash and not is_plain


def _grouped_kernel(op: Ops, layer: _Layer) -> ir.Value:
    """GroupQueryAttention, which has grouped heads, a window, a soft cap and sinks inside it."""
    marked = layer.marked
    width = op.cast(op.sizes(layer.query, 1), INT32)
    last_columns = op.Expand(op.Sub(width, np.int32(1)), op.sizes(layer.query, 0))
    past_key = past_value = None
    inputs = [layer.query, layer.key, layer.value, past_key, past_value, last_columns, width]
    if marked.sinks is not None:
        cosines = sines = position_ids = bias = None
        inputs += [cosines, sines, position_ids, bias, op.cast(marked.sinks, layer.dtype)]
    attributes = {
        "num_heads": marked.heads,
        "kv_num_heads": marked.kv_heads,
        "scale": marked.scale,
        "softcap": float(marked.softcap),
        "local_window_size": marked.span.window or -1,  # both count the query itself
    }
    result, _present_key, _present_value = op.node("GroupQueryAttention", inputs, attributes, 3, CONTRIB)
    return result


def _multi_head_kernel(op: Ops, layer: _Layer) -> ir.Value:
    marked = layer.marked
    key, value = _key_and_value_for_every_head(op, layer)
    return op.contrib(
        "MultiHeadAttention", layer.query, key, value, num_heads=marked.heads, scale=marked.scale, unidirectional=1
    )


def _masked(op: Ops, layer: _Layer, trees: Trees, query_blocks: ir.Value, keys: _AlignedKeys) -> ir.Value:
    marked = layer.marked
    key, value = (op.Gather(x, keys.columns, axis=1) for x in _key_and_value_for_every_head(op, layer))
    columns = tensor("query_columns", INT64, [None])
    block = op.subgraph("block", [columns])
    query = block.Gather(layer.query, columns, axis=1)
    visible = block.And(trees.visible(block, columns, marked.span, keys.columns), keys.is_real)
    visible = block.unsqueeze(visible, 1)
    if _fits_multi_head(marked):
        number = layer.dtype.numpy().type
        bias = block.Where(visible, number(0), number(_MASKED[layer.dtype]))
        input_bias = padding_mask = None
        inputs = (query, key, value, input_bias, padding_mask, bias)
        result = block.contrib("MultiHeadAttention", *inputs, num_heads=marked.heads, scale=marked.scale)
    else:
        key, value = (_heads_first(op, x, marked.heads) for x in (key, value))
        bias = attention.to_bias(block, visible)
        result = attention.softmax_attention(block, marked, _heads_first(block, query, marked.heads), key, value, bias)
        result = block.cast(block.Reshape(result, [0, 0, -1]), layer.dtype)
    block.result(result, layer.dtype, _RANK_3)
    return attention.scan_blocks(op, block, query_blocks, op.sizes(layer.query, 1))


def _query_blocks(op: Ops, width: ir.Value, largest: int) -> ir.Value:
    """[blocks, queries]: a row's columns in equal, aligned blocks. The last column repeats to fill the last block."""
    count = _divide_up(op, width, [largest])
    size = _aligned(op, _divide_up(op, width, count))
    columns = op.Min(op.arange(op.Mul(count, size)), op.Sub(width, 1))
    return op.Reshape(columns, op.join(count, size))


def _aligned(op: Ops, size: ir.Value) -> ir.Value:
    return op.Mul(_divide_up(op, size, [WIDTH_MULTIPLE]), WIDTH_MULTIPLE)


def _divide_up(op: Ops, number: ir.Value, divisor: ir.Value | list[int]) -> ir.Value:
    return op.Div(op.Sub(op.Add(number, divisor), 1), divisor)


def _key_and_value_for_every_head(op: Ops, layer: _Layer) -> tuple[ir.Value, ir.Value]:
    marked = layer.marked
    if marked.heads == marked.kv_heads:
        return layer.key, layer.value

    def repeat(x: ir.Value) -> ir.Value:
        by_head = op.Reshape(x, [0, 0, marked.kv_heads, -1])
        return op.Reshape(op.Gather(by_head, marked.kv_head_of_each_head, axis=2), [0, 0, -1])

    return repeat(layer.key), repeat(layer.value)


def _heads_first(op: Ops, x: ir.Value, heads: int) -> ir.Value:
    """[batch, sequence, heads * size] to float32 [batch, heads, sequence, size]."""
    return op.cast(op.Transpose(op.Reshape(x, [0, 0, heads, -1]), perm=attention.SWAP_HEADS_AND_SEQUENCE), FLOAT)
