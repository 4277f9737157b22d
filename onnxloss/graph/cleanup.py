"""Put a graph in order after it has been edited."""

import itertools

import onnx_ir as ir
from onnx_ir.passes import common

from onnxloss.graph import marks
from onnxloss.graph.ops import CONTRIB, KERNELS


def finish(model: ir.Model) -> ir.Model:
    """Name new values, sort the nodes, drop those that nothing reads, and declare the domains in use."""
    _name_new_values(model.graph)
    model.graph.sort()
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    domains_in_use = {node.domain for node in model.graph.all_nodes()}
    for domain in (CONTRIB, KERNELS, marks.DOMAIN):
        if domain in domains_in_use:
            model.opset_imports.setdefault(domain, 1)
        elif not model.functions:
            model.opset_imports.pop(domain, None)
    return model


def forget_shapes(graph: ir.Graph) -> None:
    """Leave inner shapes to ONNX Runtime, which would reuse buffers on the word of a stale one."""
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


def _name_new_values(graph: ir.Graph) -> None:
    """onnx-ir makes names unique within each graph, but a subgraph's must differ from all the others' too."""
    values = [value for node in graph.all_nodes() for value in node.outputs]
    taken = {value.name for value in values}
    candidates = (f"v{number}" for number in itertools.count())
    free_names = (name for name in candidates if name not in taken)
    for value in values:
        if value.name is None:
            value.name = next(free_names)
