"""Copy a model's structure, and share its weights."""

import copy
from typing import Any

import torch

from onnxloss.errors import OnnxLossError
from onnxloss.exporters import lazy_weights


def private_copy(model: torch.nn.Module) -> torch.nn.Module:
    """A float32 copy on the CPU. Its parameters share storage with the original's, as lazy weights if need be."""
    ready_made: dict[int, Any] = {}  # deepcopy takes these, by the id of the original, in place of copying
    for parameter in model.parameters():
        if parameter.is_meta or not parameter.is_floating_point():
            raise OnnxLossError(
                "The model has offloaded or quantised weights. Load it whole, in floating point, and use "
                "--precision int8 to quantise."
            )
        ready_made[id(parameter)] = torch.nn.Parameter(lazy_weights.as_float32(parameter), requires_grad=False)
    for buffer in model.buffers():
        dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
        ready_made[id(buffer)] = lazy_weights.values(buffer).detach().to("cpu", dtype, copy=True)
    return copy.deepcopy(model, ready_made)
