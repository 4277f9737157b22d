"""xLSTM's matrix memory, which PyTorch computes in loops over chunks and tokens."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxloss.exporters.trace.mark_recurrence import recurrence, running_maximum


def adapt(module: Any) -> None:
    module.config.max_inference_chunksize = sys.maxsize  # past it, the model would loop over parts of the row
    module.forward = functools.partial(_forward, module.config.eps)


def _forward(
    epsilon: float, query: Tensor, key: Tensor, value: Tensor, igate: Tensor, fgate: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """The gates are [batch, heads, sequence], and the rest and the result [batch, heads, sequence, size].

    memory = sigmoid(fgate) * memory + exp(igate) * key.T @ [value, 1], and the result is the first part of
    query @ memory over the size of the second. The memory is kept divided by exp(largest), so that nothing overflows.
    """
    query, key, value, igate, fgate = (x.transpose(1, 2) for x in (query, key, value, igate, fgate))
    log_decay = -functional.softplus(-fgate)
    largest = running_maximum(log_decay, igate, start=0)
    earlier_largest = functional.pad(largest, (0, 0, 1, -1))
    decay, weight = (earlier_largest + log_decay - largest).exp(), (igate - largest).exp()
    value_and_one = torch.cat([value, torch.ones_like(value[..., :1])], dim=-1)
    read = recurrence(decay[..., None], key * weight[..., None], value_and_one, query * query.shape[-1] ** -0.5)
    size = read[..., -1:].abs().maximum((-largest).exp()[..., None]) + epsilon
    return (read[..., :-1] / size).transpose(1, 2), None
