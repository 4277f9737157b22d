"""What every task's batches have in common: the sizes that they keep to, and the waves that they run in."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from onnxloss.graph.contract import WIDTH_MULTIPLE
from onnxloss.runtime.backends.backend import Backend
from onnxloss.runtime.batch import AnyBatch
from onnxloss.scoring.request import Request
from onnxloss.store.manifest import Manifest

_WIDTHS_PER_DOUBLING = 4  # on an accelerator: 512, 640, 768, 896, 1,024, 1,280, ...


@dataclass(frozen=True)
class Layout:
    """The provider's sizes and the model's limits. See `Backend`, `Capabilities` and `ModelFacts`."""

    batch_tokens: int
    row_tokens: int
    max_padding: float
    packed: bool
    whole_rows: bool = False
    one_row: bool = False
    context_length: int | None = None
    length_switch: int | None = None
    for_accelerator: bool = False
    side_by_side: bool = True  # whether texts that share no long prefix may share a row
    pad_id: int = 0

    @classmethod
    def of(cls, manifest: Manifest, backend: Backend, batch_tokens: int | None) -> "Layout":
        batch_tokens = batch_tokens or backend.batch_tokens
        return cls(
            batch_tokens=batch_tokens,
            row_tokens=min(batch_tokens, backend.row_tokens or batch_tokens),
            max_padding=backend.max_padding,
            packed=manifest.capabilities.packed,
            whole_rows=manifest.capabilities.whole_rows,
            one_row=manifest.capabilities.one_row,
            context_length=manifest.model.context_length,
            length_switch=manifest.model.length_switch,
            for_accelerator=backend.is_device,
            pad_id=manifest.model.pad_token_id,
        )

    def padded_width(self, width: int) -> int:
        """The width of a batch whose widest row has `width` tokens."""
        scaling_follows_width = self.length_switch is not None and width > self.length_switch
        if not self.for_accelerator or self.one_row or scaling_follows_width:
            return width
        power_of_two_below = 1 << max((width - 1).bit_length() - 1, 0)
        step = max(power_of_two_below // _WIDTHS_PER_DOUBLING, WIDTH_MULTIPLE)
        rounded = (width + step - 1) // step * step
        # A model that cannot be packed may count its positions along the row.
        limits = [] if self.packed else [self.context_length, self.length_switch]
        return min([rounded, *(limit for limit in limits if limit is not None and limit >= width)])


@dataclass(frozen=True)
class PlannedBatch:
    batch: AnyBatch
    # For each request in the batch, by its number: where its targets are among the batch's.
    targets_of: dict[int, np.ndarray]

    @classmethod
    def in_order(cls, batch: AnyBatch, requests: Mapping[int, Request]) -> "PlannedBatch":
        """For a batch whose targets are those of `requests`, one after another."""
        stops = np.cumsum([request.target_count for request in requests.values()])
        return cls(batch, dict(zip(requests, np.split(np.arange(stops[-1]), stops[:-1]), strict=True)))


def in_waves(planned_batches: Iterable[PlannedBatch], at_once: int, layout: Layout) -> Iterator[list[PlannedBatch]]:
    """Groups of batches to run at the same time, each with its largest batch first.

    A wave has at most the tokens of `at_once` full batches. So long windows, which exceed a batch, go fewer at a time.
    """

    def tokens(planned: PlannedBatch) -> int:
        return planned.batch.token_count

    wave: list[PlannedBatch] = []
    for planned in planned_batches:
        if wave and (len(wave) == at_once or sum(map(tokens, [*wave, planned])) > at_once * layout.batch_tokens):
            yield wave
            wave = []
        wave = sorted([*wave, planned], key=tokens, reverse=True)
    if wave:
        yield wave


def shared_length(ids: np.ndarray, other_ids: np.ndarray) -> int:
    """Of the beginning that both have."""
    length = min(len(ids), len(other_ids))
    differences = np.flatnonzero(ids[:length] != other_ids[:length])
    return int(differences[0]) if len(differences) else length
