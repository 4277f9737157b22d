"""Find the choices of a model that rounding alone could turn: which experts a token visits, or which keys it sees.

A router picks the k best of some scores. Its *margin* is how far the last score that it took is ahead of the first that
it left. Where that is within rounding, there is a *tie*: ONNX Runtime may rightly pick the other. checks/parity/ties.py
says how a check allows for that. One row runs three times:

1. `Record` notes each choice and its margin.
2. `Replay` makes the same choices while products are rounded another way, and sees how far the scores move.
3. `TurnTies` takes the other side of each tie.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onnxloss.row_answer import TIMES_ROUNDING_ERROR

_TOP_K = (torch.topk, Tensor.topk)
_BEST = (torch.max, Tensor.max, torch.argmax, Tensor.argmax)
_ABOVE = (torch.gt, Tensor.gt, Tensor.__gt__)
LAST_PLACE = 2**-23  # of a float32, relative to its size


@dataclass(frozen=True)
class _Ranking:
    """A choice of the k best scores along the last axis."""

    order: Tensor  # [..., k + 1]: the indices that were chosen, and then the runner-up

    def deciding_scores(self, scores: Tensor) -> Tensor:
        return scores.gather(-1, self.order)

    def margins(self, scores: Tensor) -> Tensor:
        deciding = self.deciding_scores(scores)
        return deciding[..., -2:-1] - deciding[..., -1:]

    def outcome(self, turned: Tensor | None = None) -> Tensor:
        """The chosen indices. Where `turned`, the runner-up takes the last place."""
        chosen = self.order[..., :-1].clone()
        if turned is not None:
            chosen[..., -1:] = torch.where(turned, self.order[..., -1:], chosen[..., -1:])
        return chosen


@dataclass(frozen=True)
class _Threshold:
    """A choice of the scores that are above a constant, as in PhiMoE's router.

    Only scores between 0 and twice the constant can tie. The best expert's is exactly 0, and far ones move too much.
    """

    constant: float
    is_above: Tensor

    def deciding_scores(self, scores: Tensor) -> Tensor:
        return (scores - self.constant).clamp(-abs(self.constant), abs(self.constant))

    def margins(self, scores: Tensor) -> Tensor:
        distances = (scores - self.constant).abs()
        return distances.where(distances < abs(self.constant), torch.inf)

    def outcome(self, turned: Tensor | None = None) -> Tensor:
        return self.is_above if turned is None else self.is_above ^ turned


_Choice = _Ranking | _Threshold


class _Choosing(TorchFunctionMode):
    """Hands each choice that is made for every token of a row to `decide`, and lets all else run as it is."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def decide(self, choice: _Choice, scores: Tensor) -> Tensor:
        raise NotImplementedError

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function not in (*_TOP_K, *_BEST, *_ABOVE) or not args or not self._is_for_each_token(args[0]):
            return result
        scores = args[0]
        if function in _ABOVE:
            return self.decide(_Threshold(args[1], result), scores) if isinstance(args[1], float) else result

        names = ("k", "dim", "largest") if function in _TOP_K else ("dim",)
        given = dict(zip(names, args[1:], strict=False)) | kwargs
        k, axis = given.get("k", 1), given.get("dim", -1 if function in _TOP_K else None)
        is_last_axis = isinstance(axis, int) and axis in (-1, scores.ndim - 1)
        if not is_last_axis or not given.get("largest", True) or not 0 < k < scores.shape[-1]:
            return result
        # Among exactly equal scores PyTorch takes any, and ONNX the first. So does a stable sort.
        order = scores.argsort(dim=-1, descending=True, stable=True)[..., : k + 1].clone()
        indices = self.decide(_Ranking(order), scores)
        if isinstance(result, Tensor):  # of argmax
            return indices.reshape(result.shape)
        return type(result)([part.reshape(result[0].shape) for part in (scores.gather(-1, indices), indices)])

    def _is_for_each_token(self, scores: Tensor) -> bool:
        """Scores are [tokens, ...] or [1, tokens, ...]. Attention's, which have heads in front, are left out."""
        if not scores.is_floating_point() or not 2 <= scores.ndim <= 3:
            return False
        return scores.shape[0] == self.length or scores.shape[:2] == (1, self.length)


class Record(_Choosing):
    def __init__(self, length: int) -> None:
        super().__init__(length)
        self.choices: list[tuple[_Choice, Tensor, Tensor]] = []  # each with its deciding scores and its margins

    def decide(self, choice: _Choice, scores: Tensor) -> Tensor:
        self.choices.append((choice, choice.deciding_scores(scores).clone(), choice.margins(scores)))
        return choice.outcome()


class Replay(_Choosing):
    def __init__(self, recorded: Record) -> None:
        super().__init__(recorded.length)
        self._recorded = iter(recorded.choices)
        self.tie_margins: list[float] = []  # for each choice, the largest margin that is a tie
        self.is_tied = torch.zeros(recorded.length, dtype=torch.bool)  # for each token

    def decide(self, choice: _Choice, scores: Tensor) -> Tensor:
        choice, exact_scores, margins = next(self._recorded)
        moves = (choice.deciding_scores(scores) - exact_scores).abs().maximum(exact_scores.abs() * LAST_PLACE)
        tie_margin = TIMES_ROUNDING_ERROR * float(moves.nan_to_num(0, posinf=0).max())  # masked scores are infinite
        self.tie_margins.append(tie_margin)
        self.is_tied |= (margins <= tie_margin).reshape(self.length, -1).any(dim=1)
        return choice.outcome()


class TurnTies(_Choosing):
    """Later choices are made afresh, since a token that goes elsewhere moves the scores of those after it."""

    def __init__(self, replayed: Replay) -> None:
        super().__init__(replayed.length)
        self._tie_margins = iter(replayed.tie_margins)

    def decide(self, choice: _Choice, scores: Tensor) -> Tensor:
        return choice.outcome(turned=choice.margins(scores) <= next(self._tie_margins))
