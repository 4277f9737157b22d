"""DBRX loops over the experts that were chosen, which a trace cannot follow."""

import functools
from typing import Any

import torch

from onnxloss.exporters.families.experts import Routing


def adapt(module: Any) -> None:
    """DBRX stores each matrix as [experts * inner, width]. `Routing` takes [experts, inner, width]."""
    for weight in (module.mlp.w1, module.mlp.v1, module.mlp.w2):
        weight.data = weight.data.view(module.num_experts, -1, module.hidden_size)
    module.forward = functools.partial(_forward, module.mlp, module.num_experts)


def _forward(mlp: Any, expert_count: int, x: torch.Tensor, choices: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    routing = Routing(choices, expert_count)
    visits = routing.spread(x.flatten(0, 1))
    gate, up = (routing.linear(visits, weight, in_first=False) for weight in (mlp.w1, mlp.v1))
    visits = routing.linear(mlp.activation_fn(gate) * up, mlp.w2, in_first=True)
    return routing.collect(visits, shares).view(x.shape)
