"""Our version, and those of the libraries beside us."""

import contextlib

VERSION = "0.8.0"
RUNTIMES = (
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxruntime-training",
    "onnxruntime-training-cpu",
    "onnxruntime-directml",
    "onnxruntime-openvino",
)
_LIBRARIES = ("onnx", "onnx-ir", "onnxscript", "torch", "transformers", "tokenizers", "numpy")


def installed(*distributions: str) -> dict[str, str]:
    """The version of each of these that is installed."""
    from importlib import metadata

    found = {}
    for name in distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def library_versions() -> dict[str, str]:
    return {"onnxloss": VERSION, **installed(*RUNTIMES, *_LIBRARIES)}
