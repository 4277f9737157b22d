"""Say which heavy nodes a provider left to the CPU."""

import re
from collections import Counter
from typing import Any

from onnxloss.errors import MachineError
from onnxloss.notices import warn
from onnxloss.runtime.providers import Provider

CPU_NAME = "CPUExecutionProvider"
_HEAVY_OPERATOR = re.compile("MatMul|Gemm|Einsum|Conv|Attention|Rotary|Softmax|Normalization|Gelu|Relu|Sigmoid|Tanh")
_QUANTISED_PRODUCT = re.compile("MatMulInteger|MatMulNBits|QuantizeMatMul|QLinearMatMul|QGemm|QAttention")


def report(session: Any, provider: Provider, is_head: bool) -> None:
    """A warning, or an error where the CPU would do nearly all the work."""
    parts = session.get_provider_graph_assignment_info()
    if not is_head and all(part.ep_name == CPU_NAME for part in parts):
        raise MachineError(
            f"{provider.title} takes no node of this model, so the result would be the CPU's. Check its device and "
            "its options (--verbose shows its log), or use --provider cpu."
        )
    counts: Counter[str] = Counter()
    for part in parts:
        if part.ep_name == CPU_NAME:
            counts.update(node.op_type for node in part.get_nodes() if _HEAVY_OPERATOR.search(node.op_type))
    if not counts:
        return
    listed = ", ".join(f"{count} {op_type}" for op_type, count in sorted(counts.items()))
    if provider.is_cuda and any(_QUANTISED_PRODUCT.search(op_type) for op_type in counts):
        raise MachineError(
            f"CUDA has no kernel for this model's quantised products, and would leave these to the CPU: {listed}. "
            "Use --provider cpu, or export its source with --precision fp16 or int8."
        )
    warn(f"{provider.title} leaves these nodes to the CPU: {listed}.")
