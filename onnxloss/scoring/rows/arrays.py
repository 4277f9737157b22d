"""A text's figures for each token, as one array for each field. They are laid out as those of `Model.logprobs`."""

from dataclasses import dataclass

import numpy as np

from onnxloss.options.scoring import ScoreOptions
from onnxloss.scoring.rows.answered import AnsweredText


@dataclass(frozen=True)
class Column:
    dtype: type
    width: int | None = None  # where each token has several numbers


def columns(options: ScoreOptions) -> dict[str, Column]:
    """Those that are asked for, in the order of the output."""
    if not options.arrays:
        return {}
    found = {"token_ids": Column(np.int32)}
    if not options.ids:
        found |= {"token_starts": Column(np.int32), "token_ends": Column(np.int32)}
    found |= {"counted": Column(np.bool_), "logprob": Column(np.float32)}
    if options.rank:
        found["rank"] = Column(np.int32)
    if options.entropy:
        found |= {"entropy": Column(np.float32), "variance": Column(np.float32)}
    if options.top_k is not None:
        found |= {"top_ids": Column(np.int32, options.top_k), "top_logprobs": Column(np.float32, options.top_k)}
    return found


def of(text: AnsweredText, options: ScoreOptions) -> dict[str, np.ndarray]:
    """A figure is 0 for a token that is not counted."""
    starts, ends = text.tokens.offsets.T
    of_tokens = {"token_ids": text.tokens.ids, "token_starts": starts, "token_ends": ends, "counted": text.is_target}
    of_targets = text.values | {"logprob": 0 - text.values["loss"], "top_logprobs": text.values.get("top_log_probs")}
    arrays: dict[str, np.ndarray] = {}
    for name, column in columns(options).items():
        arrays[name] = np.zeros((len(text.tokens), *filter(None, [column.width])), column.dtype)
        if name in of_tokens:
            arrays[name][:] = of_tokens[name]
        elif text.is_target.any():
            arrays[name][text.is_target] = of_targets[name]
    return arrays
