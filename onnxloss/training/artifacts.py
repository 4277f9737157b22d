"""The four files that ONNX Runtime's training API loads, and the choice of what they train."""

import contextlib
import dataclasses
import fnmatch
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxloss.errors import OnnxLossError, first_line, install_command
from onnxloss.graph import onnx_io, weights
from onnxloss.graph.public import trainable
from onnxloss.graph.public.trainable import AdamW
from onnxloss.options.exporting import ExportOptions
from onnxloss.progress import is_verbose
from onnxloss.runtime import installation
from onnxloss.scoring import tasks
from onnxloss.store.manifest import Manifest

TRAINING_FILE = "training_model.onnx"
EVALUATION_FILE = "eval_model.onnx"
OPTIMIZER_FILE = "optimizer_model.onnx"
FIRST_CHECKPOINT_FILE = "checkpoint"
_LARGEST_CHECKPOINT = 2**31 - 2**26  # bytes
_STANDARD_ERROR = 2  # its file descriptor


def require_runtime() -> None:
    if not any("training" in name for name in installation.wheels()):
        raise OnnxLossError(
            "Training needs onnxruntime-training, which replaces the ordinary runtime. In a new environment, "
            f"run: {install_command('train')}"
        )
    installation.runtime()


def choose_parameters(first_names: Mapping[str, str], patterns: Sequence[str]) -> list[str]:
    """`first_names` maps each PyTorch name to the first name of its tensor. No pattern chooses them all."""
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        matches = _matching_names(list(first_names), pattern)
        if not matches:
            raise OnnxLossError(
                f"--trainable {pattern!r} matches no parameter. Their names look like "
                f"{', '.join(list(first_names)[:4])}; * matches anything."
            )
        chosen.update(first_names[name] for name in matches)
    return sorted(chosen)


def _matching_names(names: list[str], pattern: str) -> list[str]:
    """A pattern is a whole name, has wildcards, or else is a part of some names."""
    if pattern in names:
        return [pattern]
    if not any(wildcard in pattern for wildcard in "*?["):
        pattern = f"*{pattern}*"
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def check_trainable(model_type: str, shapes: Mapping[str, Sequence[int]], chosen: Sequence[str]) -> None:
    """`shapes` has every parameter of the model."""
    stacked_experts = [name for name, shape in shapes.items() if "expert" in name and len(shape) == 3]
    if stacked_experts:
        raise OnnxLossError(
            f"This {model_type} model is a mixture of experts ({stacked_experts[0]}), and the graph has no gradients "
            "for those. Train a dense model."
        )
    checkpoint_bytes = 0
    for name, shape in shapes.items():
        copies = 3 if name in chosen else 1  # AdamW keeps two moments beside each parameter that it trains
        checkpoint_bytes += 4 * math.prod(shape) * copies
    if checkpoint_bytes > _LARGEST_CHECKPOINT:
        raise OnnxLossError(
            f"Weights and optimizer state would take {checkpoint_bytes / 2**30:.1f} GB, and a checkpoint holds 2 GB. "
            "Train fewer parameters with --trainable, or a smaller model."
        )


def write(folder: Path, manifest: Manifest, chosen: Sequence[str], optimizer: AdamW, accumulating: bool) -> list[str]:
    """Add the files to an exported folder, and return the parameters that they train.

    graph/public/trainable.py explains `accumulating`.
    """
    from onnxruntime.training.artifacts import generate_artifacts

    plain = dataclasses.replace(manifest, options=ExportOptions())
    model = tasks.named(manifest.model.task).build_model_onnx(onnx_io.load_core(folder), plain, for_gradients=True)
    model = trainable.forward(model, accumulating)
    float_weights = [name for name, value in model.graph.initializers.items() if value.dtype == ir.DataType.FLOAT]
    trained = [name for name in chosen if name in float_weights]  # a vision tower, say, is not in the graph
    if not trained:
        raise OnnxLossError("None of the chosen parameters takes part in the loss. Choose others with --trainable.")
    frozen = [name for name in float_weights if name not in trained]
    weights.bring_into_memory(model)
    proto: Any = ir.to_proto(model)
    del model  # one copy of the weights is enough
    try:
        with _native_log_hidden(), contextlib.chdir(folder):  # it deletes any temp.onnx in the working folder
            generate_artifacts(proto, requires_grad=trained, frozen_params=frozen)
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise OnnxLossError(
            f"onnxruntime-training has no gradient for this {manifest.source.model_type} model: "
            f"{first_line(error)[-250:]}"
        ) from error
    onnx_io.save(trainable.optimizer(optimizer), folder / OPTIMIZER_FILE, single_file=True)
    return trained


@contextlib.contextmanager
def _native_log_hidden() -> Iterator[None]:
    """The gradient builder logs every pass to standard error from C++, whatever severity is set."""
    if is_verbose():
        yield
        return
    original = os.dup(_STANDARD_ERROR)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STANDARD_ERROR)
        yield
    finally:
        os.dup2(original, _STANDARD_ERROR)
        os.close(original)


def quantised_error() -> OnnxLossError:
    return OnnxLossError("Training needs floating-point weights. Give the model that this one was quantised from.")
