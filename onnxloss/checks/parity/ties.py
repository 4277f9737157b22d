"""Judge a row in which a router's tie went the other way in ONNX Runtime. exporters/reference/choices.py finds ties.

That token then visits another expert, and its loss changes by far more than rounding. Every later token attends to it,
and so moves a little, and a few of those change experts in turn. So up to that token the row is judged as any other.
From there on, it is judged by the median error of each stretch of tokens, which the few large errors do not move. That
median may be a few times what PyTorch's own losses move by when its ties are turned.
"""

import math
from collections.abc import Sequence

import numpy as np

from onnxloss.row_answer import TIMES_ROUNDING_ERROR, RowTies

_STRETCH = 64  # tokens


def discount(errors: np.ndarray, is_counted: np.ndarray, ties: RowTies, tolerance: float, rounding: float) -> int:
    """Replace, in place, the errors that follow a turned tie by what is left unexplained. Returns how many those are.

    The arrays are those of one unpadded row. `rounding` is the most that rounding alone moved a loss in PyTorch.
    """
    too_large = np.flatnonzero(errors > tolerance)
    if not len(too_large) or not np.isfinite(errors).all():
        return 0
    early_ties = [tie for tie in ties.positions if tie <= too_large[0]]  # a later one cannot explain that error
    # A tie that turned has moved its own token's loss. Where that label is ignored, it may have, so it counts too.
    turned = [tie for tie in early_ties if errors[tie] > rounding or not is_counted[tie]]
    if not turned:
        return 0
    start = turned[-1]  # every token before the last of them has passed as it is
    after = start + np.flatnonzero(is_counted[start:])
    moves = np.array(ties.moves)
    for stretch in np.array_split(after, math.ceil(len(after) / _STRETCH)):
        errors[stretch] = max(np.median(errors[stretch]) - TIMES_ROUNDING_ERROR * np.median(moves[stretch]), 0)
    return len(after)


def notes(token_counts: Sequence[int]) -> list[str]:
    """`token_counts` is what `discount` returned, for each case."""
    if not any(token_counts):
        return []
    return [
        f"In {np.count_nonzero(token_counts)} case(s), a router's scores tied within rounding, and ONNX Runtime chose "
        "otherwise than PyTorch, as it may. The tokens from there on were judged by their median error."
    ]
