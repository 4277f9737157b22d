"""Copy a model's structure, and share its weights."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load import lazy_weights


def private_copy(model: torch.nn.Module) -> torch.nn.Module:
    """A float32 copy on the CPU. Its parameters share storage with the original's, as lazy weights if need be."""
    ready_made: dict[int, Any] = {}  # deepcopy takes these, by the id of the original, in place of copying
    for parameter in model.parameters():
        if parameter.is_meta or not parameter.is_floating_point() or parameter.itemsize == 1:
            raise OnnxLossError(
                "The model has offloaded or quantised weights. Give its name or its folder in place of the model, or "
                "load it whole, in floating point."
            )
        ready_made[id(parameter)] = torch.nn.Parameter(lazy_weights.as_float32(parameter), requires_grad=False)
    for buffer in model.buffers():
        dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
        ready_made[id(buffer)] = lazy_weights.values(buffer).detach().to("cpu", dtype, copy=True)
    with _WithoutHistory():
        return copy.deepcopy(model, ready_made)


class _WithoutHistory(torch.overrides.TorchFunctionMode):
    """A module may keep a result of its last call, as RecurrentGemma does. deepcopy refuses one with a gradient."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))
