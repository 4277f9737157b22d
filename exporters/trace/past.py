"""The wrapper for past state, for a model whose attention cannot be marked: it is traced with its own cache."""

import torch
import transformers

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.trace.wrapper import Wrapper


class CachedWrapper(Wrapper):
    """(ids, mask [batch, past + sequence], positions, [key, value, key, ...]) -> logits, key, value, ..."""

    def forward(  # type: ignore[override]
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor | None,
        past: list[torch.Tensor],
    ) -> tuple[torch.Tensor, ...]:
        keyword = next((name for name in ("cache", "past_key_values") if name in self.keywords), None)
        if keyword is None:
            raise OnnxLossError("it keeps no keys and values, so leave out --with-past")
        cache = transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        logits = self.logits(input_ids, position_ids, attention_mask=attention_mask, use_cache=True, **{keyword: cache})
        presents = [state for layer in cache.layers for state in (layer.keys, layer.values)]
        return logits, *presents
