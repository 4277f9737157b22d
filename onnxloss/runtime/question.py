"""What the head is asked about each target."""

from dataclasses import dataclass, field

import numpy as np

from onnxloss.graph.contract import Reduction


@dataclass(frozen=True)
class Question:
    """A reduction, and the inputs that some of them take. graph/lowering/head.py defines them."""

    reduction: Reduction
    top_k: int = 1
    token_sets: np.ndarray = field(default_factory=lambda: np.zeros((0, 1), np.float32))
    temperature: float = 1
    candidate_ids: np.ndarray | None = None  # [targets, each], for `Runner.run_head`

    @property
    def key(self) -> tuple[object, ...]:
        """The same for two questions without candidates, if their answers are."""
        return self.reduction, self.top_k, self.temperature, hash(self.token_sets.tobytes())

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.reduction.value


LOSS = Question(Reduction.LOSS)
DETAILS = Question(Reduction.DETAILS)
LOG_PROBS = Question(Reduction.LOG_PROBS)
