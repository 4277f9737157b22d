"""The sparse indexers of DeepSeek V3.2, Qwen 4 and their kin, which let each query see only its best keys.

transformers' functions also serve padding, caches and packed rows, with operators that ONNX lacks. The traced graph
needs none of that: model.onnx moves padding behind the text, and the runner packs no model that computes with columns.
So here a token's place among the real tokens is simply its column. The replacements keep transformers' argument names.
"""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxloss.errors import OnnxLossError

_NO_KEY = -1
_LOWEST_SCORE = -1e30  # finite, for the reason in graph/lowering/finite_top_k.py


def refuse_if_it_loops(module: torch.nn.Module) -> None:
    """In older transformers, Qwen 4's indexer is a Python loop over the tokens, with no function to replace."""
    if not hasattr(sys.modules[type(module).__module__], "select_compression_indices"):
        raise OnnxLossError(
            "In this version of transformers, Qwen 4 picks its keys in a loop that cannot be traced. "
            'Run: pip install "transformers>=5.27.1"'
        )


def keys_as_they_are(keys: Tensor, *_: Any, **__: Any) -> Tensor:
    return keys


def in_groups(states: Tensor, attention_mask: Tensor, group_size: int, **_: Any) -> tuple[Tensor, None]:
    """[batch, sequence, width] to [batch, groups, group_size, width].

    The last token fills up the last group, which no query sees. Two spare groups keep their count above 1, which a
    trace would take for a special case.
    """
    length = states.shape[1]
    columns = torch.arange(length // group_size + 2)[:, None] * group_size + torch.arange(group_size)
    last_column = torch.full((), length - 1, dtype=torch.int64)
    return states[:, columns.minimum(last_column)], None


def best_tokens(scores: Tensor, attention_mask: Tensor, budget: int, **_: Any) -> Tensor:
    return best_groups(scores, attention_mask, budget, group_size=1, include_tail=False)


def best_groups(
    scores: Tensor, attention_mask: Tensor, budget: int, group_size: int, include_tail: bool = True, **_: Any
) -> Tensor:
    """From `scores` [batch, sequence, groups] to the columns that each query sees, [batch, sequence, about budget].

    Those are the tokens of its best whole groups. With `include_tail`, its own unfinished group is added.
    """
    batch_size, length, group_count = scores.shape
    seen_tokens = torch.arange(length)[:, None] + 1
    whole_groups = seen_tokens // group_size
    scores = scores.masked_fill(torch.arange(group_count) >= whole_groups, _LOWEST_SCORE)
    group_budget = budget // group_size
    # Padded, so that there are enough to choose from at any length.
    groups = functional.pad(scores, (0, group_budget), value=_LOWEST_SCORE).topk(group_budget).indices

    offsets = torch.arange(group_size)
    columns = (groups[..., None] * group_size + offsets).masked_fill((groups >= whole_groups)[..., None], _NO_KEY)
    columns = columns.flatten(-2)
    if not include_tail or group_size == 1:
        return columns
    tail = whole_groups * group_size + offsets[:-1]
    tail = tail.masked_fill(tail >= seen_tokens, _NO_KEY)
    return torch.cat([columns, tail.expand(batch_size, -1, -1)], dim=-1)
