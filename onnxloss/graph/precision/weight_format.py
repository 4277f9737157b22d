"""What a weight format is. Functions that need the ONNX libraries are named as "module:function", and imported late."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Tolerance:
    """How far token losses may be from the truth, in nats. docs/parity.md has the measurements behind the numbers."""

    value: float
    measure: str = "max"  # what is judged, of the absolute differences between token losses: "max" or "mean"
    rounded_as: str | None = None  # the precision whose rounding, and so whose ties, it allows for


class Calibration(Protocol):
    """What a converter may ask about the fp32 model. Weights go by their names."""

    def inputs_of(self, weights: Sequence[str]) -> dict[str, np.ndarray]:
        """[tokens, width] of what each is multiplied with, on a sample of text."""

    def largest_numbers(self, weights: Sequence[str]) -> dict[str, tuple[float, float]]:
        """The largest size of a number that goes into each one's products, and of one that comes out."""

    def needs_fp32(self, weight: str) -> bool:
        """Whether the model's own code keeps it in fp32 when the rest is in fp16."""

    def stays_exact(self, weight: str) -> bool:
        """Whether no format may round it. A classifier's head is tiny, and sees too few vectors to be calibrated."""


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    name: str  # as in --precision

    # Making it.
    is_an_option: bool = True  # users can ask for it
    # An exact format is made straight from the trace, and its converter takes just the core. Any other takes a proved
    # fp32 core, and a `Calibration`.
    is_exact: bool = False
    convert: str | None = None
    # From how many parameters there are, how many of them are in products, and how many are in embedding tables.
    bytes_on_disk: Callable[[int, int, int], int]
    bytes_in_memory: int = 4  # on a CPU, for each parameter of a product
    proof_bytes: int | None = None  # that its proof takes beside those; None if it reads them from the mapped file

    # Judging it.
    against_pytorch: Tolerance  # at the least; checks/parity/tolerances.py raises it
    share_of_knowledge: float = 0  # that it may lose; see checks/parity/lossy.py
    against_itself: Tolerance  # for `attach`. Kernels that round activations do so differently with a batch's shape.
    share_for_a_device: float = 2  # of the self-check's tolerance, for the proof on first use
    is_proved_on_pytorch: bool = True  # or it is so far from PyTorch that a device is compared with the CPU instead
    diverged_layer: float  # the relative error at which a layer counts as diverged
    causal_within: float = 1e-2  # how far a later token may move a logit

    # Running it.
    widens_weights: bool = False  # each is cast to float32 for its product, in every run
    multiplies_fp16: bool = False
    multiplies_int8: bool = False
    to_standard_operators: str | None = None  # for a graph of ours that only the CPU runs as it is
