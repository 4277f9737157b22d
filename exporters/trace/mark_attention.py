"""Mark attention through transformers' own interface: one node, whatever the architecture."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load import loading
from onnxloss.exporters.trace.symbolic import marked_node
from onnxloss.graph.contract import Span


class AttentionMarker:
    """Stands in for the mask and attention functions of one model.

    The model's mask function can only be evaluated on real tensors, so one eager call learns the span of each
    mask that it asks for (how far back it lets a token see), and the trace repeats them in order. The mask that the
    model gets is only a placeholder, by which a layer's attention finds its span. transformers fixes the argument
    names.
    """

    def __init__(self, model: torch.nn.Module, wrapper: torch.nn.Module) -> None:
        self.spans: list[Span | None] = []  # of each mask in the order asked for; None for an unknown kind
        self.call_count = 0
        self._masks: list[tuple[torch.Tensor, Span | None]] = []
        transformers.AttentionInterface.register("onnxloss", self._attend)
        transformers.AttentionMaskInterface.register("onnxloss", self._mask)
        loading.set_implementation(model, attention="onnxloss")
        wrapper.register_forward_pre_hook(lambda *_: self._masks.clear())

    def _mask(
        self, batch_size: int, q_length: int, kv_length: int, mask_function: Callable, **keywords: Any
    ) -> torch.Tensor:
        if len(self._masks) == len(self.spans):
            self.spans.append(_matching_span(mask_function, keywords.get("local_size") or 0))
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
        **keywords: Any,
    ) -> tuple[torch.Tensor, None]:
        """`softcap` and `s_aux`, the sinks, are as in graph/attention.py, which also gives the shapes."""
        span = next((span for mask, span in self._masks if _is_whole_of(attention_mask, mask)), None)
        if span is None:
            raise OnnxLossError("its mask is not a causal, sliding or chunked one from transformers")
        other_tensors = [name for name, x in keywords.items() if torch.is_tensor(x) and name != "position_ids"]
        if other_tensors:
            raise OnnxLossError(f"its attention also takes {', '.join(other_tensors)}")
        self.call_count += 1
        batch_size, heads, length, head_size = query.shape
        attributes = {
            **vars(span),
            "scale": float(head_size**-0.5 if scaling is None else scaling),
            "softcap": float(softcap or 0),
            "heads": int(heads),
            "kv_heads": int(key.shape[1]),
            "head_size": int(head_size),
            "value_size": int(value.shape[3]),
        }
        inputs = [query, key, value] if s_aux is None else [query, key, value, s_aux]
        result = marked_node("Attention", inputs, attributes, (batch_size, length, heads, value.shape[3]))
        return result, None  # no attention weights


def _is_whole_of(given: torch.Tensor | None, mask: torch.Tensor) -> bool:
    """Gemma 4 gives its layers with shared keys a slice of the mask, which has all its rows."""
    return given is mask or (given is not None and given._base is mask and given.shape == mask.shape)


def _matching_span(mask_function: Callable, size: int) -> Span | None:
    """Which span gives the same answers as the model's mask, near its edges and far away."""
    positions = torch.tensor([max(edge + step, 0) for edge in (0, size, 2 * size, 10**6) for step in range(-2, 3)])
    query, key = positions[:, None], positions[None, :]
    row = head = torch.tensor(0)
    try:
        visible = mask_function(row, head, query, key)
    except (IndexError, RuntimeError):  # it depends on the tokens
        return None
    causal = key <= query
    candidates = {Span(): causal}
    if size:
        candidates[Span(window=size)] = causal & (query - key < size)
        candidates[Span(chunk=size)] = causal & (query // size == key // size)
    return next((span for span, visible_in_span in candidates.items() if (visible_in_span == visible).all()), None)
