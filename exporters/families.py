"""Replacements for the few modules that cannot be traced, by class name.

A replacement is a function in a small file of this folder that takes the module and its inputs. It changes
only the copy that is traced; the self-check compares the result with the untouched model.
"""

import functools
from collections.abc import Callable

import torch

FORWARDS: dict[str, Callable] = {}


def adapt(model: torch.nn.Module) -> None:
    for module in model.modules():
        if forward := FORWARDS.get(type(module).__name__):
            module.forward = functools.partial(forward, module)
