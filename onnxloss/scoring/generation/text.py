"""One text, as it is generated."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxloss.scoring.generation.decoding import Decoding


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

    def extend(self, log_probs: np.ndarray, log_total: float) -> None:
        """By one id. The arguments are the head's, for the prediction after the last."""
        next_id = self._decoding.next_id(log_probs.astype(np.float64) + log_total, self.ids, self._random)
        self.ids.append(next_id)
        self.new_ids.append(next_id)
        self.is_finished = self._stops(self.new_ids) or not self.most_left
