"""Mark state-space and linear-attention layers as the recurrences of graph/recurrence.py.

Their PyTorch forms loop over tokens or chunks, and a trace would unroll that loop for one length only. These take their
place, through exporters/families. They keep transformers' argument names, since it passes them by keyword.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxloss.exporters.trace.symbolic import marked_node


def recurrence(decay: Tensor, key: Tensor, value: Tensor, query: Tensor, beta: Tensor | None = None) -> Tensor:
    """Each is [batch, sequence, heads or 1, size or 1], and the result has the shape of `value`."""
    batch_size, heads, key_size, value_size = value.shape[0], value.shape[2], key.shape[3], value.shape[3]
    initial_state = value.new_zeros(batch_size, heads, key_size, value_size)
    decay_column = decay[..., None]
    key_row, value_row, query_row = (x[..., None, :] for x in (key, value, query))
    inputs = [initial_state, decay_column, key_row, value_row, query_row]
    if beta is not None:
        inputs.append(beta[..., None, :])
    return marked_node("Recurrence", inputs, {}, value_row.shape)[..., 0, :]


def decayed_sum(decay: Tensor, x: Tensor) -> Tensor:
    """state = decay * state + x. Both, and the result, are [batch, sequence, channels]."""
    ones = torch.ones_like(x)[..., None]
    return recurrence(decay[..., None], ones, x[..., None], ones)[..., 0]


def running_maximum(log_decay: Tensor, x: Tensor, start: float) -> Tensor:
    """state = max(log_decay + state, x), from `start`. The shapes are as in `decayed_sum`."""
    initial_state = x.new_full((x.shape[0], x.shape[2]), start)
    return marked_node("RunningMaximum", [initial_state, log_decay, x], {}, x.shape)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    """`g` is the log of the decay, for each head or for each of its key channels. No final state is given."""
    if use_qk_l2norm_in_kernel:
        query, key = _unit_length(query), _unit_length(key)
    heads = value.shape[2]
    query, key = _for_every_head(query, heads), _for_every_head(key, heads)
    decay = g.exp() if g.ndim == 4 else g.exp()[..., None]
    return recurrence(decay, key, value, query / math.sqrt(query.shape[3]), beta[..., None]), None


def mamba(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **keywords: Any) -> Tensor:
    """state = exp(dt * a) * state + b * dt * x, and y = (c @ state + D * x) * silu(z). Each channel is a head.

    `x`, `dt` and the result are [batch, channels, sequence], and `b` and `c` are [batch, state size, sequence].
    """
    x, dt, b, c = (tensor.transpose(1, 2) for tensor in (x, dt, b, c))
    dt = _time_step(dt, keywords.get("delta_bias"), keywords.get("delta_softplus"))[..., None]
    y = recurrence(decay=(dt * a).exp(), key=b[:, :, None], value=dt * x[..., None], query=c[:, :, None])[..., 0]
    if keywords.get("D") is not None:
        y = y + x * keywords["D"]
    y = y.transpose(1, 2)
    if keywords.get("z") is not None:
        y = y * functional.silu(keywords["z"])
    return y


def mamba2(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, *_: Any, **keywords: Any) -> Tensor:
    """The same without the gate, and with one decay for each head.

    `x` and the result are [batch, sequence, heads, size], and `b` and `c` are [batch, sequence, groups, state size].
    """
    dt = _time_step(dt, keywords.get("dt_bias"), keywords.get("dt_softplus"))
    dt = dt.clamp(*keywords.get("dt_limit", (0.0, math.inf)))
    heads = x.shape[2]
    b, c = _for_every_head(b, heads), _for_every_head(c, heads)
    y = recurrence(decay=(dt * a).exp()[..., None], key=b, value=x * dt[..., None], query=c)
    if keywords.get("D") is not None:
        y = y + x * keywords["D"][..., None]
    return y


def _time_step(dt: Tensor, bias: Tensor | None, softplus: bool | None) -> Tensor:
    dt = dt if bias is None else dt + bias
    return functional.softplus(dt) if softplus else dt


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)


def _for_every_head(x: Tensor, heads: int) -> Tensor:
    """[batch, sequence, groups, size] to [batch, sequence, heads, size]."""
    return x.repeat_interleave(heads // x.shape[2], dim=2)
