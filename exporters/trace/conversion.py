"""Turn a traced program into ONNX.

The exporter first brings the program down to the operators that it has. It does that by tracing it a second time, which
takes as long as the first. Most models need that only for `Tensor.to`, so those nodes are rewritten here, and the
second trace is left out where it can be.
"""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnxloss import patching

aten = torch.ops.aten

_CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout)
_ASSERTIONS = (aten._assert_scalar.default, aten._assert_tensor_metadata.default)  # the exporter drops them too


def _unsqueeze(x: Tensor, dim: int) -> Tensor:
    """For rotary embeddings written with complex numbers. The real view has one more axis, at the end."""
    if not x.is_complex():
        return NotImplemented
    return torch.view_as_complex(torch.view_as_real(x).unsqueeze(dim if dim >= 0 else dim - 1))


def to_onnx(program: torch.export.ExportedProgram, opset: int) -> ir.Model:
    values = (node.meta.get("val") for node in program.graph.nodes)
    if any(isinstance(x, Tensor) and x.is_complex() for x in values):
        return _export(program.run_decompositions({aten.unsqueeze.default: _unsqueeze}), opset)
    trace_again, was_traced_again = program.run_decompositions, False

    def only_if_needed(decompositions: Mapping[Any, Any]) -> torch.export.ExportedProgram:
        nonlocal was_traced_again
        was_traced_again = any(_needs_second_trace(node, decompositions) for node in program.graph.nodes)
        if was_traced_again:
            return trace_again(decompositions)
        _rewrite_casts_and_assertions(program.graph_module)
        return program

    try:
        with patching.replaced(program, "run_decompositions", only_if_needed):
            return _export(program, opset)
    except torch.onnx.OnnxExporterError:
        if was_traced_again:
            raise
    # The second trace also takes apart some operators that no table lists, such as `tensor_split`.
    return _export(program, opset)


def _export(program: torch.export.ExportedProgram, opset: int) -> ir.Model:
    onnx_program = torch.onnx.export(program, opset_version=opset, optimize=False, verbose=False)
    assert onnx_program is not None
    return onnx_program.model


def _needs_second_trace(node: torch.fx.Node, decompositions: Mapping[Any, Any]) -> bool:
    """That trace also inlines nested graphs, and turns writes in place into new values."""
    if node.op != "call_function" or node.target in (*_CASTS, *_ASSERTIONS):
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target in decompositions or node.target._schema.is_mutable
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def _rewrite_casts_and_assertions(module: torch.fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.target in _CASTS:
            source, dtype = node.args[0], node.meta["val"].dtype
            if source.meta["val"].dtype == dtype and not any(user.op == "output" for user in node.users):
                node.replace_all_uses_with(source)
            node.target, node.args, node.kwargs = aten._to_copy.default, (source,), {"dtype": dtype}
        elif node.target in _ASSERTIONS:
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.recompile()
