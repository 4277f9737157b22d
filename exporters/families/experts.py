"""Mixtures of experts: sort the tokens by expert, so that each expert's weights are read once, in place."""

from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

from onnxloss.exporters.load import loading
from onnxloss.exporters.trace.symbolic import marked_node


def mark_experts(model: torch.nn.Module) -> None:
    ExpertsInterface.register("onnxloss", _sorted_experts)
    loading.set_implementation(model, experts="onnxloss")


class Routing:
    """Each token visits the k experts in its row of `choices` [tokens, k]. This sorts those visits by expert."""

    def __init__(self, choices: torch.Tensor, expert_count: int) -> None:
        self.k = choices.shape[-1]
        self.expert_of_visit, self._order = choices.reshape(-1).sort()
        self.visit_counts = (self.expert_of_visit[:, None] == torch.arange(expert_count)).sum(0)

    def spread(self, tokens: torch.Tensor) -> torch.Tensor:
        """[tokens, width] to [visits, width]."""
        return tokens.index_select(0, self._order // self.k)

    def linear(self, x: torch.Tensor, weights: torch.Tensor, in_first: bool) -> torch.Tensor:
        """Each visit times its expert's matrix: [experts, in, out] if `in_first`, else [experts, out, in]."""
        shape = (x.shape[0], weights.shape[2 if in_first else 1])
        return marked_node("ExpertMatMul", [x, weights, self.visit_counts], {"in_first": int(in_first)}, shape)

    def collect(self, visits: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """[visits, width] to [tokens, width], weighted by `shares` [tokens, k]."""
        unsorted = visits.index_select(0, self._order.argsort()).view(-1, self.k, visits.shape[1])
        return (unsorted * shares[:, :, None]).sum(1)


def _sorted_experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """[tokens, width] to [tokens, width], for any experts module that uses transformers' interface."""
    routing = Routing(top_k_index, module.down_proj.shape[0])

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        x = routing.linear(x, getattr(module, name), module.is_transposed)
        if module.has_bias:
            x = x + getattr(module, f"{name}_bias").index_select(0, routing.expert_of_visit)
        return x

    x = routing.spread(hidden_states)
    x = module._apply_gate(project(x, "gate_up_proj")) if module.has_gate else module.act_fn(project(x, "up_proj"))
    x = project(x, "down_proj")
    if getattr(module, "has_post_expert_norm", False):  # transformers 5.17 has no such models
        x = module._apply_post_expert_norm(x, routing.expert_of_visit)
    return routing.collect(x, top_k_weights)
