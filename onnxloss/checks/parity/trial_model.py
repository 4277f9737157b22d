"""A model small enough to build in a moment, without PyTorch, that still needs every library a real one does."""

import numpy as np
import onnx_ir as ir

from onnxloss.graph import cleanup, marks
from onnxloss.graph.ops import BATCH_SEQUENCE, FLOAT, INT64, Ops, describe
from onnxloss.options.exporting import ExportOptions
from onnxloss.store.manifest import Capabilities, Manifest, ModelFacts, Source

VOCABULARY = 96
_HEADS, _KV_HEADS, _HEAD_SIZE = 16, 4, 16
_WIDTH = _HEADS * _HEAD_SIZE
_WINDOW = 8
_OPSET, _IR_VERSION = 18, 10


def manifest(precision: str) -> Manifest:
    return Manifest(
        source=Source(name="trial", model_type="trial"),
        options=ExportOptions(precision=precision, opset=_OPSET),
        model=ModelFacts(vocab_size=VOCABULARY, context=None),
        capabilities=Capabilities(fused=True, packed=True),
    )


def core() -> ir.Model:
    """Two attention layers with grouped heads and random weights, in fp32. The second has a window and sinks."""
    op, random = Ops.new_graph("trial", _OPSET), np.random.default_rng(0)

    def weight(name: str, *shape: int, mean: float = 0, spread: float = _WIDTH**-0.5) -> ir.Value:
        return op.weight(name, ir.tensor(random.normal(mean, spread, shape).astype(np.float32)))

    def marked(op_type: str, *inputs: ir.Value, **attributes: float) -> ir.Value:
        return op.node(op_type, inputs, attributes, domain=marks.DOMAIN)[0]

    def heads(x: ir.Value, name: str, count: int) -> ir.Value:
        product = op.MatMul(x, weight(name, _WIDTH, count * _HEAD_SIZE))
        return op.Transpose(op.Reshape(product, [0, 0, count, _HEAD_SIZE]), perm=[0, 2, 1, 3])

    def layer(x: ir.Value, name: str, window: int, *sinks: ir.Value) -> ir.Value:
        x = marked("RMSNorm", x, weight(f"{name}.norm", _WIDTH, mean=1), epsilon=1e-6)
        query = heads(x, f"{name}.query", _HEADS)
        key, value = heads(x, f"{name}.key", _KV_HEADS), heads(x, f"{name}.value", _KV_HEADS)
        sizes = {"heads": _HEADS, "kv_heads": _KV_HEADS, "head_size": _HEAD_SIZE, "value_size": _HEAD_SIZE}
        attended = marked(
            "Attention", query, key, value, *sinks, scale=0.5, window=window, chunk=0, softcap=0.0, **sizes
        )
        return op.Reshape(attended, [0, 0, _WIDTH])

    table = weight("embeddings", VOCABULARY, _WIDTH)
    hidden = layer(op.Gather(table, op.input("input_ids", INT64, BATCH_SEQUENCE)), "first", 0)
    hidden = layer(hidden, "second", _WINDOW, weight("sinks", _HEADS, mean=3, spread=1))
    logits = op.MatMul(hidden, op.Transpose(table, perm=[1, 0]))
    op.graph.outputs.append(describe(logits, "logits", FLOAT, [*BATCH_SEQUENCE, VOCABULARY]))
    return cleanup.finish(ir.Model(op.graph, ir_version=_IR_VERSION))
