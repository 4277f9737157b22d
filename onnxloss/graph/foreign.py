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
from onnxloss.graph import files
from onnxloss.graph.loss import ROWS
from onnxloss.graph.ops import INT64, Ops, input_of

_ZERO = ("use_cache_branch", "num_logits_to_keep", "logits_to_keep")
_BATCH_SCALED = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}


def adopt(model: ir.Model, sizes: Mapping[str, int]) -> ir.Model:
    """Somebody else's model as a core. `sizes` gives `heads`, `kv_heads` and `head_size` where known."""
    if (opset := model.opset_imports.get("", 0)) < 10:
        raise OnnxLossError(f"The graph has opset {opset}, and the loss needs 10 or later. Export it again.")
    model.ir_version = max(model.ir_version, 4)  # before 4, every weight is an input too
    common.RemoveInitializersFromInputsPass()(model)
    common.LiftConstantsToInitializersPass(size_limit=4096)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    for value in model.graph.initializers.values():
        if (data := value.const_value) is not None:
            value.type, value.shape = ir.TensorType(data.dtype), ir.Shape(data.shape.numpy())
    return close(model, sizes)


def close(model: ir.Model, sizes: Mapping[str, int]) -> ir.Model:
    graph = model.graph
    op = Ops(graph)
    theirs, logits = list(graph.inputs), _logits(graph)
    their_ids = _ids(theirs)
    graph.inputs.clear()
    graph.outputs.clear()
    ids = op.input("input_ids", INT64, ROWS)
    nested = their_ids.shape is not None and len(their_ids.shape) == 3  # the model zoo's GPT-2

    for value in theirs:
        name, dtype = str(value.name), value.dtype or INT64
        if value is their_ids or name == "labels":
            fed = op.unsqueeze(ids, 1) if nested else ids
        elif name == "attention_mask" and (value.shape is None or len(value.shape) == 2):
            fed = op.full(op.Shape(ids), np.float32(1))
        elif name == "position_ids":
            fed = op.input(name, INT64, ROWS)
        elif name in _ZERO:
            fed = op.constant(np.zeros([1] * len(value.shape or ()), np.int64))
        elif name.startswith("past"):
            fed = op.full(_empty_past(op, value, op.dims(ids, 0), sizes), np.float32(0))
        else:
            raise OnnxLossError(
                f"The graph has an input {name} {value.shape}, whose value cannot be guessed. Export it with "
                "input_ids, attention_mask, position_ids and past state only."
            )
        value.replace_all_uses_with(op.cast(fed, dtype))
    result = op.rows(logits) if nested else logits
    logits.name = None
    op.output(result, "logits", logits.dtype or ir.DataType.FLOAT, [*ROWS, None])
    return files.finish(model)


def fixed_batch(model: ir.Model) -> bool:
    shape = _ids([value for value in model.graph.inputs if not value.is_initializer()]).shape
    return shape is not None and isinstance(shape[0], int)


def scales_across_batch(model: ir.Model) -> bool:
    return any(node.op_type in _BATCH_SCALED for node in model.graph.all_nodes())


def precision(model: ir.Model) -> str:
    """The narrowest type among the matrices."""
    bits = {node.attributes.get_int("bits", 4) or 4 for node in model.graph.all_nodes() if "NBits" in node.op_type}
    for value in files.weights(model):
        if (data := value.const_value) is not None and len(data.shape) > 1 and data.dtype != ir.DataType.BOOL:
            bits.add(data.dtype.bitwidth if data.size > 256 else 32)
    narrowest = min(bits, default=32)
    return "int4" if narrowest < 8 else "int8" if narrowest == 8 else "fp16" if narrowest == 16 else "fp32"


def _ids(inputs: list[ir.Value]) -> ir.Value:
    found = next((value for value in inputs if value.name == "input_ids"), inputs[0] if len(inputs) == 1 else None)
    if found is None or found.dtype is None or not found.dtype.is_integer():
        names = ", ".join(str(value.name) for value in inputs[:6])
        raise OnnxLossError(f"The graph takes no token ids (its inputs: {names}). Give a causal language model.")
    if found.shape is not None and isinstance(found.shape[-1], int):
        raise OnnxLossError(
            f"The graph takes exactly {found.shape[-1]} token(s) a row, so it cannot give full logits for a "
            "text. Use the file with a dynamic sequence length, not the one for single decoding steps."
        )
    return found


def _logits(graph: ir.Graph) -> ir.Value:
    names = [str(value.name) for value in graph.outputs]
    if "logits" in names:
        return graph.outputs[names.index("logits")]
    if "token_loss" in names:  # one of ours that has been through another tool: LogSoftmax(Reshape(logits))
        for node in reversed(graph):
            reshape = input_of(node, 0).producer() if node.op_type == "LogSoftmax" else None
            if reshape is not None and reshape.op_type == "Reshape":
                return input_of(reshape, 0)
    if re.search("hidden|present|pool|embed|loss", names[0]):
        raise OnnxLossError(
            f"The graph has no logits output (its outputs: {', '.join(names[:6])}). Export it with its "
            "language-model head."
        )
    return graph.outputs[0]


def _empty_past(op: Ops, value: ir.Value, batch: ir.Value, sizes: Mapping[str, int]) -> ir.Value:
    dims = list(value.shape or ())
    roles = {4: ("batch", "kv_heads", "past", "head_size"), 5: ("", "batch", "kv_heads", "past", "head_size")}
    shape: list[object] = []
    for axis, size in enumerate(dims):
        named = "past" if re.search("past|seq", str(size)) else "batch" if axis == 0 else ""
        role = roles[len(dims)][axis] if len(dims) in roles else named
        if isinstance(size, int) and role != "past":
            shape.append([size])
        elif role == "batch":
            shape.append(op.Mul(batch, sizes.get("heads", 1)) if "head" in str(size) else batch)
        elif role == "past" and not isinstance(size, int):
            shape.append([0])
        elif role in sizes:
            shape.append([sizes[role]])
        else:
            raise OnnxLossError(
                f"Cannot make an empty {value.name} of shape {value.shape}. Put the model's config.json or "
                "genai_config.json beside it, and use a graph whose past length is dynamic."
            )
    return op.join(*shape)
