"""PyTorch's answers to some cases, and the file that carries them to a machine without PyTorch."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from onnxloss.checks.cases import Case
from onnxloss.errors import OnnxLossError
from onnxloss.graph.names import IGNORE
from onnxloss.scoring.tensors import Tensors
from onnxloss.store import staging

FORMAT = 1
_KIND = "onnxloss reference"

RowLosses = Callable[[np.ndarray, np.ndarray, str | None], np.ndarray]  # ids, labels, a rounding to imitate


@dataclass(frozen=True)
class Reference:
    cases: list[Case]
    losses: list[np.ndarray]  # for each case, [batch, sequence]
    rounding: dict[str, float]  # for a precision, the most that rounding alone moved one of those losses
    fingerprint: str | None = None
    tokenised: dict[str, list[int]] = field(default_factory=dict)  # texts, and the reference's ids for them
    notes: list[str] = field(default_factory=list)


def answer(cases: Sequence[Case], row_losses: RowLosses, precisions: Iterable[str]) -> Reference:
    def losses(case: Case, rounding: str | None) -> np.ndarray:
        t = case.tensors
        labels = np.where(t.counted, t.labels, IGNORE)
        result = np.zeros(t.ids.shape)
        for row, real in enumerate(t.mask != 0):
            if t.counted[row].any():
                result[row, real] = row_losses(t.ids[row, real], labels[row, real], rounding)
        return result

    exact = [losses(case, None) for case in cases]
    if not all(np.isfinite(values).all() for values in exact):
        raise OnnxLossError("The model gives NaN or infinite losses in PyTorch itself. Check its weights.")
    rounding = {}
    for precision in precisions:
        moves = np.concatenate([(losses(c, precision) - x).ravel() for c, x in zip(cases, exact, strict=True)])
        rounding[precision] = float(np.abs(moves[np.isfinite(moves)]).max())
    return Reference(list(cases), exact, rounding)


def save(reference: Reference, path: Path) -> None:
    cases = [
        {
            "name": case.name,
            "natural": case.natural,
            "input_ids": case.tensors.ids.tolist(),
            "attention_mask": case.tensors.mask.tolist(),
            "labels": case.tensors.labels.tolist(),
            "token_loss": losses.tolist(),
        }
        for case, losses in zip(reference.cases, reference.losses, strict=True)
    ]
    rest = {name: getattr(reference, name) for name in ("rounding", "fingerprint", "tokenised", "notes")}
    staging.write_text(path, json.dumps({"kind": _KIND, "format_version": FORMAT, **rest, "cases": cases}))


def refuse_overwrite(path: Path) -> None:
    staging.refuse_overwrite(path, _KIND, "a reference file")


def load(path: Path) -> Reference:
    try:
        document = json.loads(path.read_bytes())
        if document["format_version"] > FORMAT:
            raise OnnxLossError(f"{path} was written by a newer onnxloss. Upgrade onnxloss.")
        cases, losses = [], []
        for case in document["cases"]:
            ids, mask, labels = np.array([case[n] for n in ("input_ids", "attention_mask", "labels")], np.int64)
            cases.append(Case(case["name"], Tensors(ids, mask, labels), case["natural"]))
            losses.append(np.array(case["token_loss"], np.float64).reshape(ids.shape))
        rounding = {name: float(document["rounding"][name]) for name in ("fp32", "fp16")}
        if not cases:
            raise ValueError("it has no cases")
        if not all(np.isfinite(values).all() for values in (*losses, np.array([*rounding.values()]))):
            raise ValueError("it holds a figure that is not finite")
        tokenised, notes = dict(document["tokenised"]), list(map(str, document["notes"]))
        return Reference(cases, losses, rounding, document["fingerprint"], tokenised, notes)
    except OSError as error:
        raise OnnxLossError(f"Cannot read {path}: {error.strerror}. Make it with --save-reference.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise OnnxLossError(
            f"{path} is not a whole reference file ({type(error).__name__}: {error}). "
            "Make it again with `onnxloss check --save-reference`."
        ) from error
