"""What a device must get right. Between them, the trials take every kernel and every reduction that scoring uses."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss.checks.devices import reductions
from onnxloss.checks.devices.answers import Truth
from onnxloss.checks.parity import judge
from onnxloss.checks.parity.judge import CaseResult
from onnxloss.errors import MachineError, OnnxLossError, OutOfMemoryError
from onnxloss.runtime.batch import AnyBatch, Batch
from onnxloss.runtime.question import Question
from onnxloss.runtime.runner import Runner, TargetValues
from onnxloss.scoring import tasks
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.request import Request

_NARROW_ROW = 32  # tokens, so that the short cases are packed into several rows
_FEW_QUERIES = 12  # in a block of a row of that width
_LONG_ROW = 2100  # enough for several blocks of queries, and for the causal kernel of a layer with sinks
_LONGEST_ROW = 8400
_PAST_THE_WINDOW = 200
_STRETCH = 64
_NOT_A_NUMBER = 1e30  # the size of a fault that gave no figure, though the device ran


@dataclass(frozen=True)
class Fault:
    description: str
    size: float  # in nats; infinite if the model did not run at all


NO_ROOM = Fault("The GPU has no room now for the longest row of its proof, so that is tried again next time.", 0)


@dataclass(frozen=True)
class _TakesAMask(Batch):
    has_one_text_a_row = False


def worst_fault(runner: Runner, truth: Truth) -> Fault | None:
    """Of the first trial that has one. `NO_ROOM` means that all passed but the last, which could not run."""
    try:
        runner.open()
        for trial in (_known_rows, _in_several_rows_and_blocks, _reductions, _one_kernel_against_the_other):
            if faults := list(trial(runner, truth)):
                return max(faults, key=lambda fault: fault.size)
    except MachineError:
        raise
    except OnnxLossError as error:
        return Fault(str(error).rstrip("."), math.inf)
    return None


def _known_rows(runner: Runner, truth: Truth) -> Iterator[Fault]:
    """The cases of the self-check: single and packed texts, odd widths, padding, and both sides of a short window."""
    return _faults(judge.check_runner(runner, truth.reference, truth.tolerance), truth)


def _in_several_rows_and_blocks(runner: Runner, truth: Truth) -> Iterator[Fault]:
    """The cases that have several short texts, laid out as a large batch and a long window would be."""
    engine, backend = Engine(runner), runner.backend
    engine.layout = dataclasses.replace(engine.layout, row_tokens=_NARROW_ROW, side_by_side=True, max_padding=1)
    few_scores = runner.signature.bounded_heads * _FEW_QUERIES * _NARROW_ROW
    own_judge = judge.Judge(truth.reference, truth.tolerance, "runner", runner.options.provider)
    runner.backend = dataclasses.replace(backend, buffer_bytes=4 * few_scores)
    results = [
        own_judge.case(index, lambda batch: engine.loss(batch).token_loss, ", in narrow rows")
        for index, case in enumerate(truth.reference.cases)
        if len(case.tensors.ids) > 1 and case.tensors.ids.shape[1] <= _NARROW_ROW
    ]
    runner.backend = backend
    return _faults(results, truth)


def _one_kernel_against_the_other(runner: Runner, truth: Truth) -> Iterator[Fault]:
    """A long text goes through the causal kernel, and through the masked one. Each stretch's median is judged.

    No answers are stored for it, since PyTorch would take minutes over such a row at each export.
    """
    facts = runner.manifest.model
    if not runner.signature.has_causal_kernel:
        return
    wanted = max(_LONG_ROW, (facts.attention_window or 0) + _PAST_THE_WINDOW)
    length = min(wanted if wanted <= _LONGEST_ROW else _LONG_ROW, facts.context_length or wanted)
    ids = np.random.default_rng(0).integers(0, facts.input_vocab_size, length)
    requests = [Request(ids, np.arange(length - 1), ids[1:] % facts.vocab_size)]
    question = tasks.named(facts.task).tensors_type.question

    def with_a_mask(batches: Sequence[AnyBatch], question: Question) -> list[TargetValues]:
        return runner.run([_TakesAMask(**vars(batch)) for batch in batches], question)

    try:
        (causal,), (masked,) = (
            Engine(runner).answer(requests, question, run_batches=run) for run in (None, with_a_mask)
        )
    except OutOfMemoryError:
        yield NO_ROOM
        return
    # A model with one output has a loss of 0 here, and that output as its `log_total`.
    gaps = np.sum([np.abs(causal[name] - masked[name]) for name in {"loss", "log_total"} & causal.keys()], axis=0)
    gaps = np.nan_to_num(gaps, nan=_NOT_A_NUMBER)
    gap = max(float(np.median(part)) for part in np.array_split(gaps, math.ceil(len(gaps) / _STRETCH)))
    if gap > truth.tolerance.value:
        yield Fault(f"its two attention kernels differ by {gap:.2g} nats on a text of {length:,} tokens", gap)


def _reductions(runner: Runner, truth: Truth) -> Iterator[Fault]:
    case = max(truth.reference.cases, key=lambda case: len(case.tensors.ids))
    for name in reductions.wrong_outputs(Engine(runner), case.tensors.requests(runner.manifest)):
        yield Fault(f"its `{name}` does not follow from its own log-probabilities", 0)


def _faults(results: list[CaseResult], truth: Truth) -> Iterator[Fault]:
    if all(result.worst is None for result in results) and results and "NaN" not in str(results[0].detail):
        raise OnnxLossError(results[0].detail)
    for result in results:
        case = result.name.partition(": ")[2]
        if result.worst is None:
            yield Fault(f'on the case "{case}": {str(result.detail).rstrip(".")}', _NOT_A_NUMBER)
        elif not result.passed:
            what = "the mean loss" if truth.tolerance.measure == "mean" else "a loss"
            gap = f"{result.error:.2g} nats from {truth.source}, where {result.tolerance:.2g} would pass"
            yield Fault(f'on the case "{case}", {what} is {gap}', min(result.error, _NOT_A_NUMBER))
