"""PyTorch's answers: each row alone, unpadded, with no mask and no position ids."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.exporters import modules, source
from onnxloss.exporters.adapter import Adapter

_PRODUCTS = (functional.linear, torch.addmm, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)


class Rounding(torch.overrides.TorchFunctionMode):
    """Round every matrix product another way, to see how far rounding alone moves PyTorch's answers.

    For fp32 each result moves by about one unit in its last place, as another order of summation would move
    it. For fp16 operands and results are rounded as autocast would round them.
    """

    def __init__(self, precision: str) -> None:
        super().__init__()
        self._half = precision == "fp16"
        self._random = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS:
            return func(*args, **(kwargs or {}))
        if self._half:
            return _through_half(func(*map(_through_half, args), **(kwargs or {})))
        result = func(*args, **(kwargs or {}))
        # Noise for rows times noise for columns costs far less than noise for each entry.
        rows, columns = (torch.randn(size, generator=self._random) for size in result.shape[-2:])
        return torch.addcmul(result, result, rows[:, None] * (columns * 2**-23))


def _through_half(x: Any) -> Any:
    return x.half().to(x.dtype) if torch.is_tensor(x) else x


def token_losses(
    model: torch.nn.Module, ids: np.ndarray, labels: np.ndarray, rounding: str | None = None
) -> np.ndarray:
    """For one row: the loss of each label, 0 in column 0 and where it is ignored."""
    with torch.no_grad():
        with Rounding(rounding) if rounding else contextlib.nullcontext():
            try:
                logits = Adapter(model).call(torch.from_numpy(ids)[None])[0, :-1]
            except Exception as error:  # the model's own code
                raise OnnxLossError(
                    f"PyTorch itself fails on a row of {len(ids):,} tokens ({first_line(error)}). If the model "
                    "takes fewer, say so with --context N when you export."
                ) from error
        targets = torch.from_numpy(labels[1:])
        parts = zip(logits.split(64), targets.split(64), strict=True)
        losses = [functional.cross_entropy(x.double(), y, reduction="none") for x, y in parts]
    return torch.cat([torch.zeros(1, dtype=torch.float64), *losses]).numpy()


def layer_outputs(model: torch.nn.Module, ids: np.ndarray) -> list[np.ndarray]:
    """The hidden states after each decoder layer, for one row."""
    outputs: list[np.ndarray] = []

    def keep(x: torch.Tensor) -> torch.Tensor:
        outputs.append(x.numpy().copy())
        return x

    modules.on_layer_outputs(watched := source.private_copy(model), keep)
    with torch.no_grad():
        Adapter(watched).call(torch.from_numpy(ids)[None])
    return outputs
