"""Write ONNX nodes as calls: `op.Add(x, 1)`.

Python integers become int64 constants and floats float32 ones. The lower-case helpers hide the differences
between opsets, back to 10, because an attached graph keeps its maker's opset.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

FLOAT = ir.DataType.FLOAT
HALF = ir.DataType.FLOAT16
BFLOAT16 = ir.DataType.BFLOAT16
INT32 = ir.DataType.INT32
INT64 = ir.DataType.INT64
BOOL = ir.DataType.BOOL
END = 2**62  # the stop of a slice that runs to the end
CONTRIB = "com.microsoft"  # the domain of ONNX Runtime's own operators
KERNELS = "onnxloss.kernels"  # that of ours; see onnxloss/kernels
BATCH_SEQUENCE = ["batch", "sequence"]

Shape = Sequence[int | str | None]


def tensor(name: str, dtype: ir.DataType, shape: Shape | None = None) -> ir.Value:
    """A value that no node produces: an input, or a weight."""
    return describe(ir.Value(), name, dtype, shape)


def tensor_sequence(name: str, dtype: ir.DataType) -> ir.Value:
    """An input that is a list of tensors."""
    return ir.Value(name=name, type=ir.SequenceType(ir.TensorType(dtype)))


def describe(value: ir.Value, name: str, dtype: ir.DataType, shape: Shape | None = None) -> ir.Value:
    value.name = name
    value.type = ir.TensorType(dtype)
    value.shape = None if shape is None else ir.Shape(shape)
    return value


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make all readers of `old` read `new`, which takes over its name, type and shape."""
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    if not old.is_initializer() and not old.is_graph_input():
        new.name, old.name = old.name, None


def input_of(node: ir.Node, index: int) -> ir.Value:
    """An input that the caller knows to be given."""
    value = node.inputs[index]
    assert value is not None
    return value


def producer(value: ir.Value) -> ir.Node:
    """The node of a value that the caller knows to have one."""
    node = value.producer()
    assert node is not None
    return node


def casts_to(node: ir.Node, dtype: ir.DataType) -> bool:
    return node.op_type == "Cast" and node.attributes.get_int("to") == dtype


def insert_after(value: ir.Value, build: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """Make all that reads `value` now read `build(value)` instead, which is returned."""
    stand_in = ir.Value()
    result = build(stand_in)
    replace(value, result)
    stand_in.replace_all_uses_with(value)
    return result


class Ops:
    """Appends nodes to one graph. Any capitalised attribute is the standard operator of that name."""

    def __init__(self, graph: ir.Graph, opset: int | None = None) -> None:
        self.graph = graph
        self.opset = opset or graph.opset_imports[""]

    @classmethod
    def new_graph(cls, name: str, opset: int) -> "Ops":
        return cls(ir.Graph([], [], nodes=[], opset_imports={"": opset}, name=name))

    def subgraph(self, name: str, inputs: Sequence[ir.Value] = ()) -> "Ops":
        """The inside of an If, a Loop or a Scan. It may read this graph's values."""
        return Ops(ir.Graph(inputs, [], nodes=[], name=name), self.opset)

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return lambda *inputs, **attributes: self.node(op_type, inputs, attributes)[0]

    def node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: dict[str, Any] | None = None,
        outputs: int = 1,
        domain: str = "",
    ) -> Sequence[ir.Value]:
        """Append a node, and return its outputs. An input of None is an optional one that is left out."""
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs)
        self.graph.append(node)
        for value in node.outputs:
            value.name = None  # named when the model is finished, uniquely across subgraphs
        return node.outputs

    def copy_node(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Sequence[ir.Value]:
        """Append a node like `node`, which may be of another graph, on other inputs."""
        return self.node(node.op_type, inputs, dict(node.attributes), len(node.outputs), node.domain)

    def contrib(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, attributes, domain=CONTRIB)[0]

    def kernel(self, name: str, *inputs: Any, outputs: Sequence[ir.DataType] = (FLOAT,)) -> Sequence[ir.Value]:
        values = self.node(name, inputs, outputs=len(outputs), domain=KERNELS)
        for value, dtype in zip(values, outputs, strict=True):
            value.type = ir.TensorType(dtype)
        return values

    def constant(self, value: Any) -> ir.Value:
        array = np.asarray(value)
        has_own_type = isinstance(value, np.ndarray | np.generic)
        if not has_own_type and array.dtype.kind in "if":
            is_float = array.dtype.kind == "f" and array.size > 0  # NumPy calls [] float; we mean an empty shape
            array = array.astype(np.float32 if is_float else np.int64)
        return self.Constant(value=ir.tensor(array))

    def weight(self, name: str, data: ir.TensorProtocol) -> ir.Value:
        """The initializer called `name`, made from `data` if the graph has none yet."""
        if name not in self.graph.initializers:
            value = tensor(name, data.dtype, list(data.shape.numpy()))
            value.const_value = data
            self.graph.register_initializer(value)
        return self.graph.initializers[name]

    def input(self, name: str, dtype: ir.DataType, shape: Shape | None) -> ir.Value:
        value = tensor(name, dtype, shape)
        self.graph.inputs.append(value)
        return value

    def output(self, value: ir.Value, name: str, dtype: ir.DataType, shape: Shape | None = None) -> None:
        self.graph.outputs.append(describe(self.Identity(value), name, dtype, shape))

    def result(self, value: ir.Value, dtype: ir.DataType, shape: Shape) -> None:
        """Make a value that this subgraph computes its output."""
        value.type, value.shape = ir.TensorType(dtype), ir.Shape(shape)
        self.graph.outputs.append(value)

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return x if x.dtype == dtype else self.Cast(x, to=int(dtype))

    def sizes(self, x: ir.Value, *axes: int) -> ir.Value:
        """The sizes of some axes, as a vector."""
        return self.Gather(self.Shape(x), list(axes))

    def join(self, *vectors: Any) -> ir.Value:
        """Vectors end to end, as when a shape is put together."""
        return self.Concat(*vectors, axis=0)

    def full(self, shape: Any, value: np.generic) -> ir.Value:
        return self.ConstantOfShape(shape, value=ir.tensor(np.array([value])))

    def unsqueeze(self, x: ir.Value, *axes: int) -> ir.Value:
        if self.opset >= 13:
            return self.Unsqueeze(x, list(axes))
        return self.Unsqueeze(x, axes=list(axes))

    def slice(self, x: ir.Value, start: int, stop: int, axis: int) -> ir.Value:
        return self.Slice(x, [start], [stop], [axis])

    def reduce(self, op_type: str, x: ir.Value, axis: int, keepdims: bool = False) -> ir.Value:
        axes_are_an_input = self.opset >= (13 if op_type == "ReduceSum" else 18)
        if axes_are_an_input:
            return self.node(op_type, [x, [axis]], {"keepdims": int(keepdims)})[0]
        return self.node(op_type, [x], {"axes": [axis], "keepdims": int(keepdims)})[0]

    def arange(self, size: ir.Value) -> ir.Value:
        """0, 1, ... for a `size` of shape [1]."""
        if self.opset >= 11:
            return self.Range(0, self.Reshape(size, []), 1)
        return self.Reshape(self.NonZero(self.full(size, np.float32(1))), [-1])

    def take_along_rows(self, x: ir.Value, indices: ir.Value) -> ir.Value:
        """result[row, column] = x[row, indices[row, column]], for matrices."""
        if self.opset >= 11:
            return self.GatherElements(x, indices, axis=1)
        return self.Gather(self.Reshape(x, [-1]), self.Add(indices, self.row_offsets(x)))

    def row_offsets(self, x: ir.Value) -> ir.Value:
        """Where each row of a matrix starts once it is flattened, [rows, 1]."""
        return self.unsqueeze(self.Mul(self.arange(self.sizes(x, 0)), self.sizes(x, 1)), 1)

    def joined_loop(self, count: ir.Value, step: Callable[["Ops", ir.Value], ir.Value], axis: int) -> ir.Value:
        """The float32 results of `count` steps, at least one, joined along `axis`. `step` is given its number."""
        number, keep_going = tensor("step", INT64, []), tensor("keep_going", BOOL, [])
        so_far = tensor_sequence("results_so_far", FLOAT)
        loop = self.subgraph("steps", [number, keep_going, so_far])
        with_this_result = loop.SequenceInsert(so_far, step(loop, number))
        with_this_result.type = so_far.type
        loop.output(keep_going, "still_going", BOOL, [])
        loop.graph.outputs.append(with_this_result)
        return self.ConcatFromSequence(self.Loop(count, True, self.SequenceEmpty(), body=loop.graph), axis=axis)

    def flatten_batch(self, x: ir.Value) -> ir.Value:
        """[batch, sequence, ...] to [batch * sequence, ...]."""
        other_sizes = self.slice(self.Shape(x), 2, END, axis=0)
        return self.Reshape(x, self.join([-1], other_sizes))
