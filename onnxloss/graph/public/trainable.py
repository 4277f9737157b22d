"""The forms of a graph that onnxruntime-training can differentiate and optimise."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph import cleanup, weights
from onnxloss.graph.normalise import TRANSPOSED_SUFFIX
from onnxloss.graph.ops import BOOL, FLOAT, INT64, Ops, tensor_sequence


@dataclass(frozen=True)
class AdamW:
    """With PyTorch's arithmetic and its default betas and epsilon."""

    weight_decay: float = 0.0
    clip: float = 1.0  # the largest norm of all gradients together; 0 for none


def forward(model: ir.Model, accumulating: bool) -> ir.Model:
    """From a model.onnx built for gradients: `loss` is the one output, and weights have PyTorch's names and layouts.

    If `accumulating`, the loss is multiplied by one more input, `share`: this batch's share of a step's targets.
    """
    op = Ops(model.graph)
    for name, value in list(model.graph.initializers.items()):
        if name.endswith(TRANSPOSED_SUFFIX) and value.const_value is not None:
            original = op.weight(name.removesuffix(TRANSPOSED_SUFFIX), weights.transposed(value.const_value))
            value.replace_all_uses_with(op.Transpose(original, perm=[1, 0]))
    loss = model.graph.outputs[0]
    model.graph.outputs.clear()
    loss.name = None
    if accumulating:
        loss = op.Mul(loss, op.input("share", FLOAT, []))
    op.output(loss, "loss", FLOAT, [])
    cleanup.finish(model)
    for node in model.graph:
        if node.op_type == "LayerNormalization":  # its gradient reads two more outputs: the mean and the deviation
            node.resize_outputs(3)
            for index in (1, 2):
                node.outputs[index].name = f"{node.outputs[0].name}/statistic{index}"
    return model


def optimizer(settings: AdamW) -> ir.Model:
    """One step: clip the gradients, then update the parameters in place. The input names are ONNX Runtime's."""
    op = Ops.new_graph("optimizer", opset=18)
    learning_rate = op.input("learning_rate", FLOAT, [1])
    step = op.input("step", INT64, [1])
    names = ("params", "gradients", "first_order_moments", "second_order_moments")
    parameters, gradients, *moments = (tensor_sequence(name, FLOAT) for name in names)
    op.graph.inputs.extend([parameters, gradients, *moments])
    if settings.clip:
        gradients = op.contrib("InplaceClipGradNorm", gradients, max_norm=float(settings.clip))
        gradients.type = parameters.type
    updated = op.contrib(
        "AdamWOptimizer",
        learning_rate,
        step,
        parameters,
        gradients,
        *moments,
        alpha=0.9,
        beta=0.999,
        epsilon=1e-8,
        correct_bias=1,
        adam_mode=0,  # PyTorch's order of weight decay and update
        weight_decay=float(settings.weight_decay),
    )
    op.output(updated, "updated", BOOL, [1])
    return cleanup.finish(ir.Model(op.graph, ir_version=10, producer_name="onnxloss"))
