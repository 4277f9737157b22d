"""Answer requests in three steps: plan the batches, run them, and hand each request its share."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from onnxloss import progress
from onnxloss.errors import OutOfMemoryError
from onnxloss.notices import warn
from onnxloss.runtime.batch import AnyBatch
from onnxloss.runtime.question import LOSS, Question
from onnxloss.runtime.runner import Runner, TargetValues
from onnxloss.scoring import batching, tasks
from onnxloss.scoring.batching import Layout, PlannedBatch
from onnxloss.scoring.request import Request, in_groups
from onnxloss.scoring.tensors import Loss, Tensors

RunBatches = Callable[[Sequence[AnyBatch], Question], list[TargetValues]]
Result = TypeVar("Result")

_STREAM_GROUP_TOKENS = 2**16  # of a stream, this many are sorted and packed together
_SMALLEST_BATCH_TOKENS = 64


class _PlanAgainError(Exception):
    """Memory ran out, and the engine has given way."""


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.facts = runner.manifest.model
        self.task = tasks.named(self.facts.task)
        layout = Layout.of(runner.manifest, runner.backend, runner.options.batch_tokens)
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
        parts_by_request = [request.parts() for request in requests]
        parts = list(itertools.chain.from_iterable(parts_by_request))
        results = self.run_batches(parts, lambda batches: run(batches, question))
        answers = iter(_hand_out(results, len(parts), question, advance))
        return [joined([next(answers) for _ in own]) for own in parts_by_request]

    def loss(self, tensors: Tensors) -> Loss:
        """What model.onnx would give."""
        answers = self.answer(tensors.requests(self.runner.manifest), tensors.question)
        answered = [answer for answer in answers if len(answer["loss"])]
        return Loss.of(tensors, tensors.losses(joined(answered)) if answered else np.zeros(0), self.task.name)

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
        waiting = {number: request for number, request in enumerate(requests) if request.target_count}
        for request in waiting.values():
            request.check_ids(self.facts)
        while waiting:
            numbers, layout = list(waiting), self.layout
            with contextlib.suppress(_PlanAgainError):
                for wave in self._plan(list(waiting.values()), layout):
                    for planned, result in zip(wave, self._run(wave, layout, run), strict=True):
                        targets_of = {numbers[index]: targets for index, targets in planned.targets_of.items()}
                        for number in targets_of:
                            del waiting[number]
                        yield targets_of, result

    def _plan(self, requests: Sequence[Request], layout: Layout) -> Iterator[list[PlannedBatch]]:
        """The batches, in waves that run together."""
        return batching.in_waves(self.task.plan(requests, layout), self.runner.batches_at_once, layout)

    def _run(
        self, wave: Sequence[PlannedBatch], layout: Layout, run: Callable[[Sequence[AnyBatch]], list[Result]]
    ) -> Iterator[Result]:
        if self.runner.batches_at_once > 1:  # even a wave of one runs several slices of the head at once
            try:
                yield from run([planned.batch for planned in wave])
                return
            except OutOfMemoryError:
                warn("Out of memory with several runs at once. Going on with one at a time.")
                self.runner.batches_at_once = 1
        for planned in wave:
            try:
                yield from run([planned.batch])
            except OutOfMemoryError:
                if self._give_way(planned, layout):
                    raise _PlanAgainError from None
                raise

    def _give_way(self, failed: PlannedBatch, layout: Layout) -> bool:
        """Returns whether another try may succeed."""
        runner_shrank = self.runner.use_less_memory()
        if len(failed.targets_of) > 1 and layout.batch_tokens > _SMALLEST_BATCH_TOKENS:
            self._halve_batches(layout, failed_tokens=failed.batch.token_count)
            return True
        return runner_shrank

    def _halve_batches(self, layout: Layout, failed_tokens: int) -> None:
        batch_tokens = max(min(layout.batch_tokens, failed_tokens) // 2, _SMALLEST_BATCH_TOKENS)
        warn(f"Out of memory with {failed_tokens:,} tokens in a batch. Going on with --batch-tokens {batch_tokens}.")
        row_tokens = min(layout.row_tokens, batch_tokens)
        self.layout = dataclasses.replace(layout, batch_tokens=batch_tokens, row_tokens=row_tokens)


def _hand_out(
    results: Iterable[tuple[dict[int, np.ndarray], TargetValues]],
    count: int,
    question: Question,
    advance: progress.Advance,
) -> list[TargetValues]:
    answers = [{name: np.zeros(0, np.float32) for name in question.outputs}] * count
    for targets_of, values in results:
        for number, targets in targets_of.items():
            answers[number] = {name: values[name][targets] for name in question.outputs}
        advance(sum(map(len, targets_of.values())))
    return answers


def joined(parts: Sequence[TargetValues]) -> TargetValues:
    """The values of several requests' targets, one after another."""
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
