"""Let the runner compute a model's token-wise steps for only some of a batch's tokens.

A *token-wise* node gives each token's result from that token's own inputs: a product with a weight, a norm, an
activation, a sum. That is nearly all of a model's work. Export puts two kinds of marked node around such nodes:

- Select(x; tokens) takes [rows, columns, width] to [1, kept, width], for the `TokenSet` that it names.
- Spread(x; tokens) goes back, with a copy of one kept token's vector in each place of the batch.

model.onnx leaves both out, and so is the model as it was traced. In the body they become Gathers. Attention always
sees whole rows, so it stays the model's own, whatever it does with positions and masks.
"""

import functools
from collections.abc import Mapping

import onnx_ir as ir

from onnxloss.graph import cleanup, marks
from onnxloss.graph.contract import TokenSet
from onnxloss.graph.lowering.narrow import reached_from
from onnxloss.graph.ops import FLOAT, INT64, Ops, input_of

SetsByAxes = Mapping[tuple[str, str], TokenSet]  # by the names of a value's first two axes

_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Reciprocal", "Min", "Max", "Clip", "Cast", "Identity"),
    *("Relu", "Gelu", "Erf", "Tanh", "Sigmoid", "Softplus", "RMSNorm"),
}
_WITH_AXIS_ATTRIBUTE = {"LayerNormalization": -1, "Split": 0, "Concat": 0}  # each with its default
_WITH_AXES_INPUT = {"ReduceMean": 1, "Slice": 3}  # each with that input's index
_LAST_AXIS = ([-1], [2])


def mark_last_steps(core: ir.Model) -> None:
    """Of a masked model: the token-wise nodes that lead only to the logits are computed for the scored tokens."""
    _mark(core, _leading_only_to(core.graph, set(), TokenSet.SCORED), TokenSet.SCORED)


def mark_steps_before_pooling(core: ir.Model) -> None:
    """Of a classifier: those whose results are read in the first column alone are computed for that.

    Their `Spread` gives just that column.
    """
    pooling = {node for node in core.graph if _takes_first_column(node)}
    _mark(core, _leading_only_to(core.graph, pooling, TokenSet.FIRST), TokenSet.SCORED)


def _leading_only_to(graph: ir.Graph, ends: set[ir.Node], tokens: TokenSet) -> dict[ir.Node, TokenSet]:
    chosen: dict[ir.Node, TokenSet] = {}
    for node in reversed(_token_wise_nodes(graph, {("batch", "sequence"): tokens})):
        if all(reader in chosen or reader in ends for value in node.outputs for reader in value.consumers()):
            chosen[node] = tokens
    return chosen


def _takes_first_column(node: ir.Node) -> bool:
    return node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 1 and _numbers(input_of(node, 1)) == [0]


def mark_all_steps(core: ir.Model) -> None:
    """Of an encoder-decoder model: every token-wise node is computed for the distinct tokens."""
    sets = {
        ("sources", "sequence"): TokenSet.SOURCES,
        ("batch", "sequence"): TokenSet.CROSSED,
        ("batch", "target"): TokenSet.TARGETS,
    }
    _mark(core, _token_wise_nodes(core.graph, sets), TokenSet.TARGETS)


def leave_out(graph: ir.Graph) -> None:
    for node in (*marks.find(graph, "Select"), *marks.find(graph, "Spread")):
        node.outputs[0].replace_all_uses_with(input_of(node, 0), replace_graph_outputs=True)
        graph.remove(node, safe=True)


def lower(op: Ops) -> None:
    @functools.cache
    def indices(name: str, rank: int) -> ir.Value:
        return op.input(name, INT64, [None] * rank)

    def select(op: Ops, node: ir.Node) -> ir.Value:
        kept = indices(TokenSet(node.attributes.get_string("tokens")).kept_input, 1)
        return op.Gather(op.flatten_batch(input_of(node, 0)), op.unsqueeze(kept, 0))

    def spread(op: Ops, node: ir.Node) -> ir.Value:
        places = indices(TokenSet(node.attributes.get_string("tokens")).places_input, 2)
        return op.Gather(op.flatten_batch(input_of(node, 0)), places)

    marks.lower(op, "Select", select)
    marks.lower(op, "Spread", spread)


def _mark(core: ir.Model, chosen: Mapping[ir.Node, TokenSet], of_logits: TokenSet) -> None:
    """Put a marked node on each edge that enters or leaves the `chosen` nodes. The logits stay selected."""
    op, varying = Ops(core.graph), _varying_values(core.graph)

    @functools.cache
    def marked(op_type: str, value: ir.Value, tokens: TokenSet) -> ir.Value:
        (result,) = op.node(op_type, [value], {"tokens": tokens.value}, domain=marks.DOMAIN)
        result.type, result.shape = value.type, value.shape
        return result

    for node in list(core.graph):
        for index, value in enumerate(node.inputs):
            if value is None or value not in varying:
                continue
            source = value.producer()
            if node in chosen and source not in chosen:
                node.replace_input_with(index, marked("Select", value, chosen[node]))
            elif node not in chosen and source is not None and source in chosen:
                node.replace_input_with(index, marked("Spread", value, chosen[source]))
    logits = core.graph.outputs[0]
    if logits.producer() not in chosen:
        core.graph.outputs[0] = selected = marked("Select", logits, of_logits)
        selected.name, logits.name = logits.name, None
    cleanup.finish(core)


def _token_wise_nodes(graph: ir.Graph, sets: SetsByAxes) -> dict[ir.Node, TokenSet]:
    """In running order, each with the set that its tokens belong to."""
    varying = _varying_values(graph)
    found: dict[ir.Node, TokenSet] = {}

    def set_of(value: ir.Value) -> TokenSet | None:
        source, shape = value.producer(), value.shape
        if source is not None and source in found:
            return found[source]
        if value.dtype != FLOAT or shape is None or len(shape) != 3 or not isinstance(shape[2], int):
            return None
        return sets.get((str(shape[0]), str(shape[1])))

    for node in graph:
        inputs = [value for value in node.inputs if value is not None]
        own_sets = {set_of(value) for value in inputs if value in varying}
        tokens = own_sets.pop() if len(own_sets) == 1 else None
        if tokens is not None and _treats_tokens_alone(node, [value for value in inputs if value not in varying]):
            found[node] = tokens
    return found


def _treats_tokens_alone(node: ir.Node, constants: list[ir.Value]) -> bool:
    """Given that its other inputs have one vector for each token."""
    if node.op_type == "MatMul":
        return constants == [node.inputs[1]] and len(constants[0].shape or (0, 0)) == 2
    if node.op_type in _WITH_AXIS_ATTRIBUTE:
        return [node.attributes.get_int("axis", _WITH_AXIS_ATTRIBUTE[node.op_type])] in _LAST_AXIS
    if node.op_type in _WITH_AXES_INPUT:
        index = _WITH_AXES_INPUT[node.op_type]
        axes = node.inputs[index] if index < len(node.inputs) else None  # that input is optional
        return axes is not None and _numbers(axes) in _LAST_AXIS and node.attributes.get_int("keepdims", 1) == 1
    return node.op_type in _ELEMENTWISE  # a constant that is added to rows of any length is the same for each token


def _numbers(value: ir.Value) -> list[int] | None:
    data = ir.convenience.get_const_tensor(value)
    return None if data is None else data.numpy().reshape(-1).tolist()


def _varying_values(graph: ir.Graph) -> set[ir.Value]:
    """Those that depend on an input."""
    return reached_from(graph.inputs, list(graph))
