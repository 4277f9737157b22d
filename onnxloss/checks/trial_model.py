"""A model small enough to build in a moment, without PyTorch, that still needs every library a real one does."""

import numpy as np
import onnx_ir as ir

from onnxloss.graph import cleanup, marks
from onnxloss.graph.ops import BATCH_SEQUENCE, FLOAT, INT64, Ops, describe
from onnxloss.store.manifest import Capabilities, ExportOptions, Manifest, ModelFacts, Source

VOCABULARY = 96
_HEADS, _KV_HEADS, _HEAD_SIZE = 4, 2, 16
_WIDTH = _HEADS * _HEAD_SIZE
_OPSET, _IR_VERSION = 18, 10


def manifest(precision: str) -> Manifest:
    return Manifest(
        source=Source(name="trial", model_type="trial"),
        options=ExportOptions(precision, _OPSET),
        model=ModelFacts(vocab_size=VOCABULARY, context=None),
        capabilities=Capabilities(fused=True, packed=True),
    )


def core() -> ir.Model:
    """One attention layer with grouped heads and random weights, in fp32."""
    op, random = Ops.new_graph("trial", _OPSET), np.random.default_rng(0)

    def weight(name: str, *shape: int) -> ir.Value:
        return op.weight(name, ir.tensor(random.normal(0, 0.3, shape).astype(np.float32)))

    def marked(op_type: str, *inputs: ir.Value, **attributes: float) -> ir.Value:
        return op.node(op_type, inputs, attributes, domain=marks.DOMAIN)[0]

    def heads(name: str, count: int) -> ir.Value:
        product = op.MatMul(embedded, weight(name, _WIDTH, count * _HEAD_SIZE))
        return op.Transpose(op.Reshape(product, [0, 0, count, _HEAD_SIZE]), perm=[0, 2, 1, 3])

    table = weight("embeddings", VOCABULARY, _WIDTH)
    embedded = op.Gather(table, op.input("input_ids", INT64, BATCH_SEQUENCE))
    attended = marked(
        "Attention",
        heads("query", _HEADS),
        heads("key", _KV_HEADS),
        heads("value", _KV_HEADS),
        scale=_HEAD_SIZE**-0.5,
        window=0,
        chunk=0,
        softcap=0.0,
        heads=_HEADS,
        kv_heads=_KV_HEADS,
        head_size=_HEAD_SIZE,
        value_size=_HEAD_SIZE,
    )
    hidden = marked("RMSNorm", op.Reshape(attended, [0, 0, _WIDTH]), weight("norm", _WIDTH), epsilon=1e-6)
    logits = op.MatMul(hidden, op.Transpose(table, perm=[1, 0]))
    op.graph.outputs.append(describe(logits, "logits", FLOAT, [*BATCH_SEQUENCE, VOCABULARY]))
    return cleanup.finish(ir.Model(op.graph, ir_version=_IR_VERSION))
