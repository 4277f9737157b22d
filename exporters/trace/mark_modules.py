"""Mark activations, norms and layer outputs. A module's name makes it a candidate, and a trial run confirms it."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from onnxloss.exporters.trace.symbolic import marked_node


def mark_modules(model: torch.nn.Module) -> None:
    for module in model.modules():
        forward = _conv1d_forward(module) or _gelu_forward(module) or _rms_norm_forward(module)
        if forward is not None:
            module.forward = forward
    _mark_layer_outputs(model)


def _mark_layer_outputs(model: torch.nn.Module) -> None:
    """Layers are numbered in the order in which they run, anew on each call of the model."""
    numbers = itertools.count()

    def restart(*_: Any) -> None:
        nonlocal numbers
        numbers = itertools.count()

    model.register_forward_pre_hook(restart)
    on_layer_outputs(model, lambda x: marked_node("Layer", [x], {"index": next(numbers)}, x.shape))


def on_layer_outputs(model: torch.nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Pass each decoder layer's hidden states through `change`."""

    def hook(_: torch.nn.Module, __: Any, output: Any) -> Any:
        if isinstance(output, torch.Tensor):
            return change(output)
        if type(output) in (tuple, list) and isinstance(output[0], torch.Tensor):
            return type(output)([change(output[0]), *output[1:]])
        return output

    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):  # the base class of transformers' decoder layers
            module.register_forward_hook(hook)


def _conv1d_forward(module: Any) -> Callable | None:
    """GPT-2's linear layer without its two reshapes."""
    return (lambda x: x @ module.weight + module.bias) if type(module) is Conv1D else None


def _gelu_forward(module: torch.nn.Module) -> Callable | None:
    if "gelu" not in type(module).__name__.lower() or list(module.parameters()):
        return None
    probe = torch.cat([torch.linspace(-6, 6, 97), torch.tensor([-1e3, 30, 1e3])])
    for tanh in (0, 1):
        if _computes(module, probe, functional.gelu(probe, approximate="tanh" if tanh else "none")):
            return functools.partial(_marked_gelu, tanh)
    return None


def _marked_gelu(tanh: int, x: torch.Tensor) -> torch.Tensor:
    return marked_node("Gelu", [x], {"tanh": tanh}, x.shape)


def _rms_norm_forward(module: Any) -> Callable | None:
    weight = getattr(module, "weight", None)
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not re.search("rms|t5layernorm", type(module).__name__.lower()) or not epsilon:
        return None
    if not isinstance(weight, torch.nn.Parameter) or weight.ndim != 1:
        return None
    sizes = torch.tensor([1e-3, 1, 1e2])[None, :, None]  # the smallest shows where epsilon goes
    probe = sizes * (torch.randn(1, 3, len(weight), generator=torch.Generator().manual_seed(0)) + 0.5)
    for offset in (0, 1):  # Gemma multiplies by 1 + weight
        if _computes(module, probe, functional.rms_norm(probe, weight.shape, weight + offset, epsilon)):
            return functools.partial(_marked_rms_norm, module, module.forward, offset, float(epsilon))
    return None


def _marked_rms_norm(
    module: Any, original: Callable, offset: int, epsilon: float, *inputs: torch.Tensor, **keywords: Any
) -> torch.Tensor:
    if len(inputs) != 1 or keywords:  # a gate, say
        return original(*inputs, **keywords)
    weight = module.weight + offset if offset else module.weight
    return marked_node("RMSNorm", [inputs[0], weight], {"epsilon": epsilon}, inputs[0].shape)


def _computes(module: torch.nn.Module, probe: torch.Tensor, expected: torch.Tensor) -> bool:
    try:
        found = module(probe)
    except Exception:  # it needs other arguments, so it is something else
        return False
    if not torch.is_tensor(found) or found.shape != expected.shape:
        return False
    return torch.allclose(found, expected, rtol=1e-5, atol=1e-6)
