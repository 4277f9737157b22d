"""Answer requests: check them, batch them, run the batches, and hand each request its share."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from onnxloss import grouping, progress
from onnxloss.errors import OnnxLossError, OutOfMemoryError
from onnxloss.notices import warn
from onnxloss.runtime.batch import AnyBatch
from onnxloss.runtime.question import LOSS, Question
from onnxloss.runtime.runner import Runner, TargetValues
from onnxloss.scoring import batching
from onnxloss.scoring.request import Request
from onnxloss.scoring.tasks.masked import batches as masked_batches
from onnxloss.scoring.tasks.masked.requests import MaskedRow
from onnxloss.scoring.tasks.seq2seq import batches as seq2seq_batches
from onnxloss.scoring.tasks.seq2seq.requests import Seq2SeqRequest
from onnxloss.store.manifest import CAUSAL, MASKED, SEQ2SEQ

RunBatches = Callable[[Sequence[AnyBatch], Question], list[TargetValues]]
Result = TypeVar("Result")

_STREAM_GROUP_TOKENS = 2**16  # of a stream, this many are sorted and packed together
_SMALLEST_BATCH_TOKENS = 64
_PLANS: dict[str, Callable[[Sequence[Any], batching.Layout], Iterator[batching.PlannedBatch]]] = {
    CAUSAL: batching.plan,
    MASKED: masked_batches.plan,
    SEQ2SEQ: seq2seq_batches.plan,
}


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.facts = runner.manifest.model
        layout = batching.Layout.of(runner.manifest, runner.provider, runner.options.batch_tokens)
        self.layout = dataclasses.replace(layout, side_by_side=not runner.signature.masks_lose_the_kernel)

    def answer(
        self,
        requests: Sequence[Request],
        question: Question = LOSS,
        advance: progress.Advance = progress.ignore,
        run_batches: RunBatches | None = None,
    ) -> list[TargetValues]:
        """The values for each request's targets. `run_batches` stands in for the runner, to record or replay it."""
        run = run_batches or self.runner.run
        no_targets = {name: np.zeros(0, np.float32) for name in question.outputs}
        parts_by_request = [request.parts() for request in requests]
        parts = list(itertools.chain.from_iterable(parts_by_request))
        answers = [no_targets] * len(parts)
        for targets_of, values in self.run_batches(parts, lambda batches: run(batches, question)):
            for number, targets in targets_of.items():
                answers[number] = {name: values[name][targets] for name in question.outputs}
            advance(sum(len(targets) for targets in targets_of.values()))
        remaining = iter(answers)
        return [joined([next(remaining) for _ in own]) for own in parts_by_request]

    def stream(
        self, requests: Iterable[Request], advance: progress.Advance = progress.ignore
    ) -> Iterator[tuple[Request, np.ndarray]]:
        """Each request with its losses, in order, holding only a group of requests at a time."""
        for group in in_groups(requests, _STREAM_GROUP_TOKENS):
            for request, answer in zip(group, self.answer(group, advance=advance), strict=True):
                yield request, answer["loss"]

    def run_batches(
        self, requests: Sequence[Request], run: Callable[[Sequence[AnyBatch]], list[Result]]
    ) -> Iterator[tuple[dict[int, np.ndarray], Result]]:
        """For each batch, its `PlannedBatch.targets_of` and what `run` gave. `requests` are `Request.parts`.

        When memory runs out, the same batches run one at a time. If it does so again, the requests that are left are
        planned again in smaller batches.
        """
        waiting = [number for number, request in enumerate(requests) if request.target_count]
        for request in (requests[number] for number in waiting):
            if isinstance(request, Seq2SeqRequest):
                check_ids(request.source, self.facts.input_vocab_size)
            fed = request.inputs()[0] if isinstance(request, MaskedRow) else request.ids
            check_ids(fed, self.facts.input_vocab_size)
            check_ids(request.targets, self.facts.vocab_size, first_index=len(request.lead_in))
        while waiting:
            layout = self.layout
            answered: set[int] = set()
            plan = _PLANS[self.facts.task]([requests[number] for number in waiting], layout)
            for planned, result in self._run_in_waves(plan, layout, run):
                if result is None:
                    try:
                        (result,) = run([planned.batch])
                    except OutOfMemoryError:
                        if not self._use_less_memory(planned, layout):
                            raise
                        break
                targets_of = {waiting[index]: targets for index, targets in planned.targets_of.items()}
                answered.update(targets_of)
                yield targets_of, result
            waiting = [number for number in waiting if number not in answered]

    def _run_in_waves(
        self,
        plan: Iterable[batching.PlannedBatch],
        layout: batching.Layout,
        run: Callable[[Sequence[AnyBatch]], list[Result]],
    ) -> Iterator[tuple[batching.PlannedBatch, Result | None]]:
        """Each batch with its result, or with None if it is still to be run, by itself."""
        for wave in batching.in_waves(plan, self.runner.batches_at_once, layout):
            results: Sequence[Result | None] = [None] * len(wave)
            if self.runner.batches_at_once > 1:  # even a wave of one runs several slices of the head at once
                try:
                    results = run([planned.batch for planned in wave])
                except OutOfMemoryError:
                    warn("Out of memory with several runs at once. Going on with one at a time.")
                    self.runner.batches_at_once = 1
            yield from zip(wave, results, strict=True)

    def _use_less_memory(self, failed: batching.PlannedBatch, layout: batching.Layout) -> bool:
        """Returns whether another try may succeed."""
        runner_shrank = self.runner.use_less_memory()
        if len(failed.targets_of) > 1 and layout.batch_tokens > _SMALLEST_BATCH_TOKENS:
            self._halve_batches(layout, failed_tokens=failed.batch.token_count)
            return True
        return runner_shrank

    def _halve_batches(self, layout: batching.Layout, failed_tokens: int) -> None:
        batch_tokens = max(min(layout.batch_tokens, failed_tokens) // 2, _SMALLEST_BATCH_TOKENS)
        warn(f"Out of memory with {failed_tokens:,} tokens in a batch. Going on with --batch-tokens {batch_tokens}.")
        row_tokens = min(layout.row_tokens, batch_tokens)
        self.layout = dataclasses.replace(layout, batch_tokens=batch_tokens, row_tokens=row_tokens)


def joined(parts: Sequence[TargetValues]) -> TargetValues:
    """The values of several requests' targets, one after another."""
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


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
