"""The one unit of work: some token ids, and the predictions to score."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss import grouping
from onnxloss.errors import OnnxLossError
from onnxloss.store.manifest import ModelFacts


@dataclass(frozen=True)
class Request:
    """For each k, score the id `targets[k]` with the prediction that the model makes at `ids[positions[k]]`.

    Any positions may be scored, and a target need not be the id that follows, nor be among `ids`.
    Ids after the last scored position cannot change a causal model's answer, so the batcher leaves them out where
    it can.
    """

    ids: np.ndarray  # [tokens]
    positions: np.ndarray  # [targets]: ascending indices into `ids`
    targets: np.ndarray  # [targets]
    position_ids: np.ndarray | None = None  # [tokens]: what to tell the model in place of 0, 1, 2, ...
    start: int = 0  # for a window, the index of its first id among those of the whole text
    text_number: int = 0  # in a corpus, which text it is a window of

    @classmethod
    def next_tokens(cls, ids: np.ndarray, first: int = 1, start: int = 0) -> "Request":
        """Score each of ids[first:], given the ids before it."""
        positions = np.arange(first - 1, len(ids) - 1, dtype=np.int32)
        return cls(ids, positions, targets=ids[first:], start=start)

    @property
    def target_count(self) -> int:
        return len(self.targets)

    @property
    def size(self) -> int:
        """How many ids it holds."""
        return len(self.ids)

    @property
    def lead_in(self) -> np.ndarray:
        """The ids that come before the first target."""
        return self.ids[: self.positions[0] + 1]

    @property
    def target_range(self) -> tuple[int, int]:
        """For a window with no gap between its targets, where they start and stop among the whole text's tokens."""
        first = self.start + len(self.lead_in)
        return first, first + self.target_count

    @property
    def target_indices(self) -> np.ndarray:
        """Where each target lies among the whole text's tokens."""
        return self.positions + (self.start + len(self.lead_in) - int(self.positions[0]))

    def fed(self) -> list[np.ndarray]:
        """Each row of ids that the model reads."""
        return [self.ids]

    def check_ids(self, facts: ModelFacts) -> None:
        for ids in self.fed():
            check_ids(ids, facts.input_vocab_size)
        check_ids(self.targets, facts.vocab_size, first_index=len(self.lead_in))

    def starting_at(self, start: int) -> "Request":
        """This window without its context before the whole text's token `start`."""
        cut = max(min(start - self.start, int(self.positions[0])), 0)
        return dataclasses.replace(self, ids=self.ids[cut:], positions=self.positions - cut, start=self.start + cut)

    def parts(self) -> Sequence["Request"]:
        """What the batcher gets: requests of one row each, whose targets together are this one's, in order."""
        return [self]

    def runs(self) -> Iterator[tuple["Request", slice]]:
        """Each stretch of targets with no gap, such as a turn of a chat, and where it lies among the targets."""
        after_gaps = np.flatnonzero(np.diff(self.positions) > 1) + 1
        for start, stop in itertools.pairwise([0, *after_gaps.tolist(), self.target_count]):
            own = slice(start, stop)
            yield dataclasses.replace(self, positions=self.positions[own], targets=self.targets[own]), own


def check_ids(ids: np.ndarray, vocab_size: int, first_index: int = 0) -> None:
    """The runner reads embeddings from a file by their offset, so nothing later would notice an id past the table."""
    if len(ids) and not 0 <= ids.min() <= ids.max() < vocab_size:
        index = ids.argmin() if ids.min() < 0 else ids.argmax()
        raise OnnxLossError(
            f"The tokenizer gave id {ids[index]} at token {first_index + index}, and the model's "
            f"vocabulary has {vocab_size} entries. Use the model's own tokenizer."
        )


def in_groups(requests: Iterable[Request], group_tokens: int) -> Iterator[list[Request]]:
    """Consecutive requests. A group ends once it has `group_tokens` ids."""
    return grouping.by_size(requests, lambda request: request.size, group_tokens)


def count_targets(requests: Iterable[Request]) -> int:
    return sum(request.target_count for request in requests)
