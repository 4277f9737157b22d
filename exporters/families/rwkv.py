"""RWKV's attention is a weighted mean of the values so far, which PyTorch computes in a loop over the tokens."""

from typing import Any

import torch
from torch import Tensor

from onnxloss.exporters.load.lazy_weights import LazyWeight
from onnxloss.exporters.trace.mark_recurrence import decayed_sum, running_maximum

_FAR_BELOW = -1e30


def weighted_mean(time_decay: Tensor, time_first: Tensor, key: Tensor, value: Tensor, **_: Any) -> tuple[Tensor, None]:
    """`key`, `value` and the result are [batch, sequence, channels].

    A token's weight is exp(key + time_first) for itself, and exp(key) for the next, and then it decays. Each sum is
    kept divided by its largest weight, exp(largest), so that nothing overflows.
    """
    log_decay = -time_decay.exp().expand_as(key)
    largest = running_maximum(log_decay, key, start=_FAR_BELOW)
    earlier_largest = _one_token_later(largest, _FAR_BELOW)
    decay, weight = (earlier_largest + log_decay - largest).exp(), (key - largest).exp()
    earlier_values = _one_token_later(decayed_sum(decay, weight * value), 0)
    earlier_weights = _one_token_later(decayed_sum(decay, weight), 0)

    own_key = key + time_first
    scale = earlier_largest.maximum(own_key)
    earlier_share, own_share = (earlier_largest - scale).exp(), (own_key - scale).exp()
    return (earlier_share * earlier_values + own_share * value) / (earlier_share * earlier_weights + own_share), None


def _one_token_later(x: Tensor, first: float) -> Tensor:
    return torch.nn.functional.pad(x, (0, 0, 1, -1), value=first)


def rescale_own_copies(model: Any) -> None:
    """At its first call, RWKV divides some weights in place. Do that now, and to copies, since they may be a user's."""
    for module in model.modules():
        if type(module).__name__ != "RwkvModel" or module.layers_are_rescaled:
            continue
        for block in module.blocks:
            for weight in (block.attention.output.weight, block.feed_forward.value.weight):
                if not isinstance(weight, LazyWeight):  # which copies itself when it is written
                    weight.data = weight.data.clone()
        module._rescale_layers()
