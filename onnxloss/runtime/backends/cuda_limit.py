"""CUDA's kernels count in 32 bits. On a larger tensor, some of them skip part of their work without an error."""

from pathlib import Path

from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import BodySignature
from onnxloss.store import model_config

_MOST_NUMBERS = 2**31 - 1
_HEADS_WITHOUT_A_CONFIG = 128  # as many as the largest models have


class CudaLimit:
    def __init__(self, folder: Path, signature: BodySignature) -> None:
        self._widest_product = signature.widest_product
        self._heads_with_scores = 0
        if signature.has_own_softmax:
            sizes = model_config.attention_sizes(model_config.read([folder]))
            self._heads_with_scores = sizes.get("heads", _HEADS_WITHOUT_A_CONFIG)

    def refuse_overflow(self, rows: int, width: int, keys: int) -> None:
        largest = rows * width * max(self._widest_product, self._heads_with_scores * keys)
        if largest > _MOST_NUMBERS:
            raise OnnxLossError(
                f"A batch of {rows:,} x {width:,} tokens, with its padding, needs a tensor of {largest:,} numbers. "
                f"CUDA's kernels take at most {_MOST_NUMBERS:,}. Use a smaller --window or --batch-tokens."
            )
