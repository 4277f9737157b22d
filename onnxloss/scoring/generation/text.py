"""One text, as it is generated."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxloss.scoring.generation.decoding import Decoding
from onnxloss.scoring.request import Request


class Text:
    """`stops` is shown the new ids after each. The id that stops a text stays among them.

    It has random numbers of its own, so what it draws does not depend on the other texts of its batch.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        most_new: int,
        decoding: Decoding,
        stops: Callable[[list[int]], bool],
        seed: Sequence[int] = (0,),
    ) -> None:
        self.ids = list(prompt)
        self.new_ids: list[int] = []
        self.is_finished = most_new < 1
        self._most_new, self._decoding, self._stops = most_new, decoding, stops
        self._random = np.random.default_rng(seed)

    @property
    def most_left(self) -> int:
        return 0 if self.is_finished else self._most_new - len(self.new_ids)

    def next_request(self, first_position: int | None = None) -> Request:
        """For the prediction after its last id, and for those of its own ids from `first_position` on."""
        ids = np.array(self.ids)
        positions = np.arange(len(ids) - 1 if first_position is None else first_position, len(ids))
        any_id = 0
        return Request(ids, positions, np.append(ids[positions[0] + 1 :], any_id))

    def extend(self, log_probs: np.ndarray, log_total: float) -> None:
        """By one id. The arguments are the head's, for the prediction after the last."""
        self.append(self._decoding.next_id(log_probs.astype(np.float64) + log_total, self.ids, self._random))

    def append(self, next_id: int) -> None:
        self.ids.append(next_id)
        self.new_ids.append(next_id)
        self.is_finished = self._stops(self.new_ids) or not self.most_left
