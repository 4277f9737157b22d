"""Adapters for the few modules that cannot be traced, by class name.

An adapter is a function, in a small file of this folder, that changes one module of the copy that is traced.
The self-check compares the result with the untouched model.
"""

from collections.abc import Callable

import torch

from onnxloss.exporters import dbrx

ADAPTERS: dict[str, Callable[[torch.nn.Module], None]] = {"DbrxExperts": dbrx.adapt}


def adapt(model: torch.nn.Module) -> None:
    for module in model.modules():
        if adapter := ADAPTERS.get(type(module).__name__):
            adapter(module)
