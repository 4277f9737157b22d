"""Whether a WebGPU device takes a tensor of some size in one buffer.

ONNX Runtime does not tell a device's limit. It spreads a larger tensor over several buffers, and its softmax and norms
then give wrong numbers without an error. So this runs those two on a tensor of the size in question.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxloss.errors import OutOfMemoryError
from onnxloss.graph import cleanup
from onnxloss.graph.ops import FLOAT, Ops
from onnxloss.options.models import RunOptions
from onnxloss.runtime import lowered
from onnxloss.runtime.session import Session

_WIDTH = 1024
_OPSET, _IR_VERSION = 18, 9
_known: dict[tuple[int, str], bool] = {}


def can_hold(size: int, options: RunOptions) -> bool:
    """`size` is in bytes."""
    question = (size, repr(options.provider_settings))
    if question not in _known:
        try:
            _known[question] = _is_right(size // (4 * _WIDTH), options)
        except OutOfMemoryError:
            return False
    return _known[question]


def _is_right(rows: int, options: RunOptions) -> bool:
    """Each row holds one number many times. Its softmax sums to 1, and once it is normed its mean is 1."""
    op = Ops.new_graph("buffers", _OPSET)
    ones = np.ones(_WIDTH, np.float32)
    tensor = op.Mul(op.input("numbers", FLOAT, ["rows", 1]), ones)
    normed = op.SimplifiedLayerNormalization(tensor, ones, axis=-1)
    op.output(op.reduce("ReduceSum", op.Softmax(tensor, axis=1), axis=1), "sums", FLOAT)
    op.output(op.reduce("ReduceMean", normed, axis=1), "means", FLOAT)
    graph = lowered.serialise(cleanup.finish(ir.Model(op.graph, ir_version=_IR_VERSION)), Path())
    results = Session(graph, options).run({"numbers": np.linspace(1, 3, rows, dtype=np.float32)[:, None]})
    return all(np.allclose(result, 1, atol=1e-3) for result in results.values())
