"""Say which heavy nodes a provider left to the CPU."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from onnxloss.errors import MachineError
from onnxloss.notices import warn

CPU_NAME = "CPUExecutionProvider"
_HEAVY_OPERATOR = re.compile("MatMul|Gemm|Einsum|Conv|Attention|Rotary|Softmax|Normalization|Gelu|Relu|Sigmoid|Tanh")


def heavy_nodes_on_cpu(session: Any, title: str, may_all_be: bool) -> Counter[str]:
    """By their operators. `title` is the provider's."""
    parts = session.get_provider_graph_assignment_info()
    if not may_all_be and all(part.ep_name == CPU_NAME for part in parts):
        raise MachineError(
            f"{title} takes no node of this model, so the result would be the CPU's. Check its device and "
            "its options (--verbose shows its log), or use --provider cpu."
        )
    operators = (node.op_type for part in parts if part.ep_name == CPU_NAME for node in part.get_nodes())
    return Counter(filter(_HEAVY_OPERATOR.search, operators))


def warn_of(counts: Mapping[str, int], title: str) -> None:
    if counts:
        warn(f"{title} leaves these nodes to the CPU: {listed(counts)}.")


def listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {operator}" for operator, count in sorted(counts.items()))
