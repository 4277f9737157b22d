"""The runner's graph for a folder, built once and cached by content.

Importing the ONNX libraries takes longer than loading GPT-2, so a cached graph more than halves the time to
a first answer. The cache holds no weights, and losing it costs only that time.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from onnxloss import graph
from onnxloss.errors import OnnxLossError
from onnxloss.graph.names import Want
from onnxloss.runtime import installation
from onnxloss.runtime.session import Graph
from onnxloss.store import cache, staging
from onnxloss.store.manifest import CORE, MODEL, WEIGHTS, Manifest

if TYPE_CHECKING:
    import onnx_ir as ir

_SMALL_BYTES = 1024
_DIGEST_BYTES = 32


def runner_graph(folder: Path, manifest: Manifest, provider: str, want: Want) -> Graph:
    entry = _cache_entry(folder, manifest, provider, want)
    if entry is not None:
        with contextlib.suppress(OSError):
            stored = entry.read_bytes()
            if hashlib.sha256(content := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                return Graph(content, folder, {})

    from onnxloss.graph import files, tuned

    result = serialise(tuned.build(files.load_core(folder), manifest, provider, want), folder)
    if entry is not None and not result.arrays and result.folder == folder.resolve():
        with contextlib.suppress(OnnxLossError), staging.staged_file(entry) as path:
            path.write_bytes(hashlib.sha256(result.content).digest() + result.content)
    return result


def serialise(model: "ir.Model", folder: Path) -> Graph:
    """Hand a graph to ONNX Runtime without copying its weights into it."""
    import onnx_ir as ir

    from onnxloss.graph import files

    if installation.is_old():
        for value in files.weights(model):
            value.const_value = ir.Tensor(np.array(files.array(value.const_value)))
    on_disk = [(v, data) for v in files.weights(model) if isinstance(data := v.const_value, ir.ExternalTensor)]
    base = Path(os.path.commonpath([data.base_dir for _, data in on_disk])) if on_disk else folder
    for value, data in on_disk:
        location = os.path.relpath(data.path, base)
        value.const_value = ir.ExternalTensor(location, data.offset, data.length, data.dtype, shape=data.shape, name="")
    arrays = {}
    for name, value in model.graph.initializers.items():
        held = value.const_value
        if held is None or isinstance(held, ir.ExternalTensor):
            continue
        if held.nbytes > _SMALL_BYTES and held.dtype.numpy().kind in "fiu":
            arrays[name] = held.numpy()
            shape = ir.Shape(held.shape.numpy())
            value.const_value = ir.ExternalTensor("memory", 0, held.nbytes, held.dtype, shape=shape, name="")
    return Graph(ir.to_proto(model).SerializeToString(), base, arrays)


def _cache_entry(folder: Path, manifest: Manifest, provider: str, want: Want) -> Path | None:
    """Everything that the graph depends on is in its name. None where that is not cheap to tell."""
    if manifest.options.single_file or (folder / WEIGHTS).is_symlink():
        return None
    facts = (manifest.options.precision, manifest.model.vocab_size, manifest.capabilities, provider, want.name)
    try:
        digest = hashlib.sha256(repr((facts, (folder / WEIGHTS).stat().st_size)).encode())
        for path in (folder / MODEL, folder / CORE, *sorted(Path(graph.__file__).parent.glob("*.py"))):
            digest.update(path.read_bytes())
    except OSError:
        return None
    return cache.root() / "lowered" / f"{digest.hexdigest()[:32]}.onnx"
