"""What a trace assumed about the length.

A branch or a loop on the sequence length leaves a guard in the trace, and the ONNX exporter drops it. Where
a guard stops holding, the graph may be wrong, so the self-check goes there.
"""

import sympy
import torch

_LONGEST = 2**17  # examined where the model sets no limit


def doubtful_lengths(program: torch.export.ExportedProgram, context: int | None) -> list[int]:
    """For each guard, the first length past the traced one at which it fails."""
    first = program.graph_signature.user_inputs[0]
    rows, length = next(node for node in program.graph.nodes if node.name == first).meta["val"].shape
    environment = length.node.shape_env
    conditions = [guard.expr for guard in environment.guards]
    conditions += [check.expr for checks in environment.deferred_runtime_asserts.values() for check in checks]
    limit = context or _LONGEST
    near_powers = {2**power + step for power in range(4, 24) for step in (0, 1)}
    lengths = sorted(n for n in {length.node.hint + 1, limit, *near_powers} if length.node.hint < n <= limit)

    found = set()
    for condition in {environment.replace(condition) for condition in conditions}:
        if length.node.expr not in condition.free_symbols:
            continue
        condition = condition.xreplace({rows.node.expr: sympy.Integer(rows.node.hint)})
        failing = (n for n in lengths if condition.xreplace({length.node.expr: sympy.Integer(n)}) is sympy.false)
        found.add(next(failing, 0))
    return sorted(found - {0})
