"""Move weights from ONNX back into a PyTorch model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers

from onnxloss.exporters import source
from onnxloss.graph import files, tidy
from onnxloss.store.manifest import MODEL, Manifest


def parameter_names(model: torch.nn.Module) -> dict[str, str]:
    """Each parameter's name, mapped to the first name of the same tensor."""
    names = source.weight_names(model)
    return {name: names[name] for name, _ in model.named_parameters(remove_duplicate=False)}


def assign(model: torch.nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Give parameters new storage, so that a live model which shares the old is not changed."""
    for name, parameter in model.named_parameters():
        if name in arrays:
            parameter.data = torch.from_numpy(np.array(arrays[name], np.float32, order="C"))


def rebuild(folder: Path, record: Manifest) -> torch.nn.Module | None:
    """The PyTorch model of an exported folder, or None unless that gives back the very weights of its source."""
    if record.options.precision != "fp32" or record.source.attached:
        return None
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except (ValueError, OSError):
        return None
    arrays = {}
    for name, value in files.load(folder / MODEL).graph.initializers.items():
        flipped = name.endswith(tidy.TRANSPOSED)
        arrays[name.removesuffix(tidy.TRANSPOSED)] = (
            files.array(value.const_value).T if flipped else files.array(value.const_value)
        )
    assign(model, arrays)
    return model.eval() if source.fingerprint(model) == record.source.fingerprint else None


def save(model: Any, folder: Path) -> None:
    """As transformers loads it."""
    if not isinstance(model, transformers.PreTrainedModel):
        safetensors.torch.save_model(model, str(folder / "model.safetensors"))
        return
    model.save_pretrained(folder)
