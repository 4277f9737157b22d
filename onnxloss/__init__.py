"""Export language models to ONNX with their loss, score text, and prove parity with PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from onnxloss.errors import OnnxLossError, OnnxLossWarning
from onnxloss.version import VERSION as __version__

if TYPE_CHECKING:
    from onnxloss.jobs.check import check
    from onnxloss.jobs.compare import compare
    from onnxloss.jobs.export.attach import attach
    from onnxloss.jobs.export.export_loss import export_loss
    from onnxloss.jobs.export.exporting import export
    from onnxloss.jobs.load import load
    from onnxloss.jobs.score import score
    from onnxloss.jobs.train import find_lr, train
    from onnxloss.scoring.model import Model

__all__ = [
    "Model",
    "OnnxLossError",
    "OnnxLossWarning",
    "__version__",
    "attach",
    "check",
    "compare",
    "export",
    "export_loss",
    "find_lr",
    "load",
    "score",
    "train",
]

# Imported on first use, so that `--help` and scoring do not wait for the ONNX libraries.
_MODULES = {
    "Model": "scoring.model",
    "attach": "jobs.export.attach",
    "check": "jobs.check",
    "compare": "jobs.compare",
    "export": "jobs.export.exporting",
    "export_loss": "jobs.export.export_loss",
    "find_lr": "jobs.train",
    "load": "jobs.load",
    "score": "jobs.score",
    "train": "jobs.train",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("onnxloss.testing")
    if name not in _MODULES:
        raise AttributeError(f"module 'onnxloss' has no attribute {name!r}")
    return getattr(importlib.import_module(f"onnxloss.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
