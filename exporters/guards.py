"""What a trace assumed about the length.

A branch or a loop on the sequence length leaves a guard in the trace: a condition such as `length <= 300`. The
ONNX exporter drops it. Where a guard stops holding, the graph may be wrong, so the self-check goes there.

A trace shows only the tests on its own path: of `100 < length and 300 < length < 500`, just the first. So the model
is traced again where a guard fails, for the guards that lie behind it.
"""

import bisect
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch

from onnxloss.errors import warn

Trace = Callable[[int], torch.export.ExportedProgram]  # on an example of that length

_LONGEST = 2**17  # examined where the model sets no limit
_LONGEST_TRACED = 2049  # a model that branches past this is refused anyway
_MOST_TRACES = 4


def doubtful_lengths(program: torch.export.ExportedProgram, context_length: int | None, trace: Trace) -> list[int]:
    """The lengths at which the model may leave the path of `program`, or take yet another."""
    limit = context_length or _LONGEST
    doubtful = set(_failing_lengths(program, limit))
    traced: set[int] = set()
    while doubtful > traced and max(doubtful) <= _LONGEST_TRACED:
        length = min(doubtful - traced)
        if len(traced) == _MOST_TRACES:
            warn(f"This model's code has many branches on the length. Those past {length:,} tokens were not all tried.")
            break
        traced.add(length)
        with contextlib.suppress(ValueError):  # torch.export refuses a path that only this one length takes
            doubtful.update(_failing_lengths(trace(length), limit))
    return sorted(doubtful)


def _failing_lengths(program: torch.export.ExportedProgram, limit: int) -> Iterator[int]:
    """For each guard that fails past the traced length, the first length at which it was seen to."""
    ids_name = program.graph_signature.user_inputs[0]
    ids_node = next(node for node in program.graph.nodes if node.name == ids_name)
    # Each has `expr`, its symbol, and `hint`, the size that it had in the example.
    batch_size, length = (size.node for size in ids_node.meta["val"].shape)
    shape_env = length.shape_env
    conditions = [guard.expr for guard in shape_env.guards]
    for assertions in shape_env.deferred_runtime_asserts.values():
        conditions += [assertion.expr for assertion in assertions]
    allowed = shape_env.var_to_range.get(length.expr)  # a plain comparison is kept only here, as a narrower range
    if allowed is not None and allowed.upper < limit:
        conditions.append(length.expr <= allowed.upper)

    for condition in {shape_env.replace(condition) for condition in conditions}:
        if length.expr in condition.free_symbols:
            of_length = condition.xreplace({batch_size.expr: sympy.Integer(batch_size.hint)})
            failing = _first_failure(of_length, length.expr, length.hint, limit)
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
