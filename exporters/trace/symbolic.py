"""Put a marked node into a trace. graph/marks.py defines the marked nodes."""

from collections.abc import Sequence
from typing import Any

import torch

from onnxloss.graph.marks import DOMAIN


def marked_node(op_type: str, inputs: Sequence[torch.Tensor], attributes: dict[str, Any], shape: Any) -> torch.Tensor:
    """Its one float32 output has `shape`. Outside a trace it gives zeros."""
    name = f"{DOMAIN}::{op_type}"
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=torch.float32, shape=shape, version=1)
