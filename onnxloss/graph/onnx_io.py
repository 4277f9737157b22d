"""Read and write ONNX files, leaving their weights on disk."""

import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxloss.errors import OnnxLossError
from onnxloss.graph import weights
from onnxloss.store.manifest import CORE_FILE, MODEL_FILE, damaged

_INLINE_BYTES = 1024  # smaller weights stay in the graph, since ONNX Runtime reads shapes and axes only from there
_ALIGNMENT = 64
_PROTOBUF_LIMIT = 2**31 - 2**24
# A stored core lists its weights as inputs. These are its true ones.
_CORE_INPUT_PREFIXES = (
    *("input_ids", "position_ids", "attention_mask", "past_key_values."),
    *("token_type_ids", "decoder_input_ids", "source_of_row"),
)


def load(path: Path) -> ir.Model:
    """Load a graph, and make sure that its weights are all there, inside its folder."""
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes())
    except FileNotFoundError:
        raise OnnxLossError(f"{path} is missing. Copy the whole folder, or export again.") from None
    except OSError as error:
        raise OnnxLossError(f"Cannot read {path}: {error.strerror}.") from error
    except DecodeError as error:
        raise damaged(path, "it is truncated, or is not an ONNX file") from error
    if not proto.graph.output or not proto.opset_import:
        raise damaged(path, "it is truncated, or is not an ONNX file")
    model = ir.from_proto(proto)
    assert isinstance(model, ir.Model)
    for value in weights.initializers(model):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = _locate(value.const_value, path)
    for node in model.graph.all_nodes():
        for attribute in node.attributes.values():
            if isinstance(attribute.value, ir.ExternalTensor):  # a Constant node whose value is on disk
                values = weights.to_array(_locate(attribute.value, path)).copy()
                node.attributes[attribute.name] = ir.AttrTensor(attribute.name, ir.tensor(values))
    return model


def weight_files(model: ir.Model) -> set[Path]:
    """Those that a loaded graph reads its weights from."""
    tensors = (value.const_value for value in weights.initializers(model))
    return {Path(data.path) for data in tensors if isinstance(data, ir.ExternalTensor)}


def save(model: ir.Model, path: Path, single_file: bool) -> None:
    """Write the graph, and its weights one at a time to `path`.data unless `single_file`."""
    stored = [(value, value.const_value) for value in weights.initializers(model) if value.const_value is not None]
    if single_file:
        refuse_if_too_large_for_one_file(sum(data.nbytes for _, data in stored))
    large = []
    for value, data in stored:
        if single_file or data.nbytes < _INLINE_BYTES:
            value.const_value = weights.in_memory(data)
        else:
            large.append((value, data))
    if large:
        data_path = Path(f"{path}.data")
        with data_path.open("wb") as file:
            for value, data in large:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                value.const_value = weights.on_disk(data, data_path, file.tell())
                file.write(weights.to_bytes(data).data)
    path.write_bytes(ir.to_proto(model).SerializeToString())


def refuse_if_too_large_for_one_file(weight_bytes: int) -> None:
    if weight_bytes > _PROTOBUF_LIMIT:
        raise OnnxLossError(
            f"The weights take {weight_bytes / 2**30:.1f} GB, and one ONNX file holds 2 GB. Leave out --single-file."
        )


def load_core(folder: Path) -> ir.Model:
    """A folder's core, joined by name to the weights of its model.onnx."""
    core = load(folder / CORE_FILE)
    stored = load(folder / MODEL_FILE).graph.initializers
    for value in list(core.graph.inputs):
        name = str(value.name)
        if name.startswith(_CORE_INPUT_PREFIXES):
            continue
        if name not in stored or (stored[name].shape, stored[name].dtype) != (value.shape, value.dtype):
            raise damaged(folder / MODEL_FILE, f"its weight {name} is gone or reshaped, or has another type")
        core.graph.inputs.remove(value)
        value.const_value = stored[name].const_value
        core.graph.register_initializer(value)
    return core


def save_core(core: ir.Model, public: ir.Model, path: Path) -> None:
    """Write `core`, with an input in place of each weight that `public` holds too. This takes `core` apart."""
    for name in list(core.graph.initializers):
        if name not in public.graph.initializers:
            continue
        value = core.graph.initializers.pop(name)
        data = value.const_value
        assert data is not None
        value.const_value = None
        value.type = ir.TensorType(data.dtype)
        value.shape = ir.Shape(data.shape.numpy())
        if not value.is_graph_input():
            core.graph.inputs.append(value)
    save(core, path, single_file=True)


def _locate(data: ir.ExternalTensor, graph_path: Path) -> ir.ExternalTensor:
    """The same weight, by the real path of its file."""
    named = Path(os.path.normpath(graph_path.absolute().parent / data.location))
    real = named.resolve()
    # In the Hub's cache, the graph and its weights are both links into one folder of blobs.
    allowed_folders = (graph_path.parent.resolve(), graph_path.resolve().parent)
    if os.path.isabs(data.location) or not any(real.is_relative_to(folder) for folder in allowed_folders):
        raise OnnxLossError(
            f"{graph_path} points to weights outside its folder ({data.location}), which is refused. "
            "Put the real file beside it."
        )
    if not real.is_file():
        raise OnnxLossError(f"{graph_path} is missing its external data {named}. Copy that file beside it.")
    offset = data.offset or 0
    if offset + data.nbytes > real.stat().st_size:
        raise damaged(named, "it is truncated")
    return weights.on_disk(data, real, offset)
