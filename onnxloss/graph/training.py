"""The forms of a graph that onnxruntime-training can differentiate and optimise."""

import dataclasses
from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph import files, public, tidy
from onnxloss.graph.ops import BOOL, CONTRIB, FLOAT, INT64, Ops
from onnxloss.store.manifest import ExportOptions, Manifest

SHARE = "share"


@dataclass(frozen=True)
class AdamW:
    """With PyTorch's arithmetic and its default betas and epsilon."""

    weight_decay: float = 0.0
    clip: float = 1.0  # the largest norm of all gradients together; 0 for none


def forward(core: ir.Model, manifest: Manifest, shared: bool) -> ir.Model:
    """model.onnx with `loss` as its one output, and weights under PyTorch's names and layouts.

    With `shared`, the loss is multiplied by one more input: this batch's share of a step's targets.
    """
    model = public.build(core, dataclasses.replace(manifest, options=ExportOptions()))
    op = Ops(model.graph)
    for name, value in list(model.graph.initializers.items()):
        if name.endswith(tidy.TRANSPOSED) and (data := value.const_value) is not None:
            original = op.weight(name.removesuffix(tidy.TRANSPOSED), tidy.transposed(data))
            value.replace_all_uses_with(op.Transpose(original, perm=[1, 0]))
    loss = model.graph.outputs[0]
    model.graph.outputs.clear()
    loss.name = None
    op.output(op.Mul(loss, op.input(SHARE, FLOAT, [])) if shared else loss, "loss", FLOAT, [])
    files.finish(model)
    for node in model.graph:
        if node.op_type == "LayerNormalization":  # its gradient reads the mean and the deviation
            node.resize_outputs(3)
            for index in (1, 2):
                node.outputs[index].name = f"{node.outputs[0].name}/statistic{index}"
    return model


def optimizer(settings: AdamW) -> ir.Model:
    op = Ops(ir.Graph([], [], nodes=[], opset_imports={"": 18}, name="optimizer"))
    rate, step = op.input("learning_rate", FLOAT, [1]), op.input("step", INT64, [1])
    names = ("params", "gradients", "first_order_moments", "second_order_moments")
    params, gradients, *moments = (ir.Value(name=name, type=ir.SequenceType(ir.TensorType(FLOAT))) for name in names)
    op.graph.inputs.extend([params, gradients, *moments])
    if settings.clip:
        gradients = op.contrib("InplaceClipGradNorm", gradients, max_norm=float(settings.clip))
        gradients.type = params.type
    attributes = {"alpha": 0.9, "beta": 0.999, "epsilon": 1e-8, "correct_bias": 1, "adam_mode": 0}
    inputs = [rate, step, params, gradients, *moments]
    (updated,) = op.node(
        "AdamWOptimizer", inputs, {**attributes, "weight_decay": float(settings.weight_decay)}, 1, CONTRIB
    )
    op.output(updated, "updated", BOOL, [1])
    return files.finish(ir.Model(op.graph, ir_version=10, producer_name="onnxloss"))
