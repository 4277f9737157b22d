"""What a trace assumed about the length.

A branch or a loop on the sequence length leaves a guard in the trace: a condition such as `length <= 300`. The
ONNX exporter drops it. Where a guard stops holding, the graph may be wrong, so the self-check goes there.

A trace shows only the tests on its own path: of `100 < length and 300 < length < 500`, just the first. So the model
is traced again where a guard fails, for the guards that lie behind it.
"""

import bisect
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch

from onnxloss.notices import refuse_unless_allowed

Trace = Callable[[int], torch.export.ExportedProgram]  # on an example of that length

_LONGEST = 2**17  # examined where the model sets no limit
_LONGEST_TRACED = 2049  # a model that branches past this is refused anyway
_MOST_TRACES = 4
_NO_BOUND = 2**31


def doubtful_lengths(program: torch.export.ExportedProgram, context_length: int | None, trace: Trace) -> list[int]:
    """The lengths at which the model may leave the path of `program`, or take yet another."""
    limit = context_length or _LONGEST
    doubtful = set(_failing_lengths(program, limit))
    paths, traced = {_conditions(program)}, set[int]()
    while doubtful > traced and max(doubtful) <= _LONGEST_TRACED:
        length = min(doubtful - traced)
        if len(traced) == _MOST_TRACES:
            refuse_unless_allowed(
                "untried-branches",
                f"The model has many branches on the length, and those past {length:,} tokens were not all tried.",
                f"To stay below them, export with --context {length - 1}.",
            )
            break
        traced.add(length)
        with contextlib.suppress(ValueError):  # torch.export refuses a path that only this one length takes
            other = trace(length)
            if _conditions(other) not in paths:  # a test such as `length % 128 == 0` leads back to a known path
                paths.add(_conditions(other))
                doubtful.update(_failing_lengths(other, limit))
    return sorted(doubtful)


def _shapes(program: torch.export.ExportedProgram) -> list[list[Any]]:
    """Of the ids. Each size has `expr`, its symbol, and `hint`, the value that it had in the example."""
    inputs = [node for node in program.graph.nodes if node.name in ("input_ids", "decoder_input_ids")]
    return [[size.node for size in node.meta["val"].shape] for node in inputs]


def _conditions(program: torch.export.ExportedProgram) -> frozenset[Any]:
    """All that holds on its path."""
    shapes = _shapes(program)
    shape_env = shapes[0][1].shape_env
    conditions = [guard.expr for guard in shape_env.guards]
    for assertions in shape_env.deferred_runtime_asserts.values():
        conditions += [assertion.expr for assertion in assertions]
    for _, length in shapes:
        allowed = shape_env.var_to_range.get(length.expr)  # a plain comparison is kept only here, as a narrower range
        if allowed is not None:
            conditions += [length.expr >= allowed.lower, length.expr <= min(allowed.upper, _NO_BOUND)]
    return frozenset(map(shape_env.replace, conditions))


def _failing_lengths(program: torch.export.ExportedProgram, limit: int) -> Iterator[int]:
    """For each guard that fails past the traced length, the first length at which it was seen to."""
    shapes = _shapes(program)
    in_example = {size.expr: sympy.Integer(size.hint) for shape in shapes for size in shape}
    for condition, (_, length) in itertools.product(_conditions(program), shapes):
        if length.expr in condition.free_symbols:
            other_sizes = {symbol: value for symbol, value in in_example.items() if symbol != length.expr}
            failing = _first_failure(condition.xreplace(other_sizes), length.expr, length.hint, limit)
            if failing is not None:
                yield failing


def _first_failure(condition: Any, symbol: Any, traced_length: int, limit: int) -> int | None:
    """Look near each power of two and each number in the condition. Then search back to where the failure begins."""

    def fails(length: int) -> bool:
        return condition.xreplace({symbol: sympy.Integer(length)}) is sympy.false

    landmarks = {traced_length, limit, *(2**power for power in range(4, 24))}
    landmarks.update(abs(int(number)) for number in condition.atoms(sympy.Integer))
    holding = traced_length
    for length in sorted({landmark + step for landmark in landmarks for step in (-1, 0, 1)}):
        if traced_length < length <= limit:
            if fails(length):
                return bisect.bisect_left(range(length), True, lo=holding + 1, key=fails)
            holding = length
    return None
