"""Choose the next id from a prediction, in the steps and the order of transformers' `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Decoding:
    repetition_penalty: float = 1
    temperature: float = 0  # 0 takes the likeliest id, and then the next two have no effect
    top_k: int = 0  # 0 for all
    top_p: float = 1

    def next_id(self, logits: np.ndarray, earlier_ids: Sequence[int], random: np.random.Generator) -> int:
        if not self.temperature:
            return int(self._penalised(logits, earlier_ids).argmax())
        ids, probabilities = self.distribution(logits, earlier_ids)
        return int(random.choice(ids, p=probabilities))

    def distribution(self, logits: np.ndarray, earlier_ids: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The ids that may be drawn, in their order, and the probability of each."""
        logits = self._penalised(logits, earlier_ids)
        ids = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            ids = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        weights = np.exp((logits[ids] - logits.max()) / self.temperature)
        if self.top_p < 1:
            unlikeliest_first = np.argsort(weights)
            is_kept = np.cumsum(weights[unlikeliest_first]) > (1 - self.top_p) * weights.sum()
            is_kept[-1] = True
            kept = np.sort(unlikeliest_first[is_kept])
            ids, weights = ids[kept], weights[kept]
        return ids, weights / weights.sum()

    def _penalised(self, logits: np.ndarray, earlier_ids: Sequence[int]) -> np.ndarray:
        """The penalty divides an earlier id's logit, or multiplies it if it is negative."""
        penalty = self.repetition_penalty
        if penalty == 1:
            return logits
        logits, own = logits.copy(), logits[list(earlier_ids)]
        logits[list(earlier_ids)] = np.where(own > 0, own / penalty, own * penalty)
        return logits
