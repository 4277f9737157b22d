"""PyTorch's answers: each row alone, unpadded, with no mask and no position ids."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.exporters import memory
from onnxloss.exporters.load.copying import private_copy
from onnxloss.exporters.reference import choices
from onnxloss.exporters.trace.mark_modules import on_layer_outputs
from onnxloss.exporters.trace.wrapper import Wrapper
from onnxloss.graph.precision import fp16
from onnxloss.row_answer import RowAnswer, RowTies

_MATMULS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_PRODUCTS = (functional.linear, torch.addmm, *_MATMULS)
_POSITIONS_AT_A_TIME = 64  # logits can take gigabytes, so no step copies all of them


class Rounding(torch.overrides.TorchFunctionMode):
    """Round every matrix product another way, to see how far rounding alone moves PyTorch's answers.

    For fp32 each result moves by about one unit in its last place, as another order of summation would move
    it. For fp16 operands and results are rounded as autocast would round them, but for a product that comes near
    overflow, which an export keeps in fp32.
    """

    def __init__(self, precision: str) -> None:
        super().__init__()
        self._precision = precision
        self._random = torch.Generator().manual_seed(0)

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _PRODUCTS or _is_outer_product(function, args):
            return function(*args, **kwargs)
        if self._precision == "fp16":
            result = function(*(x.half().to(x.dtype) if torch.is_tensor(x) else x for x in args), **kwargs)
            is_safe = not result.numel() or all(abs(bound) <= fp16.LARGEST_SAFE for bound in torch.aminmax(result))
            return _round_to_fp16(result) if is_safe else function(*args, **kwargs)
        return self._add_noise(function(*args, **kwargs))

    def _add_noise(self, result: torch.Tensor) -> torch.Tensor:
        """In place, result[..., i, j] *= 1 + a[i] * b[j] * 2**-23, which costs far less than noise for each entry."""
        rows = torch.atleast_2d(result)  # a view
        row_noise, column_noise = (torch.randn(size, generator=self._random) for size in rows.shape[-2:])
        column_noise *= choices.LAST_PLACE
        parts = rows.split(_POSITIONS_AT_A_TIME, dim=-2)
        for part, own_row_noise in zip(parts, row_noise.split(_POSITIONS_AT_A_TIME), strict=True):
            part.addcmul_(part, torch.outer(own_row_noise, column_noise))
        return result


def _is_outer_product(function: Callable, args: Any) -> bool:
    """Some models get their rotary angles so. That has no sum whose order could matter, and stays in fp32."""
    return function in _MATMULS and bool(args) and args[0].shape[-1] == 1


def _round_to_fp16(result: torch.Tensor) -> torch.Tensor:
    """In place."""
    for part in torch.atleast_2d(result).split(_POSITIONS_AT_A_TIME, dim=-2):
        part.copy_(part.half())
    return result


def answer_row(
    model: torch.nn.Module, precisions: Sequence[str], ids: np.ndarray, labels: np.ndarray, shortest_rounded: int = 0
) -> RowAnswer:
    """Run one row as it is, and again with the rounding of each of `precisions`.

    A row of fewer than `shortest_rounded` tokens runs only once, unless the model has routers, whose ties must be
    found.
    """
    recorded = choices.Record(len(ids))
    exact = _token_losses(model, ids, labels, recorded)
    if len(ids) < shortest_rounded and not recorded.choices:
        return RowAnswer(exact)
    rounding, ties = {}, {}
    for precision in precisions:
        replayed = choices.Replay(recorded)
        changes = np.abs(_token_losses(model, ids, labels, replayed, Rounding(precision)) - exact)
        rounding[precision] = float(changes[np.isfinite(changes)].max())
        tied_columns = np.flatnonzero(replayed.is_tied[:-1].numpy()) + 1  # a token's prediction is of the next one
        if len(tied_columns):
            moves = np.abs(_token_losses(model, ids, labels, choices.TurnTies(replayed)) - exact)
            moves = np.nan_to_num(moves, nan=0, posinf=0)  # where PyTorch gives no figure, nothing is allowed for
            ties[precision] = RowTies(tied_columns.tolist(), moves.tolist())
    return RowAnswer(exact, rounding, ties)


def _token_losses(model: torch.nn.Module, ids: np.ndarray, labels: np.ndarray, *modes: Any) -> np.ndarray:
    """For one row [sequence]: the float64 loss of each label, which is 0 in column 0 and where it is ignored."""
    with torch.no_grad():
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            logits = _logits(model, ids)[:-1]
        return np.concatenate([[0], cross_entropy(logits, torch.from_numpy(labels[1:]))])


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> np.ndarray:
    """In float64, for [positions, vocabulary] and [positions]."""
    parts = zip(logits.split(_POSITIONS_AT_A_TIME), targets.split(_POSITIONS_AT_A_TIME), strict=True)
    return torch.cat([functional.cross_entropy(x.double(), own, reduction="none") for x, own in parts]).numpy()


def layer_outputs(model: torch.nn.Module, ids: np.ndarray) -> list[np.ndarray]:
    """The hidden states [1, sequence, width] after each decoder layer, for one row."""
    outputs: list[np.ndarray] = []

    def keep(hidden_states: torch.Tensor) -> torch.Tensor:
        outputs.append(hidden_states.numpy().copy())
        return hidden_states

    watched = private_copy(model)
    on_layer_outputs(watched, keep)
    with torch.no_grad():
        _logits(watched, ids)
    return outputs


def _logits(model: torch.nn.Module, ids: np.ndarray) -> torch.Tensor:
    """[sequence] to [sequence, vocabulary]."""
    try:
        return Wrapper(model).logits(torch.from_numpy(ids)[None])[0]
    except Exception as error:  # the model's own code
        raise failure(error, len(ids)) from error


def failure(error: Exception, length: int) -> OnnxLossError:
    memory.raise_if_it_ran_out(error, f"ran a row of {length:,} tokens")
    return OnnxLossError(
        f"PyTorch itself fails on a row of {length:,} tokens ({first_line(error)}). If the model "
        "takes fewer, say so with --context N when you export."
    )
