"""Mark attention through transformers' own interface: one node, whatever the architecture."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from onnxloss.exporters import source
from onnxloss.exporters.modules import mark
from onnxloss.graph.names import Span


class NotMarkableError(Exception):
    """This model's attention is not what the marked node computes."""


class AttentionMarks:
    """Stands in for the mask and attention functions of one model.

    The model's mask function can only be evaluated on real tensors, so one eager call learns the span of each
    mask that it asks for, and the trace repeats them in order.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self.spans: list[Span | None] = []
        self.calls = 0
        self._masks: list[tuple[torch.Tensor, Span | None]] = []
        transformers.AttentionInterface.register("onnxloss", self._attend)
        transformers.AttentionMaskInterface.register("onnxloss", self._mask)
        source.set_implementation(model, attention="onnxloss")
        model.register_forward_pre_hook(lambda *_: self._masks.clear())

    def _mask(
        self, batch_size: int, q_length: int, kv_length: int, mask_function: Callable, **more: Any
    ) -> torch.Tensor:
        if len(self._masks) == len(self.spans):
            self.spans.append(_span(mask_function, more.get("local_size") or 0))
        mask = torch.zeros(batch_size, 1, q_length, kv_length)
        self._masks.append((mask, self.spans[len(self._masks)]))
        return mask

    def _attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        **more: Any,
    ) -> tuple[torch.Tensor, None]:
        span = next((span for mask, span in self._masks if mask is attention_mask), None)
        if span is None:
            raise NotMarkableError("its mask is not a causal, sliding or chunked one from transformers")
        if extra := [name for name, x in more.items() if torch.is_tensor(x) and name != "position_ids"]:
            raise NotMarkableError(f"its attention also takes {', '.join(extra)}")
        self.calls += 1
        batch, heads, length, size = query.shape
        attributes = {
            **vars(span),
            "scale": float(size**-0.5 if scaling is None else scaling),
            "softcap": float(softcap or 0),
            "heads": int(heads),
            "kv_heads": int(key.shape[1]),
            "head_size": int(size),
            "value_size": int(value.shape[3]),
        }
        inputs = [query, key, value] + ([] if s_aux is None else [s_aux])
        return mark("Attention", inputs, attributes, (batch, length, heads, value.shape[3])), None


def _span(mask_function: Callable, size: int) -> Span | None:
    """Which span gives the same answers as the model's mask, near its edges and far away."""
    places = torch.tensor([max(base + step, 0) for base in (0, size, 2 * size, 10**6) for step in range(-2, 3)])
    query, key, zero = places[:, None], places[None, :], torch.tensor(0)
    try:
        theirs = mask_function(zero, zero, query, key)
    except (IndexError, RuntimeError):  # it depends on the tokens
        return None
    causal = key <= query
    candidates = {Span(): causal}
    if size:
        candidates[Span(window=size)] = causal & (query - key < size)
        candidates[Span(chunk=size)] = causal & (query // size == key // size)
    return next((span for span, ours in candidates.items() if bool((ours == theirs).all())), None)
