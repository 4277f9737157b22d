"""Answer requests: check them, batch them, run the batches, and hand each request its share."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from onnxloss import progress
from onnxloss.errors import OnnxLossError, warn
from onnxloss.graph.names import Want
from onnxloss.runtime.batch import Batch, take
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import OutOfMemoryError, RunOptions
from onnxloss.scoring import batching
from onnxloss.scoring.request import Request
from onnxloss.store.manifest import Manifest, ModelFacts

Answer = dict[str, np.ndarray]  # for each name in a Want, one value for each of the request's targets
RunBatch = Callable[[Batch, Want], Answer]

_GROUP_TOKENS = 2**16  # sorted and packed together when requests arrive as a stream
_SMALLEST_BUDGET = 64


def layout_for(manifest: Manifest, options: RunOptions, lowering: str) -> batching.Layout:
    """A CPU attends in blocks, so one wide row costs nothing; a GPU attends over whole rows."""
    gpu = lowering == "cuda"
    budget = options.batch_tokens or (16384 if gpu else 1024)
    can = manifest.capabilities
    return batching.Layout(
        batch_tokens=budget,
        row_tokens=min(budget, 512) if gpu else budget,
        padding=0.25 if gpu else 0.04,
        packed=can.packed,
        whole_rows=can.whole_rows,
        one_row=can.one_row,
        context=manifest.model.context,
        length_switch=manifest.model.length_switch,
    )


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.facts = runner.manifest.model
        self.layout = layout_for(runner.manifest, runner.options, runner.lowering)

    def answer(
        self,
        requests: Sequence[Request],
        want: Want = Want.LOSS,
        advance: progress.Advance = progress.ignore,
        run_batch: RunBatch | None = None,
    ) -> list[Answer]:
        """One answer for each request. `run_batch` stands in for the runner, to record or replay it."""
        for request in requests:
            check_ids(request.ids, self.facts)
        answers: dict[int, Answer] = {}
        waiting = list(range(len(requests)))
        while waiting:
            layout = self.layout
            for planned in batching.plan([requests[index] for index in waiting], layout):
                try:
                    result = (run_batch or self.runner.run)(planned.batch, want)
                except OutOfMemoryError:
                    if len(planned.owners) == 1 or layout.batch_tokens <= _SMALLEST_BUDGET:
                        raise
                    self._shrink(layout, planned.batch.ids.size)
                    break
                if np.isnan(result["loss"]).any():
                    raise OnnxLossError(
                        "The model gave NaN. In fp16 that is an overflow: export in fp32. Otherwise its "
                        "weights are damaged: run `onnxloss check`."
                    )
                for index, pairs in planned.owners:
                    answers[waiting[index]] = {name: take(values, pairs) for name, values in result.items()}
                advance(sum(len(pairs) for _, pairs in planned.owners))
            waiting = [index for index in waiting if index not in answers and requests[index].count]
        nothing = {name: np.zeros(0, np.float32) for name in want.value}
        return [answers.get(index, nothing) for index in range(len(requests))]

    def stream(self, requests: Iterable[Request], advance: progress.Advance = progress.ignore) -> Iterator[Answer]:
        """Answers in order, holding only a group of requests at a time."""
        for group in groups(requests, _GROUP_TOKENS):
            yield from self.answer(group, advance=advance)

    def _shrink(self, layout: batching.Layout, failed: int) -> None:
        budget = max(min(layout.batch_tokens, failed) // 2, _SMALLEST_BUDGET)
        warn(f"Out of memory with {failed:,} tokens in a batch. Going on with --batch-tokens {budget}.")
        self.layout = dataclasses.replace(layout, batch_tokens=budget, row_tokens=min(layout.row_tokens, budget))


def check_ids(ids: np.ndarray, facts: ModelFacts) -> None:
    if len(ids) and (largest := int(ids.max())) >= facts.input_size:
        raise OnnxLossError(
            f"The tokenizer gave id {largest} at token {int(ids.argmax())}, and the model's "
            f"vocabulary has {facts.input_size} entries. Use the model's own tokenizer."
        )


def groups(requests: Iterable[Request], tokens: int) -> Iterator[list[Request]]:
    """Consecutive requests, about `tokens` ids at a time."""
    group: list[Request] = []
    size = 0
    for request in requests:
        group.append(request)
        size += len(request.ids)
        if size >= tokens:
            yield group
            group, size = [], 0
    if group:
        yield group
