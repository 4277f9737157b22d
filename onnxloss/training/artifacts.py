"""The four files that ONNX Runtime's training API loads."""

import contextlib
import fnmatch
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxloss.errors import OnnxLossError, first_line, install_command
from onnxloss.graph import files, training
from onnxloss.progress import is_verbose
from onnxloss.runtime import installation
from onnxloss.store.manifest import Manifest

TRAINING, EVALUATION, OPTIMIZER, CHECKPOINT = (
    "training_model.onnx",
    "eval_model.onnx",
    "optimizer_model.onnx",
    "checkpoint",
)
_CHECKPOINT_LIMIT = 2**31 - 2**26


def require_runtime() -> None:
    if not any("training" in name for name in installation.wheels()):
        raise OnnxLossError(
            "Training needs onnxruntime-training, which replaces the ordinary runtime. In a new environment, "
            f"run: {install_command('train')}"
        )
    installation.runtime()


@contextlib.contextmanager
def _native_log_hidden() -> Iterator[None]:
    """The gradient builder logs every pass to standard error, whatever severity is set."""
    if is_verbose():
        yield
        return
    kept = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def choose(parameters: Mapping[str, str], patterns: Sequence[str]) -> list[str]:
    """`parameters` maps each PyTorch name to the first name of its tensor. A pattern may also be part of a name."""
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        wildcard = pattern if any(mark in pattern for mark in "*?[") else f"*{pattern}*"
        exact = [pattern] if pattern in parameters else []
        if not (matched := exact or [name for name in parameters if fnmatch.fnmatchcase(name, wildcard)]):
            raise OnnxLossError(
                f"--trainable {pattern!r} matches no parameter. Their names look like "
                f"{', '.join(list(parameters)[:4])}; * matches anything."
            )
        chosen.update(parameters[name] for name in matched)
    return sorted(chosen)


def check_trainable(model_type: str, shapes: Mapping[str, Sequence[int]], trainable: Sequence[str]) -> None:
    if stacked := [name for name, shape in shapes.items() if "expert" in name and len(shape) == 3]:
        raise OnnxLossError(
            f"This {model_type} model is a mixture of experts ({stacked[0]}), and the graph has no gradients "
            "for those. Train a dense model."
        )
    size = sum(4 * math.prod(shape) * (3 if name in trainable else 1) for name, shape in shapes.items())
    if size > _CHECKPOINT_LIMIT:
        raise OnnxLossError(
            f"Weights and optimizer state would take {size / 2**30:.1f} GB, and a checkpoint holds 2 GB. "
            "Train fewer parameters with --trainable, or a smaller model."
        )


def write(
    source: Path, record: Manifest, folder: Path, trainable: Sequence[str], settings: training.AdamW, shared: bool
) -> list[str]:
    """Write the files for the exported `source` into `folder`. Returns the parameters that they train."""
    from onnxruntime.training import artifacts

    model = training.forward(files.load_core(source), record, shared)
    weights = model.graph.initializers
    trained = [name for name in trainable if name in weights]  # a vision tower, say, is not in the graph
    if not trained:
        raise OnnxLossError("None of the chosen parameters takes part in the loss. Choose others with --trainable.")
    frozen = [name for name, value in weights.items() if name not in trained and value.dtype == ir.DataType.FLOAT]
    files.embed(model)
    proto: Any = ir.to_proto(model)
    del model, weights
    try:
        with _native_log_hidden(), contextlib.chdir(folder):  # it deletes any temp.onnx in the working folder
            artifacts.generate_artifacts(proto, requires_grad=trained, frozen_params=frozen)
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise OnnxLossError(
            f"onnxruntime-training has no gradient for this {record.source.model_type} model: "
            f"{first_line(error)[-250:]}"
        ) from error
    files.save(training.optimizer(settings), folder / OPTIMIZER, single_file=True)
    return trained
