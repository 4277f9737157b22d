"""The JSON file that carries a reference to a machine without PyTorch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from onnxloss.checks.parity.reference import Reference, TiedRow
from onnxloss.errors import OnnxLossError
from onnxloss.scoring import tasks
from onnxloss.scoring.tasks.task import Case
from onnxloss.store import staging
from onnxloss.store.manifest import CAUSAL, FORMAT_VERSION, format_version

_KIND = "onnxloss reference"


@dataclass(frozen=True)
class _StoredCase:
    """Each matrix is [batch, sequence]. Some tasks' labels and losses have other columns than the ids."""

    name: str
    natural: bool
    input_ids: list[list[int]]
    attention_mask: list[list[int]]
    labels: list[list[int | float]]
    token_loss: list[list[float]]
    token_type_ids: list[list[int]] | None = None
    problem_type: str | None = None


@dataclass(frozen=True)
class _StoredReference:
    """The field names here and above are the file's keys. `Reference` gives their meaning."""

    rounding: dict[str, float]
    fingerprint: str | None
    tokenised: dict[str, list[int]]
    notes: list[str]
    cases: list[_StoredCase]
    tied_rows: list[TiedRow] = field(default_factory=list)
    task: str = CAUSAL
    tokenised_targets: dict[str, list[int]] = field(default_factory=dict)


def refuse_overwrite(path: Path) -> None:
    staging.refuse_overwrite(path, _KIND, "a reference file")


def save(reference: Reference, path: Path) -> None:
    cases = []
    for case, losses in zip(reference.cases, reference.losses, strict=True):
        matrices = (case.tensors.ids, case.tensors.mask, case.tensors.labels, losses, case.tensors.token_types)
        as_lists = [matrix.tolist() for matrix in matrices if matrix is not None]
        cases.append(_StoredCase(case.name, case.natural, *as_lists, problem_type=case.tensors.problem_type))  # type: ignore[misc]
    others = {name: value for name, value in vars(reference).items() if name not in ("cases", "losses")}
    stored = _StoredReference(cases=cases, **others)
    document = {"kind": _KIND, "format_version": format_version(reference.task), **msgspec.to_builtins(stored)}
    staging.write_text(path, json.dumps(document))


def load(path: Path, precisions: Sequence[str] = ("fp32", "fp16")) -> Reference:
    """The file must have measured the rounding of each of `precisions`."""
    try:
        document = json.loads(path.read_bytes())
        if document["format_version"] > FORMAT_VERSION:
            raise OnnxLossError(f"{path} was written by a newer onnxloss. Upgrade onnxloss.")
        return _to_reference(msgspec.convert(document, _StoredReference), precisions)
    except OSError as error:
        raise OnnxLossError(f"Cannot read {path}: {error.strerror}. Make it with --save-reference.") from error
    except (msgspec.ValidationError, ValueError, LookupError, TypeError, OverflowError) as error:
        raise OnnxLossError(
            f"{path} is not a whole reference file ({type(error).__name__}: {error}). "
            "Make it again with `onnxloss check --save-reference`."
        ) from error


def _to_reference(stored: _StoredReference, precisions: Sequence[str]) -> Reference:
    if not stored.cases:
        raise ValueError("it has no cases")
    task, cases, losses = tasks.named(stored.task), [], []
    for case in stored.cases:
        ids, mask = np.array([case.input_ids, case.attention_mask], np.int64)
        labels = task.tensors_type.as_labels(case.labels, ids, case.problem_type)
        types = None if case.token_type_ids is None else np.array(case.token_type_ids, np.int64).reshape(ids.shape)
        tensors = task.tensors_type(ids, mask, labels, token_types=types, problem_type=case.problem_type)
        cases.append(Case(case.name, tensors, case.natural))
        losses.append(np.array(case.token_loss, np.float64).reshape(labels.shape))
    rounding = {precision: stored.rounding[precision] for precision in precisions}
    for tied in stored.tied_rows:
        length = cases[tied.case].tensors.is_real[tied.row].sum()
        if len(tied.ties.moves) != length or not all(0 < position < length for position in tied.ties.positions):
            raise ValueError("its ties do not fit their row")
    moves = [tied.ties.moves for tied in stored.tied_rows]
    every_figure = np.concatenate([*losses, *moves, list(rounding.values())], axis=None)
    if not np.isfinite(every_figure).all():
        raise ValueError("it holds a figure that is not finite")
    others = {name: value for name, value in vars(stored).items() if name not in ("cases", "rounding")}
    return Reference(cases, losses, rounding, **others)
