"""Find the output projection of a core: the nodes that turn hidden states into logits.

The runner cuts the core there, into a body and a head. `find` tries these in order:

1. `StoredTiles`: a quantised export of ours, or our model.onnx once it is attached. Its projection is in tiles already.
2. `TiledMatrix`: our float exports, where logits = tail(hidden @ weight.T). Tiles are row ranges of the weight.
3. `OwnNodes`: any other product with a weight, quantised ones included. Its nodes are copied as they are.
4. Nothing is recognised. The cut is then at the logits: the body computes them, and the head only reduces them.

The tail is the elementwise nodes after the product: a bias, a scale, a soft cap, casts.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph import weights
from onnxloss.graph.ops import FLOAT, Ops, casts_to, input_of, producer

# These three are part of the stored format.
STORED_HIDDEN_NAME = "onnxloss.hidden"  # the value that a quantised projection reads
STORED_TILE_WIDTH = 2048
JOINED_TILES_NAME = "onnxloss.joined_tiles"  # the logits of an attached graph that was one of ours, and had tiles

_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Tanh", "Sigmoid", "Cast", "Identity", "Clip"}
_DYNAMIC_QUANTISER = "DynamicQuantizeLinear"
_DYNAMIC_QUANTISER_TYPES = (ir.DataType.UINT8, FLOAT, ir.DataType.UINT8)  # of its values, scale and zero point


class Copier:
    """Copies values of the core into the head, with the nodes and weights that they are computed from."""

    def __init__(self, op: Ops, replacements: Mapping[ir.Value, ir.Value]) -> None:
        """Copying stops at the keys of `replacements`, for which the head has values of its own."""
        self.op = op
        self._copies = dict(replacements)

    def copy(self, value: ir.Value) -> ir.Value:
        if value in self._copies:
            return self._copies[value]
        if value.is_initializer() and value.const_value is not None:
            return self.op.weight(str(value.name), value.const_value)
        node = producer(value)
        inputs = [None if x is None else self.copy(x) for x in node.inputs]
        self._copies.update(zip(node.outputs, self.op.copy_node(node, inputs), strict=True))
        return self._copies[value]


@dataclass(frozen=True)
class Projection:
    """Where a core is cut, and how the head rebuilds the logits from there."""

    hidden: ir.Value  # [..., width]: one vector for each position
    hidden_type: ir.DataType

    def batch_scalars(self) -> dict[ir.Value, ir.DataType]:
        """Further values that the head takes from the body, which hold for the whole batch."""
        return {}

    def tile_width(self, preferred: int, vocab_size: int) -> int:
        """How many logits a tile has. The last tile may have fewer."""
        return min(preferred, vocab_size)

    def tile(self, copier: Copier, start: int, stop: int) -> ir.Value:
        """Build the float32 logits of ids `start` to `stop`, [positions, stop - start].

        The head's `hidden` is [1, positions, width].
        """
        raise NotImplementedError


@dataclass(frozen=True)
class OwnNodes(Projection):
    logits: ir.Value  # `hidden` itself where no product was found

    def batch_scalars(self) -> dict[ir.Value, ir.DataType]:
        """A dynamic quantiser stays in the body, since its scale and zero point depend on every position."""
        node = self.hidden.producer()
        if node is None or node.op_type != _DYNAMIC_QUANTISER:
            return {}
        return dict(zip(node.outputs[1:], _DYNAMIC_QUANTISER_TYPES[1:], strict=True))

    def tile(self, copier: Copier, start: int, stop: int) -> ir.Value:
        """The nodes give all the logits of a slice at once, so a tile is cut out of those."""
        op = copier.op
        own_logits = op.slice(copier.copy(self.logits), start, stop, axis=-1)
        return op.cast(op.Reshape(own_logits, [-1, stop - start]), FLOAT)


@dataclass(frozen=True)
class TiledMatrix(Projection):
    weight: ir.Value  # [vocabulary, width], which may be the embedding table too
    matmul: ir.Node
    tail: tuple[ir.Node, ...]

    def tile(self, copier: Copier, start: int, stop: int) -> ir.Value:
        op, matrix = copier.op, self.weight.const_value
        assert matrix is not None
        hidden = op.Reshape(copier.copy(self.hidden), [-1, matrix.shape.numpy()[1]])
        weight = op.weight(f"{self.weight.name}/tile{start}", weights.row_range(matrix, start, stop))
        return apply_tail(copier, self.tail, op.Gemm(hidden, op.cast(weight, self.hidden_type), transB=1), start, stop)


@dataclass(frozen=True)
class StoredTiles(Projection):
    """logits = tail(Reshape(Concat(products))), as in our quantised exports, and our attached model.onnx."""

    products: tuple[ir.Value, ...]
    tail: tuple[ir.Node, ...]

    def tile_width(self, preferred: int, vocab_size: int) -> int:
        return min(max(preferred // STORED_TILE_WIDTH, 1) * STORED_TILE_WIDTH, vocab_size)

    def tile(self, copier: Copier, start: int, stop: int) -> ir.Value:
        """A wide tile is several stored ones side by side."""
        parts = [
            copier.copy(self.products[first // STORED_TILE_WIDTH]) for first in range(start, stop, STORED_TILE_WIDTH)
        ]
        product = parts[0] if len(parts) == 1 else copier.op.Concat(*parts, axis=1)
        return apply_tail(copier, self.tail, product, start, stop)


def of_stored_tiles(
    op: Ops, activation: ir.Value, width: int, vocab_size: int, tiles: Callable[[ir.Value], Iterable[ir.Value]]
) -> ir.Value:
    """Logits in the form that `find` takes for `StoredTiles`. `tiles` is given the hidden states as a matrix."""
    hidden = op.Identity(activation)
    hidden.name, hidden.type, hidden.shape = STORED_HIDDEN_NAME, activation.type, activation.shape
    joined = op.Concat(*tiles(op.Reshape(hidden, [-1, width])), axis=1)
    return op.Reshape(joined, op.join(op.slice(op.Shape(hidden), 0, -1, axis=0), [vocab_size]), allowzero=1)


def find(graph: ir.Graph, attached: bool) -> Projection:
    """The projection behind a core's one output. An `attached` graph keeps its maker's arithmetic."""
    logits = graph.outputs[0]
    ours = None if attached else _find_quantised_tiles(graph, logits) or find_matrix(logits)
    return ours or _find_joined_tiles(graph) or _find_own_nodes(graph, logits) or _no_projection(logits)


def find_matrix(logits: ir.Value) -> TiledMatrix | None:
    """Match logits = tail(MatMul(hidden, Transpose(weight)))."""
    product, tail = _strip_tail(logits)
    matmul = product.producer()
    if matmul is None or matmul.op_type != "MatMul":
        return None
    transpose = input_of(matmul, 1).producer()
    if transpose is None or transpose.op_type != "Transpose":
        return None
    weight = input_of(transpose, 0)
    is_widened = (source := weight.producer()) is not None and casts_to(source, FLOAT)
    weight = input_of(producer(weight), 0) if is_widened else weight
    if not weight.is_initializer() or weight.const_value is None or len(weight.const_value.shape) != 2:
        return None
    return TiledMatrix(input_of(matmul, 0), FLOAT if is_widened else weight.const_value.dtype, weight, matmul, tail)


def _find_quantised_tiles(graph: ir.Graph, logits: ir.Value) -> StoredTiles | None:
    hidden = _named(graph, STORED_HIDDEN_NAME)
    if hidden is None:
        return None
    reshaped, tail = _strip_tail(logits)
    concat = producer(input_of(producer(reshaped), 0))
    products = tuple(input_of(concat, index) for index in range(len(concat.inputs)))
    return StoredTiles(hidden, FLOAT, products, tail)


def _find_joined_tiles(graph: ir.Graph) -> StoredTiles | None:
    """As graph/public/sliced_matrix.py writes them: each is a product with one Reshape of the hidden states."""
    joined = _named(graph, JOINED_TILES_NAME)
    if joined is None:
        return None
    tiles = tuple(filter(None, producer(joined).inputs))
    first, last = (_find_own_nodes(graph, tile, matrices=True) for tile in (tiles[0], tiles[-1]))
    if first is None or last is None or first.hidden is not last.hidden or producer(first.hidden).op_type != "Reshape":
        return None
    return StoredTiles(input_of(producer(first.hidden), 0), first.hidden_type, tiles, tail=())


def _named(graph: ir.Graph, name: str) -> ir.Value | None:
    return next((value for node in graph for value in node.outputs if value.name == name), None)


def _find_own_nodes(graph: ir.Graph, logits: ir.Value, matrices: bool = False) -> OwnNodes | None:
    """Walk back through elementwise nodes to a product, where just one input of each node varies by position.

    A Gemm takes only `matrices`.
    """
    varying = _values_that_vary_by_position(graph)
    node = logits.producer()
    while node is not None:
        varying_inputs = [value for value in node.inputs if value is not None and value in varying]
        if len(varying_inputs) != 1:
            return None
        if node.op_type not in _ELEMENTWISE:
            break
        node = varying_inputs[0].producer()
    if node is None or node.inputs[0] not in varying:
        return None
    hidden_type = _constant_type(input_of(node, 1)) if matrices and node.op_type == "Gemm" else _activation_type(node)
    return None if hidden_type is None else OwnNodes(input_of(node, 0), hidden_type, logits)


def _values_that_vary_by_position(graph: ir.Graph) -> set[ir.Value]:
    """All but those that are computed only from constants and from dynamic quantisers' scales and zero points."""
    varying = set(graph.inputs)
    for node in graph:
        # A subgraph can read any value without listing it as an input.
        has_subgraph = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        if has_subgraph or any(value in varying for value in node.inputs):
            varying.update(node.outputs[:1] if node.op_type == _DYNAMIC_QUANTISER else node.outputs)
    return varying


def _activation_type(node: ir.Node) -> ir.DataType | None:
    """The type of a product's first input, or None if `node` is no product that we know.

    Other people's graphs seldom record the types of inner values, so it is read off the weights.
    """
    source = input_of(node, 0).producer()
    if node.op_type == "MatMulInteger" and source is not None and source.op_type == _DYNAMIC_QUANTISER:
        return _DYNAMIC_QUANTISER_TYPES[0]
    if node.op_type == "MatMulNBits":
        return _constant_type(input_of(node, 2))  # its scales
    if node.op_type == "MatMul":
        return _constant_type(input_of(node, 1))
    return None


def _constant_type(value: ir.Value) -> ir.DataType | None:
    node = value.producer()
    if value.dtype is not None or node is None:
        return value.dtype
    if node.op_type == "Cast":
        return ir.DataType(node.attributes.get_int("to"))
    if node.op_type == "DequantizeLinear":
        return _constant_type(input_of(node, 1))  # its scale
    if node.op_type in ("Transpose", "Identity", "Slice", "Gather"):
        return _constant_type(input_of(node, 0))
    return None


def _no_projection(logits: ir.Value) -> OwnNodes:
    """Cut before any Identity, which would copy the logits."""
    dtype = logits.dtype or FLOAT
    while producer(logits).op_type == "Identity":
        logits = input_of(producer(logits), 0)
    return OwnNodes(logits, dtype, logits)


def _strip_tail(logits: ir.Value) -> tuple[ir.Value, tuple[ir.Node, ...]]:
    """The value before the tail, and the tail's nodes in running order."""
    tail: list[ir.Node] = []
    value = logits
    while True:
        node = value.producer()
        if node is None or node.domain != "" or node.op_type not in _ELEMENTWISE:
            break
        varying = [x for x in node.inputs if x is not None and not _is_scalar_or_vector_constant(x)]
        if len(varying) != 1:
            break
        tail.insert(0, node)
        value = varying[0]
    return value, tuple(tail)


def _is_scalar_or_vector_constant(value: ir.Value) -> bool:
    """BART stores its bias as a matrix of one row."""
    data = ir.convenience.get_const_tensor(value)
    return data is not None and data.shape.numpy()[:-1] in ((), (1,))


def apply_tail(copier: Copier, tail: tuple[ir.Node, ...], tile: ir.Value, start: int, stop: int) -> ir.Value:
    """Repeat the tail on the tile that holds the logits of ids `start` to `stop`."""
    op = copier.op

    def input_for_this_tile(value: ir.Value | None) -> ir.Value | None:
        if value is None:
            return None
        constant = ir.convenience.get_const_tensor(value)
        if constant is None:
            return tile
        if constant.size == 1:
            return copier.copy(value)
        return op.slice(copier.copy(value), start, stop, axis=-1)  # one number for each id, such as a bias

    for node in tail:
        (tile,) = op.copy_node(node, [input_for_this_tile(value) for value in node.inputs])
    return op.cast(tile, FLOAT)
