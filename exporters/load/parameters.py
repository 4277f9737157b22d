"""Move weights from ONNX back into a PyTorch model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers

from onnxloss.exporters import recipes
from onnxloss.exporters.load import inspection
from onnxloss.graph import onnx_io, weights
from onnxloss.graph.normalise import TRANSPOSED_SUFFIX
from onnxloss.graph.precision import fp32
from onnxloss.store.manifest import MODEL_FILE, Manifest


def assign(model: torch.nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Give parameters new storage, so that a live model which shares the old is not changed."""
    for name, parameter in model.named_parameters():
        if name in arrays:
            parameter.data = torch.from_numpy(np.array(arrays[name], np.float32, order="C"))


def rebuild(folder: Path, manifest: Manifest) -> torch.nn.Module | None:
    """The PyTorch model of an exported folder, or None unless that gives back the very weights of its source."""
    if manifest.options.precision != fp32.FORMAT.name or manifest.source.attached:
        return None
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        auto_class = recipes.BY_TASK[manifest.model.task].auto_class(config, False)
        model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except (ValueError, OSError):
        return None
    arrays = {}
    for name, value in onnx_io.load(folder / MODEL_FILE).graph.initializers.items():
        array = weights.to_array(value.const_value)
        arrays[name.removesuffix(TRANSPOSED_SUFFIX)] = array.T if name.endswith(TRANSPOSED_SUFFIX) else array
    assign(model, arrays)
    return model.eval() if inspection.fingerprint(model) == manifest.source.fingerprint else None


def save(model: Any, folder: Path) -> None:
    """Write model.safetensors, which `from_pretrained` loads."""
    if not isinstance(model, transformers.PreTrainedModel):
        safetensors.torch.save_model(model, str(folder / "model.safetensors"))
        return
    model.save_pretrained(folder)
