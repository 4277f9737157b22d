"""What the runner is given for one run of the body."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Batch:
    """Rows of tokens, and the targets to score. Every array is int64.

    Each row is a prefix tree of texts, laid out depth first. The token in column i sees the one in column j when
    j <= i < subtree_ends[j], that is, when j is i itself or one of its ancestors. One text alone, several texts
    side by side, and padding are all special cases.
    """

    # Each is [rows, columns].
    input_ids: np.ndarray
    position_ids: np.ndarray  # what the model is told: the depths, unless a caller chose others
    depths: np.ndarray  # how many tokens of its own text come before each token
    subtree_ends: np.ndarray  # the first column past the token's descendants

    scored: np.ndarray  # [scored]: the positions whose prediction is needed, as row * columns + column, ascending

    # Each is [targets], in the order of `scored`. Texts that part after a shared prefix give a position several.
    scored_indices: np.ndarray  # an index into `scored`
    target_ids: np.ndarray

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        """For the body. Unfinished runs store a digest of these, in this order."""
        return {name: getattr(self, name) for name in ("input_ids", "position_ids", "depths", "subtree_ends", "scored")}

    @property
    def attention_shapes(self) -> list[tuple[int, int, int]]:
        """The rows, queries and keys of each kind of attention."""
        rows, columns = self.input_ids.shape
        return [(rows, columns, columns)]

    @property
    def every_id(self) -> np.ndarray:
        return self.input_ids

    @property
    def token_count(self) -> int:
        return self.input_ids.size

    @property
    def has_one_text_a_row(self) -> bool:
        """Whether every scored token sees all the columns before it, so that plain causal attention is right."""
        return bool((self.depths.flat[self.scored] == self.scored % self.depths.shape[1]).all())


@dataclass(frozen=True)
class BatchWithPast(Batch):
    """Each row goes on from tokens that were run before. `depths` count those too."""

    past: Mapping[str, np.ndarray]  # the further inputs that graph/lowering/past_attention.py lists

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        return super().inputs | dict(self.past)


@dataclass(frozen=True)
class PlainBatch:
    """The batch of a masked or an encoder-decoder model: one text in each row, and the model's own attention."""

    inputs: dict[str, np.ndarray]  # the core's, and those of each `TokenSet`
    attention_shapes: list[tuple[int, int, int]]  # as for a `Batch`
    token_count: int  # those that go through the model's layers
    scored_indices: np.ndarray  # [targets]: an index into the body's hidden states
    target_ids: np.ndarray  # [targets]

    @property
    def input_ids(self) -> np.ndarray:
        return self.inputs["input_ids"]

    @property
    def every_id(self) -> np.ndarray:
        return np.concatenate([ids for name, ids in self.inputs.items() if name.endswith("input_ids")], axis=None)


AnyBatch = Batch | PlainBatch
