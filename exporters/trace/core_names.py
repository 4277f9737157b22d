"""Give a freshly traced graph the names that a core has: PyTorch's for its weights, and ours for its signature."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

_STATE_PREFIXES = ("past_key_values", "present")


def name_weights(graph: ir.Graph, first_names: Mapping[str, str]) -> set[str]:
    """Tied weights become one. `first_names` is from `inspection.weight_names`. Returns the names that are in use."""
    weights: dict[str, ir.Value] = {}
    for traced_name, value in list(graph.initializers.items()):
        name = first_names.get(traced_name.removeprefix("model."))  # the wrapper holds the model as `model`
        if name is None:
            continue
        graph.initializers.pop(traced_name)
        if name in weights:
            value.replace_all_uses_with(weights[name])
        else:
            weights[name] = value
    for name, value in weights.items():
        value.name = name
        graph.register_initializer(value)
    return set(weights)


def name_signature(
    graph: ir.Graph, input_names: Sequence[str], output_names: Sequence[str], axes: Sequence[list[str]]
) -> None:
    """`axes` names those of the first inputs."""
    inner_values = [value for node in graph for value in node.outputs]
    for value, name in zip((*graph.inputs, *graph.outputs), (*input_names, *output_names), strict=True):
        for namesake in inner_values:
            if namesake.name == name:
                namesake.name = None
        value.name = name

    # The trace calls its dynamic sizes something like s0 and s1. Any other symbolic size becomes unknown.
    axis_names: dict[str, str] = {}
    for value, names in zip(graph.inputs, axes, strict=False):
        axis_names.update(zip(map(str, value.shape or ()), names, strict=True))
    for value in (*graph.inputs, *inner_values):
        if value.shape is None:
            continue
        if str(value.name).startswith(_STATE_PREFIXES):
            _, kv_heads, _, head_size = value.shape
            length = "past" if value.is_graph_input() else "total_sequence"
            value.shape = ir.Shape(["batch", kv_heads, length, head_size])
        else:
            sizes = [size if isinstance(size, int) else axis_names.get(str(size)) for size in value.shape]
            value.shape = ir.Shape(sizes)
