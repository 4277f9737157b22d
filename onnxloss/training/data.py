"""What training reads: blocks of text, or a caller's own batches, a step's worth at a time."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.scoring import tensors
from onnxloss.scoring.tensors import Tensors
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.store.manifest import ModelFacts


class Blocks:
    """Documents joined by EOS and cut into blocks. The last blocks are held out; the rest are shuffled each pass."""

    def __init__(
        self, documents: Iterable[str], tokenizer: Tokenizer, eos: int | None, block: int, held_out: float, most: int
    ) -> None:
        end = np.array([] if eos is None else [eos], np.int32)
        ids = np.concatenate([part for text in documents if text for part in (tokenizer.encode(text).ids, end)])
        blocks = [ids[start : start + block] for start in range(0, len(ids) - 1, block)]
        if not blocks:
            raise OnnxLossError("The corpus is a single token, so there is nothing to learn. Give more text.")
        kept = min(math.ceil(len(blocks) * held_out), len(blocks) - 1, most)
        self.train, self.held_out = blocks[: len(blocks) - kept], blocks[len(blocks) - kept :]

    def batches(self, size: int, seed: int) -> Iterator[dict[str, Any]]:
        for epoch in itertools.count():
            order = np.random.default_rng([seed, epoch]).permutation(len(self.train))
            for start in range(0, len(order), size):
                yield {"input_ids": [self.train[index] for index in order[start : start + size]]}


class Steps:
    """Groups of batches that have targets. It counts the others, and digests all that it has handed out."""

    def __init__(self, batches: Iterable[Any], facts: ModelFacts, accumulate: int, repeat: bool) -> None:
        """With `repeat`, a collection is passed over again and again. An iterator has only one pass."""
        self.skipped = 0
        self._digest = hashlib.sha256()
        self._accumulate = accumulate
        self._usable = self._passes(batches, facts, repeat and not isinstance(batches, Iterator))

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def take(self) -> list[Tensors]:
        """The next step's batches; none once they have run out."""
        group = list(itertools.islice(self._usable, self._accumulate))
        for batch in group:
            self._digest.update(np.stack([batch.ids, batch.mask, batch.labels]).tobytes())
        return group

    def _passes(self, batches: Iterable[Any], facts: ModelFacts, repeat: bool) -> Iterator[Tensors]:
        while True:
            useful = False
            for batch in self._read(batches, facts):
                useful = True
                yield batch
            if not (repeat and useful):
                return

    def _read(self, batches: Iterable[Mapping[str, Any]], facts: ModelFacts) -> Iterator[Tensors]:
        for number, given in enumerate(batches, start=1):
            if not isinstance(given, Mapping):
                raise OnnxLossError(f"Batch {number} is a {type(given).__name__}. Give texts, or dicts with input_ids.")
            batch = tensors.read(given, facts, ignore_extras=True)
            own = batch.mask.cumsum(axis=1) - 1
            if batch.positions is not None and ((batch.positions != own) & (batch.mask != 0)).any():
                raise OnnxLossError(
                    f"Batch {number} has its own position_ids, which training cannot honour. Leave them out."
                )
            if batch.counted.any():
                yield batch
            else:
                self.skipped += 1
