"""Mixtures of experts: sort the tokens by expert, so that each expert's weights are read once, in place."""

from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

from onnxloss.exporters import source
from onnxloss.exporters.modules import mark


def mark_experts(model: torch.nn.Module) -> None:
    ExpertsInterface.register("onnxloss", _sorted_experts)
    source.set_implementation(model, experts="onnxloss")


class Routing:
    """`choices` [tokens, k] as one list of visits, sorted by expert."""

    def __init__(self, choices: torch.Tensor, experts: int) -> None:
        self.k = choices.shape[-1]
        self.expert, self._order = choices.reshape(-1).sort()
        self.counts = (self.expert[:, None] == torch.arange(experts)).sum(0)

    def spread(self, tokens: torch.Tensor) -> torch.Tensor:
        """[tokens, width] to [visits, width]."""
        return tokens.index_select(0, self._order // self.k)

    def linear(self, x: torch.Tensor, weights: torch.Tensor, in_first: bool) -> torch.Tensor:
        """Each visit times its expert's matrix: [experts, in, out] if `in_first`, else [experts, out, in]."""
        shape = (x.shape[0], weights.shape[2 if in_first else 1])
        return mark("ExpertMatMul", [x, weights, self.counts], {"in_first": int(in_first)}, shape)

    def collect(self, visits: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """[visits, width] to [tokens, width], weighted by `shares` [tokens, k]."""
        unsorted = visits.index_select(0, self._order.argsort()).view(-1, self.k, visits.shape[1])
        return (unsorted * shares[:, :, None]).sum(1)


def _sorted_experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    routing = Routing(top_k_index, module.down_proj.shape[0])

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        x = routing.linear(x, getattr(module, name), module.is_transposed)
        return x + getattr(module, f"{name}_bias").index_select(0, routing.expert) if module.has_bias else x

    x = routing.spread(hidden_states)
    x = module._apply_gate(project(x, "gate_up_proj")) if module.has_gate else module.act_fn(project(x, "up_proj"))
    x = project(x, "down_proj")
    if module.has_post_expert_norm:
        x = module._apply_post_expert_norm(x, routing.expert)
    return routing.collect(x, top_k_weights)
