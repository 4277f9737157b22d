"""Read and write ONNX files whose weights stay on disk until they are needed."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common

from onnxloss.errors import OnnxLossError
from onnxloss.graph.ops import CONTRIB
from onnxloss.store import manifest

_INLINE_BYTES = 1024  # ONNX Runtime reads shapes and axes only from tensors inside the graph
_ALIGNMENT = 64
_PROTOBUF_LIMIT = 2**31 - 2**24


def load(path: Path) -> ir.Model:
    """Load a graph, and make sure that its weights are all there, inside its folder."""
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes())
    except FileNotFoundError:
        raise OnnxLossError(f"{path} is missing. Copy the whole folder, or export again.") from None
    except OSError as error:
        raise OnnxLossError(f"Cannot read {path}: {error.strerror}.") from error
    except DecodeError as error:
        raise manifest.damaged(path, "it is truncated, or is not an ONNX file") from error
    if not proto.graph.output or not proto.opset_import:
        raise manifest.damaged(path, "it is truncated, or is not an ONNX file")
    model = ir.from_proto(proto)
    assert isinstance(model, ir.Model)
    for value in weights(model):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = _locate(value.const_value, path)
    for node in model.graph.all_nodes():
        for attribute in node.attributes.values():
            if isinstance(attribute.value, ir.ExternalTensor):
                data = _locate(attribute.value, path)
                node.attributes[attribute.name] = ir.AttrTensor(attribute.name, ir.tensor(array(data).copy()))
    return model


def load_core(folder: Path) -> ir.Model:
    """The core graph, joined by name to the weights of model.onnx."""
    core = load(folder / manifest.CORE)
    stored = load(folder / manifest.MODEL).graph.initializers
    for value in list(core.graph.inputs):
        if (name := str(value.name)).startswith(("input_ids", "position_ids", "attention_mask", "past_key_values.")):
            continue
        if name not in stored or stored[name].shape != value.shape:
            raise manifest.damaged(folder / manifest.MODEL, f"its weight {name} is gone or reshaped")
        core.graph.inputs.remove(value)
        value.const_value = stored[name].const_value
        core.graph.register_initializer(value)
    return core


def save_core(core: ir.Model, public: ir.Model, path: Path) -> None:
    """Write `core` without the weights that `public` holds. This takes `core` apart."""
    for name in list(core.graph.initializers):
        if name in public.graph.initializers:
            value = core.graph.initializers.pop(name)
            data, value.const_value = value.const_value, None
            assert data is not None
            value.type, value.shape = ir.TensorType(data.dtype), ir.Shape(data.shape.numpy())
            if not value.is_graph_input():
                core.graph.inputs.append(value)
    save(core, path, single_file=True)


def save(model: ir.Model, path: Path, single_file: bool) -> None:
    """Write the graph, and its weights one at a time to `path`.data unless `single_file`."""
    values = [(value, data) for value in weights(model) if (data := value.const_value) is not None]
    if single_file and (size := sum(data.nbytes for _, data in values)) > _PROTOBUF_LIMIT:
        raise OnnxLossError(
            f"The weights take {size / 2**30:.1f} GB, and one ONNX file holds 2 GB. Leave out --single-file."
        )
    large = []
    for value, data in values:
        if single_file or data.nbytes < _INLINE_BYTES:
            value.const_value = _in_memory(data)
        else:
            large.append((value, data))
    if large:
        with open(f"{path}.data", "wb") as file:
            for value, data in large:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                value.const_value = _external(data, Path(file.name), file.tell())
                file.write(_raw(data).data)
    path.write_bytes(ir.to_proto(model).SerializeToString())


def embed(model: ir.Model) -> None:
    """Bring every weight into memory."""
    for value in weights(model):
        if value.const_value is not None:
            value.const_value = _in_memory(value.const_value)


def finish(model: ir.Model) -> ir.Model:
    """Order, prune and name a graph that has been edited."""
    # onnx-ir names values within each graph, but a subgraph's must differ from all the others' too.
    values = [value for node in model.graph.all_nodes() for value in node.outputs]
    taken = {value.name for value in values}
    fresh = (name for number in itertools.count() if (name := f"v{number}") not in taken)
    for value in values:
        if value.name is None:
            value.name = next(fresh)
    model.graph.sort()
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    domains = {node.domain for node in model.graph.all_nodes()}
    for domain in (CONTRIB, "onnxloss"):
        if domain in domains:
            model.opset_imports.setdefault(domain, 1)
        elif not model.functions:
            model.opset_imports.pop(domain, None)
    return model


def forget_shapes(graph: ir.Graph) -> None:
    """Leave them to ONNX Runtime, which would reuse buffers on the word of a stale one."""
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


def weights(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def array(data: ir.TensorProtocol | None) -> np.ndarray:
    """A weight's values. One on disk is mapped, and leaves memory with the array."""
    assert data is not None
    if isinstance(data, ir.ExternalTensor):
        return _raw(data).view(data.dtype.numpy()).reshape(data.shape.numpy())
    return data.numpy()


def lazy(dtype: ir.DataType, shape: Any, compute: Any) -> ir.TensorProtocol:
    """A weight that is computed as it is written, so that only one is in memory."""
    return ir.LazyTensor(lambda: ir.Tensor(np.ascontiguousarray(compute())), dtype, ir.Shape(shape))


def row_range(data: ir.TensorProtocol, start: int, stop: int) -> ir.TensorProtocol:
    """Rows of a matrix, over the same bytes."""
    if not isinstance(data, ir.ExternalTensor):
        return ir.Tensor(data.numpy()[start:stop])
    count, width = data.shape.numpy()
    offset = (data.offset or 0) + start * (data.nbytes // count)
    return _external(data, Path(data.path), offset, (min(stop, count) - start, width))


def _external(
    like: ir.TensorProtocol, file: Path, offset: int, shape: Sequence[int] | None = None
) -> ir.ExternalTensor:
    shape = like.shape.numpy() if shape is None else shape
    length = (int(np.prod(shape)) * like.dtype.bitwidth + 7) // 8
    return ir.ExternalTensor(
        file.name, offset, length, like.dtype, shape=ir.Shape(shape), name="", base_dir=file.parent
    )


def _locate(data: ir.ExternalTensor, graph: Path) -> ir.ExternalTensor:
    file = Path(os.path.normpath(graph.absolute().parent / data.location))
    real = file.resolve()
    # In the Hub's cache both files are links into one folder of blobs.
    homes = (graph.parent.resolve(), graph.resolve().parent)
    if os.path.isabs(data.location) or not any(real.is_relative_to(home) for home in homes):
        raise OnnxLossError(
            f"{graph} points to weights outside its folder ({data.location}), which is refused. "
            "Put the real file beside it."
        )
    if not real.is_file():
        raise OnnxLossError(f"{graph} is missing its external data {file}. Copy that file beside it.")
    if (data.offset or 0) + data.nbytes > real.stat().st_size:
        raise manifest.damaged(file, "it is truncated")
    return _external(data, real, data.offset or 0)


def _raw(data: ir.TensorProtocol) -> np.ndarray:
    if isinstance(data, ir.ExternalTensor):  # mapped by hand, because onnx-ir refuses hard links
        return np.memmap(data.path, np.uint8, "r", data.offset or 0, (data.nbytes,))
    if data.dtype.bitwidth < 8:
        return np.frombuffer(data.tobytes(), np.uint8)
    return np.ascontiguousarray(data.numpy(), data.dtype.numpy()).reshape(-1).view(np.uint8)


def _in_memory(data: ir.TensorProtocol) -> ir.TensorProtocol:
    raw = _raw(data).tobytes() if data.nbytes else b""
    return ir.serde.TensorProtoTensor(
        onnx.TensorProto(data_type=int(data.dtype), dims=data.shape.numpy(), raw_data=raw)
    )
