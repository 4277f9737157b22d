"""Make a core of a graph with another signature, by feeding its other inputs from inside.

The mask is all ones, since a core is padded only on the right, and the past is empty. The graph's own nodes
stay as they are.
"""

import re
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from onnxloss.errors import OnnxLossError
from onnxloss.graph import cleanup, tiled_softmax, weights
from onnxloss.graph.ops import BATCH_SEQUENCE, FLOAT, INT64, Ops, input_of
from onnxloss.graph.projection import JOINED_TILES_NAME

_OLDEST_OPSET = 10
_INPUTS_FED_ZERO = ("use_cache_branch", "num_logits_to_keep", "logits_to_keep")  # no cache, and all the logits
_SCALES_BY_BATCH = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_SMALL_TENSOR = 256  # entries; the type of a tensor this small says nothing about the model's precision
_REARRANGING = {"Slice", "Gather", "Reshape", "Transpose", "Unsqueeze", "Squeeze", "Expand", "Identity"}
_PAST_AXES_BY_RANK = {
    4: ("batch", "kv_heads", "past", "head_size"),
    5: ("key or value", "batch", "kv_heads", "past", "head_size"),
}


def to_core(model: ir.Model, attention_sizes: Mapping[str, int]) -> ir.Model:
    """Edit somebody else's model into a core. `attention_sizes` has `heads`, `kv_heads` and `head_size` if known."""
    opset = model.opset_imports.get("", 0)
    if opset < _OLDEST_OPSET:
        raise OnnxLossError(f"The graph has opset {opset}, and the loss needs 10 or later. Export it again.")
    model.ir_version = max(model.ir_version, 4)  # before 4, every weight is an input too
    common.RemoveInitializersFromInputsPass()(model)
    common.LiftConstantsToInitializersPass(size_limit=4096)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            value.type = ir.TensorType(value.const_value.dtype)
            value.shape = ir.Shape(value.const_value.shape.numpy())
    return feed_other_inputs(model, attention_sizes)


def feed_other_inputs(model: ir.Model, attention_sizes: Mapping[str, int]) -> ir.Model:
    """Leave `input_ids` and perhaps `position_ids` as the only inputs, and `logits` as the only output."""
    graph = model.graph
    op = Ops(graph)
    old_inputs = list(graph.inputs)
    logits = _find_logits(graph)
    old_ids = _find_input_ids(old_inputs)
    graph.inputs.clear()
    graph.outputs.clear()
    ids = op.input("input_ids", INT64, BATCH_SEQUENCE)
    has_extra_axis = old_ids.shape is not None and len(old_ids.shape) == 3  # the model zoo's GPT-2

    for value in old_inputs:
        name = str(value.name)
        if value is old_ids or name == "labels":
            fed = op.unsqueeze(ids, 1) if has_extra_axis else ids
        elif name == "attention_mask" and (value.shape is None or len(value.shape) == 2):
            fed = op.full(op.Shape(ids), np.float32(1))
        elif name == "position_ids":
            fed = op.input(name, INT64, BATCH_SEQUENCE)
        elif name in _INPUTS_FED_ZERO:
            rank = len(value.shape or ())
            fed = op.constant(np.zeros([1] * rank, np.int64))
        elif name.startswith("past"):
            fed = op.full(_empty_past_shape(op, value, op.sizes(ids, 0), attention_sizes), np.float32(0))
        else:
            raise OnnxLossError(
                f"The graph has an input {name} {value.shape}, whose value cannot be guessed. Export it with "
                "input_ids, attention_mask, position_ids and past state only."
            )
        value.replace_all_uses_with(op.cast(fed, value.dtype or INT64))
    result = op.flatten_batch(logits) if has_extra_axis else logits
    logits.name = None
    op.output(result, "logits", logits.dtype or FLOAT, [*BATCH_SEQUENCE, None])
    return cleanup.finish(model)


def has_fixed_batch(model: ir.Model) -> bool:
    shape = _find_input_ids([value for value in model.graph.inputs if not value.is_initializer()]).shape
    return shape is not None and isinstance(shape[0], int)


def scales_by_batch(model: ir.Model) -> bool:
    """Whether it quantises activations with one scale for the whole batch, so that rows affect one another."""
    return any(node.op_type in _SCALES_BY_BATCH for node in model.graph.all_nodes())


def precision(model: ir.Model) -> str:
    """The narrowest type among the weight matrices."""
    bit_widths = [32]
    for node in model.graph.all_nodes():
        if "NBits" in node.op_type:
            bit_widths.append(node.attributes.get_int("bits", 4) or 4)
    for value in weights.initializers(model):
        data = value.const_value
        if (
            data is not None
            and data.dtype.bitwidth < min(bit_widths)
            and _is_weight_matrix(data)
            and not _is_only_indices(value)
        ):
            bit_widths.append(data.dtype.bitwidth)
    narrowest = min(bit_widths)
    if narrowest < 8:
        return "int4"
    return {8: "int8", 16: "fp16"}.get(narrowest, "fp32")


def _is_weight_matrix(data: ir.TensorProtocol) -> bool:
    """As against a mask, which holds just two values."""
    if len(data.shape) < 2 or data.size <= _SMALL_TENSOR:
        return False
    if data.dtype.bitwidth < 8:
        return True
    values = weights.to_array(data).ravel()
    others = values[values != values[0]]
    return bool((others != others[:1]).any())


def _is_only_indices(value: ir.Value) -> bool:
    """Whether each use widens it to whole numbers, as with a table of relative positions."""
    for node in value.consumers():
        if node.op_type in _REARRANGING:
            if not _is_only_indices(node.outputs[0]):
                return False
        elif node.op_type != "Cast" or node.attributes.get_int("to") not in (ir.DataType.INT32, INT64):
            return False
    return True


def _find_input_ids(inputs: list[ir.Value]) -> ir.Value:
    """The input of that name, or the only input."""
    candidates = inputs if len(inputs) == 1 else [value for value in inputs if value.name == "input_ids"]
    ids = candidates[0] if candidates else None
    if ids is None or ids.dtype is None or not ids.dtype.is_integer():
        names = ", ".join(str(value.name) for value in inputs[:6])
        raise OnnxLossError(f"The graph takes no token ids (its inputs: {names}). Give a causal language model.")
    if ids.shape is not None and isinstance(ids.shape[-1], int):
        raise OnnxLossError(
            f"The graph takes exactly {ids.shape[-1]} token(s) a row, so it cannot give full logits for a "
            "text. Use the file with a dynamic sequence length, not the one for single decoding steps."
        )
    return ids


def _find_logits(graph: ir.Graph) -> ir.Value:
    names = [str(value.name) for value in graph.outputs]
    if "logits" in names:
        return graph.outputs[names.index("logits")]
    if "token_loss" in names and (logits := _logits_behind_our_loss(graph)) is not None:
        return logits
    if "token_loss" in names and any(node.op_type == "Loop" for node in graph):
        raise OnnxLossError("The graph computes its logits inside a loop. Start from an export without --long.")
    if re.search("hidden|present|pool|embed|loss", names[0]):
        raise OnnxLossError(
            f"The graph has no logits output (its outputs: {', '.join(names[:6])}). Export it with its "
            "language-model head."
        )
    return graph.outputs[0]


def _logits_behind_our_loss(graph: ir.Graph) -> ir.Value | None:
    """For a model.onnx of ours that has been through another tool.

    graph/public/cross_entropy.py takes a LogSoftmax of all the logits, of slices of them, or of tiles that are computed
    apart. Those are joined here.
    """
    softmax = next((node for node in reversed(graph) if node.op_type == "LogSoftmax"), None)
    if softmax is None:
        return None
    source = input_of(softmax, 0).producer()
    if source is not None and source.op_type == "Slice":
        source = input_of(source, 0).producer()
    if source is not None and source.op_type == "Reshape":
        return input_of(source, 0)
    tiles = tiled_softmax.tiles_beside(softmax)
    if not tiles:
        return None
    op, ids = Ops(graph), _find_input_ids(list(graph.inputs))
    joined = op.Concat(*tiles, axis=-1)
    joined.name = JOINED_TILES_NAME
    return op.Reshape(joined, op.join(op.Shape(ids), [-1]))


def _empty_past_shape(op: Ops, past: ir.Value, batch_size: ir.Value, attention_sizes: Mapping[str, int]) -> ir.Value:
    """The shape of a past input that holds no token."""
    declared = list(past.shape or ())
    shape: list[object] = []
    for axis, size in enumerate(declared):
        role = _role_of_past_axis(len(declared), axis, str(size))
        is_fixed = isinstance(size, int)
        if is_fixed and role != "past":
            shape.append([size])
        elif role == "batch":
            merged_with_heads = "head" in str(size)  # as in Bloom
            shape.append(op.Mul(batch_size, attention_sizes.get("heads", 1)) if merged_with_heads else batch_size)
        elif role == "past" and not is_fixed:
            shape.append([0])
        elif role in attention_sizes:
            shape.append([attention_sizes[role]])
        else:
            raise OnnxLossError(
                f"Cannot make an empty {past.name} of shape {past.shape}. Put the model's config.json or "
                "genai_config.json beside it, and use a graph whose past length is dynamic."
            )
    return op.join(*shape)


def _role_of_past_axis(rank: int, axis: int, axis_name: str) -> str:
    if rank in _PAST_AXES_BY_RANK:
        return _PAST_AXES_BY_RANK[rank][axis]
    if re.search("past|seq", axis_name):
        return "past"
    return "batch" if axis == 0 else "unknown"
