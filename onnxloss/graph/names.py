"""The names that graphs and their runners agree on. Importing this loads no ONNX library."""

from dataclasses import dataclass
from enum import Enum

IGNORE = -100
SLOTS = "slots"
LAYER_PREFIX = "onnxloss.layer."
MASKED = -1e30  # added to a hidden score: finite, so that no row of a softmax is all -inf


class Want(Enum):
    """What the runner's graph gives for each (position, target) pair."""

    LOSS = ("loss", "greedy")
    DETAIL = ("loss", "greedy", "rank", "entropy", "argmax")
    LOG_PROBS = ("loss", "greedy", "log_probs")


@dataclass(frozen=True)
class Span:
    """How far back a layer attends: within a sliding `window`, within a `chunk`, or (both 0) all the way."""

    window: int = 0
    chunk: int = 0

    def input_name(self, part: str) -> str:
        return f"span/{self.window}/{self.chunk}/{part}"

    @classmethod
    def from_input_name(cls, name: str) -> "Span":
        _, window, chunk, _ = name.split("/")
        return cls(int(window), int(chunk))


@dataclass(frozen=True)
class Table:
    """An embedding table in the weights file. Its input holds a batch's rows, and SLOTS gives each id's row."""

    offset: int
    width: int
    dtype: str

    @property
    def input_name(self) -> str:
        return f"table/{self.offset}/{self.width}/{self.dtype}"

    @classmethod
    def from_input_name(cls, name: str) -> "Table":
        _, offset, width, dtype = name.split("/")
        return cls(int(offset), int(width), dtype)
