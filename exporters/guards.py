"""What a trace assumed about the length.

A branch or a loop on the sequence length leaves a guard in the trace: a condition such as `length <= 300`. The
ONNX exporter drops it. Where a guard stops holding, the graph may be wrong, so the self-check goes there.
"""

import sympy
import torch

_LONGEST = 2**17  # examined where the model sets no limit


def doubtful_lengths(program: torch.export.ExportedProgram, context_length: int | None) -> list[int]:
    """For each guard, the first of the examined lengths at which it fails."""
    ids_name = program.graph_signature.user_inputs[0]
    ids_node = next(node for node in program.graph.nodes if node.name == ids_name)
    # Each has `expr`, its symbol, and `hint`, the size that it had in the example.
    batch_size, length = (size.node for size in ids_node.meta["val"].shape)
    shape_env = length.shape_env
    conditions = [guard.expr for guard in shape_env.guards]
    for assertions in shape_env.deferred_runtime_asserts.values():
        conditions += [assertion.expr for assertion in assertions]

    candidates = _lengths_to_examine(length.hint, context_length or _LONGEST)
    doubtful = set()
    for condition in {shape_env.replace(condition) for condition in conditions}:
        if length.expr not in condition.free_symbols:
            continue
        condition = condition.xreplace({batch_size.expr: sympy.Integer(batch_size.hint)})
        for candidate in candidates:
            if condition.xreplace({length.expr: sympy.Integer(candidate)}) is sympy.false:
                doubtful.add(candidate)
                break
    return sorted(doubtful)


def _lengths_to_examine(traced_length: int, limit: int) -> list[int]:
    """The next length, the last, and each power of two with the one after it, where thresholds tend to be."""
    near_powers = {2**power + step for power in range(4, 24) for step in (0, 1)}
    return sorted(length for length in {traced_length + 1, limit, *near_powers} if traced_length < length <= limit)
