"""A folder's body and head for one provider, built once and cached by content.

Importing the ONNX libraries takes longer than loading GPT-2, so cached graphs more than halve the time to
a first answer. The cache holds no weights, and losing it costs only that time.
"""

import contextlib
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from onnxloss import graph
from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import BodySignature, Lowering
from onnxloss.runtime import installation
from onnxloss.runtime.session import SerialisedGraph
from onnxloss.store import cache, staging
from onnxloss.store.manifest import CORE_FILE, MODEL_FILE, WEIGHTS_FILE, Manifest

if TYPE_CHECKING:
    import onnx_ir as ir

_SMALL_BYTES = 1024  # a smaller weight is serialised with its graph
_CHECKSUM_BYTES = 32


@dataclass(frozen=True)
class Lowered:
    body: SerialisedGraph
    heads: dict[str, SerialisedGraph]  # as in graph/lowering/split.py
    signature: BodySignature


@dataclass(frozen=True)
class _CacheEntry:
    """Stored as MessagePack, behind a checksum."""

    body: bytes
    heads: dict[str, bytes]
    signature: BodySignature


def lower(folder: Path, manifest: Manifest, lowering: Lowering) -> Lowered:
    path = _cache_path(folder, manifest, lowering)
    entry = None if path is None else _read_entry(path)
    if entry is not None:
        heads = {name: SerialisedGraph(content, folder, {}) for name, content in entry.heads.items()}
        return Lowered(SerialisedGraph(entry.body, folder, {}), heads, entry.signature)

    from onnxloss.graph import onnx_io
    from onnxloss.graph.lowering import split

    parts = split.split(onnx_io.load_core(folder), manifest, lowering)
    body = serialise(parts.body, folder)
    heads = {name: serialise(head, folder) for name, head in parts.heads.items()}
    graphs = [body, *heads.values()]
    weights_are_in_folder = all(not part.arrays and part.folder.resolve() == folder.resolve() for part in graphs)
    if path is not None and weights_are_in_folder:
        contents = {name: head.content for name, head in heads.items()}
        _write_entry(path, _CacheEntry(body.content, contents, parts.signature))
    return Lowered(body, heads, parts.signature)


def serialise(model: "ir.Model", folder: Path) -> SerialisedGraph:
    """Prepare a graph for ONNX Runtime without copying its weights into it. This uses up `model`."""
    import onnx_ir as ir

    from onnxloss.graph import weights

    if installation.is_old():  # it cannot be told which folder the weights are in
        for value in weights.initializers(model):
            value.const_value = ir.Tensor(np.array(weights.to_array(value.const_value)))
    weights_folder = _make_paths_relative(model) or folder
    arrays = _take_out_arrays(model)
    return SerialisedGraph(ir.to_proto(model).SerializeToString(), weights_folder, arrays)


def _make_paths_relative(model: "ir.Model") -> Path | None:
    """Name every weight on disk by its path from one folder, which is returned."""
    import onnx_ir as ir

    from onnxloss.graph import weights

    on_disk = {
        value: value.const_value
        for value in weights.initializers(model)
        if isinstance(value.const_value, ir.ExternalTensor)
    }
    if not on_disk:
        return None
    folder = Path(os.path.commonpath([data.base_dir for data in on_disk.values()]))
    for value, data in on_disk.items():
        location = os.path.relpath(data.path, folder)
        value.const_value = ir.ExternalTensor(location, data.offset, data.length, data.dtype, shape=data.shape, name="")
    return folder


def _take_out_arrays(model: "ir.Model") -> dict[str, np.ndarray]:
    """Replace each large weight that is in memory by a placeholder, which the session fills from the result."""
    import onnx_ir as ir

    arrays = {}
    for name, value in model.graph.initializers.items():
        data = value.const_value
        if data is None or isinstance(data, ir.ExternalTensor):
            continue
        if data.nbytes > _SMALL_BYTES and data.dtype.numpy().kind in "fiu":
            arrays[name] = data.numpy()
            shape = ir.Shape(data.shape.numpy())
            value.const_value = ir.ExternalTensor("memory", 0, data.nbytes, data.dtype, shape=shape, name="")
    return arrays


def _cache_path(folder: Path, manifest: Manifest, lowering: Lowering) -> Path | None:
    """The name is a digest of all that the graphs depend on, our own code included. None if they are not cached."""
    if manifest.options.single_file or (folder / WEIGHTS_FILE).is_symlink() or installation.is_old():
        return None
    settings = (manifest.options.precision, manifest.model.vocab_size, manifest.source.attached, manifest.capabilities)
    try:
        digest = hashlib.sha256(repr((settings, lowering, (folder / WEIGHTS_FILE).stat().st_size)).encode())
        for path in (folder / MODEL_FILE, folder / CORE_FILE, *_our_code()):
            digest.update(path.read_bytes())
    except OSError:  # loading the folder will say what is wrong with it
        return None
    return cache.root() / "lowered" / f"{digest.hexdigest()[:32]}.msgpack"


def _our_code() -> list[Path]:
    return sorted([*Path(graph.__file__).parent.rglob("*.py"), Path(__file__)])


def code_digest() -> str:
    """Changes with the code that lowers graphs."""
    return cache.digest(*(path.read_bytes() for path in _our_code()))


def _read_entry(path: Path) -> _CacheEntry | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(content).digest() != checksum:
        return None
    return msgspec.msgpack.decode(content, type=_CacheEntry)


def _write_entry(path: Path, entry: _CacheEntry) -> None:
    content = msgspec.msgpack.encode(entry)
    with contextlib.suppress(OnnxLossError), staging.staged_file(path) as staged:  # the cache may be read-only
        staged.write_bytes(hashlib.sha256(content).digest() + content)
