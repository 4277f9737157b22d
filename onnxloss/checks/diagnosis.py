"""Say where a failed case went wrong: the worst token in its text, and the first layer that diverges."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnxloss.checks.cases import Case
from onnxloss.checks.parity import WorstToken
from onnxloss.graph.names import LAYER_PREFIX
from onnxloss.runtime import bare, lowered
from onnxloss.runtime.session import RunOptions, Session
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.store.manifest import MODEL

_AROUND = 8
_DIVERGED = {"fp32": 1e-4, "fp16": 1e-2, "int8": 0.1}  # relative error of a layer's hidden states


def worst_token(case: Case, worst: WorstToken, tokenizer: Tokenizer | None) -> str:
    real = case.tensors.mask[worst.row] != 0
    ids, at = case.tensors.ids[worst.row, real], int(real[: worst.column].sum())
    parts = (ids[max(at - _AROUND, 0) : at], ids[at : at + 1], ids[at + 1 : at + 1 + _AROUND])
    before, token, after = (f" {' '.join(map(str, p))} " if tokenizer is None else tokenizer.decode(p) for p in parts)
    return (
        f"Worst token: row {worst.row}, column {worst.column}, loss {worst.found:.6g} for PyTorch's "
        f"{worst.expected:.6g}, in {f'{before}>>{token}<<{after}'!r}"
    )


def first_layer(folder: Path, run: RunOptions, precision: str, ids: np.ndarray, expected: Sequence[np.ndarray]) -> str:
    """`expected` is PyTorch's hidden states after each layer, for the one row `ids`."""
    from onnxloss.graph import files

    model = files.load(folder / MODEL)
    layers = [value for node in model.graph for value in node.outputs if str(value.name).startswith(LAYER_PREFIX)]
    if not layers or len(layers) != len(expected):
        return f"The graph names {len(layers)} layers and PyTorch ran {len(expected)}, so they were not compared."
    model.graph.outputs.extend(layers)
    found = bare.run(Session(lowered.serialise(model, folder), run), ids[None], np.ones_like(ids)[None], ids[None])
    for index, theirs in enumerate(expected):
        ours = found[f"{LAYER_PREFIX}{index}"]
        if ours.size != theirs.size:
            return f"First layer that diverges: layer {index}, which has another width."
        ours, theirs = (x.reshape(-1, theirs.shape[-1]) for x in (ours, theirs))
        error = float(np.max(np.linalg.norm(ours - theirs, axis=1) / (np.linalg.norm(theirs, axis=1) + 1e-30)))
        if not error <= _DIVERGED[precision]:
            return f"First layer that diverges: layer {index} (counting from 0), by {error:.1e} of its size."
    return "No layer of model.onnx diverges on that row alone: look at the head, the mask and the labels."
