"""State-space and linear-attention layers as one marked recurrence.

Their PyTorch forms loop over tokens or chunks, and a trace would unroll that loop for one length only. They are
functions of each model's module rather than of an interface, so they are swapped there, during a trace.
"""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from onnxloss.exporters.modules import mark


def _recur(decay: Tensor, key: Tensor, value: Tensor, query: Tensor, beta: Tensor | None = None) -> Tensor:
    """See graph/recurrence.py. All are [batch, sequence, heads or 1, size or 1]; the result is like `value`."""
    state = value.new_zeros(value.shape[0], value.shape[2], key.shape[3], value.shape[3])
    steps = [decay[..., None], *(x[..., None, :] for x in (key, value, query, beta) if x is not None)]
    return mark("Recurrence", [state, *steps], {}, steps[2].shape)[..., 0, :]


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
    decay = g.exp() if g.ndim == 4 else g.exp()[..., None]
    return _recur(decay, key, value, query / math.sqrt(query.shape[3]), beta[..., None]), None


def _mamba(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **more: Any) -> Tensor:
    """Its arguments have the sequence last."""
    x, dt, b, c = (tensor.transpose(1, 2) for tensor in (x, dt, b, c))
    dt = _time_step(dt, more.get("delta_bias"), more.get("delta_softplus"))[..., None]
    y = _recur((dt * a).exp(), b[:, :, None], dt * x[..., None], c[:, :, None])[..., 0]
    y = (y if more.get("D") is None else y + x * more["D"]).transpose(1, 2)
    return y if more.get("z") is None else y * functional.silu(more["z"])


def _mamba2(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, *_: Any, **more: Any) -> Tensor:
    dt = _time_step(dt, more.get("dt_bias"), more.get("dt_softplus")).clamp(*more.get("dt_limit", (0.0, math.inf)))
    b, c = (group.repeat_interleave(x.shape[2] // group.shape[2], dim=2) for group in (b, c))
    y = _recur((dt * a).exp()[..., None], b, x * dt[..., None], c)
    return y if more.get("D") is None else y + x * more["D"][..., None]


def _time_step(dt: Tensor, bias: Tensor | None, softplus: bool | None) -> Tensor:
    dt = dt if bias is None else dt + bias
    return functional.softplus(dt) if softplus else dt


_REPLACEMENTS: dict[str, Callable] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba_selective_scan": _mamba,
    "mamba2_chunk_scan": _mamba2,
}


@contextlib.contextmanager
def marked(model: torch.nn.Module) -> Iterator[None]:
    thread = threading.get_ident()

    def here_only(ours: Callable, theirs: Callable) -> Callable:
        return lambda *args, **kwargs: (ours if threading.get_ident() == thread else theirs)(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for home in {sys.modules.get(type(module).__module__) for module in model.modules()}:
            for name, ours in _REPLACEMENTS.items():
                if hasattr(home, name):
                    stack.enter_context(mock.patch.object(home, name, here_only(ours, getattr(home, name))))
        yield
