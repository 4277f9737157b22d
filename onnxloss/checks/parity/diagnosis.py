"""Say where a failed case went wrong: the worst token in its text, and the first layer that diverges."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnxloss.checks.parity import cases
from onnxloss.checks.parity.judge import WorstToken
from onnxloss.graph import onnx_io
from onnxloss.graph.contract import LAYER_PREFIX
from onnxloss.options.models import RunOptions
from onnxloss.runtime import bare, lowered
from onnxloss.runtime.session import Session
from onnxloss.scoring.tasks.task import Case
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import MODEL_FILE, read_manifest

_TOKENS_AROUND = 8


def describe_worst_token(case: Case, worst: WorstToken, tokenizer: Tokenizer | None) -> str:
    def spell(ids: np.ndarray) -> str:
        return f" {' '.join(map(str, ids))} " if tokenizer is None else tokenizer.decode(ids)

    ids, index = case.tensors.text_around(worst.row, worst.column)
    before = spell(ids[max(index - _TOKENS_AROUND, 0) : index])
    token = spell(ids[index : index + 1])
    after = spell(ids[index + 1 : index + 1 + _TOKENS_AROUND])
    passage = f"{before}>>{token}<<{after}"
    return (
        f"Worst token: row {worst.row}, column {worst.column}, loss {worst.found:.6g} for PyTorch's "
        f"{worst.expected:.6g}, in {passage!r}"
    )


def find_diverging_layer(
    folder: Path, options: RunOptions, diverged: float, ids: np.ndarray, expected_layers: Sequence[np.ndarray]
) -> str:
    """`expected_layers` is PyTorch's hidden states after each layer, for the one row `ids`."""
    model = onnx_io.load(folder / MODEL_FILE)
    layers = [value for node in model.graph for value in node.outputs if str(value.name).startswith(LAYER_PREFIX)]
    if not layers or len(layers) != len(expected_layers):
        counts = f"The graph names {len(layers)} layers and PyTorch ran {len(expected_layers)}"
        return f"{counts}, so they were not compared."
    model.graph.outputs.extend(layers)
    row, labels = ids[None], cases.of_one_text(ids, read_manifest(folder).model).labels[:1]
    outputs = bare.run(Session(lowered.serialise(model, folder), options), row, np.ones_like(row), labels)
    for index, expected in enumerate(expected_layers):
        found = outputs[f"{LAYER_PREFIX}{index}"]
        if found.size != expected.size:
            return f"First layer that diverges: layer {index}, which has another width."
        error = _relative_error(found, expected)
        if not error <= diverged:  # NaN has diverged too
            return f"First layer that diverges: layer {index} (counting from 0), by {error:.1e} of its size."
    return "No layer of model.onnx diverges on that row alone: look at the head, the mask and the labels."


def _relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest, over the tokens, of |found - expected| / |expected|, where each is a token's vector."""
    width = expected.shape[-1]
    found, expected = found.reshape(-1, width), expected.reshape(-1, width)
    distances = np.linalg.norm(found - expected, axis=1)
    return float(np.max(distances / (np.linalg.norm(expected, axis=1) + 1e-30)))
