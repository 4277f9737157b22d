"""Compare classifiers by their predictions. A unit is a text, or for a token classifier a word."""

import copy
import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxloss import notices, progress
from onnxloss.checks.compare.comparison import Description, as_fields
from onnxloss.checks.pages import job_summary
from onnxloss.errors import OnnxLossError
from onnxloss.notices import Notice
from onnxloss.options.scoring import Limits, ScoreOptions
from onnxloss.scoring.model import Model
from onnxloss.scoring.rows import answers
from onnxloss.scoring.rows.examples import Example
from onnxloss.scoring.rows.results import LabelCounts
from onnxloss.scoring.tasks.classification import predictions, problems
from onnxloss.scoring.text.row_notices import RowCounts

_EXAMPLES_AT_A_TIME = 4096


@dataclass(frozen=True)
class Predictions:
    logits: np.ndarray  # [units, classes]
    units_by_row: list[int]
    counts: LabelCounts
    seconds: float


@dataclass(frozen=True, kw_only=True)
class ClassComparison:
    """As a `Comparison`, whose fields of the same names mean the same."""

    task: str
    rows: int
    predictions: int  # the units that were compared
    provider: str
    changed: float | None  # the share of them whose prediction changed. It and KL are None for regression.
    kl_mean: float | None
    kl_max: float | None
    logit_change_mean: float  # its size
    logit_change_max: float
    base_name: str
    other_name: str
    base_loss: float | None  # these four need labels
    other_loss: float | None
    base_accuracy: float | None
    other_accuracy: float | None
    base_rows_per_second: float
    other_rows_per_second: float
    base_format: str
    other_format: str
    base_precision: str
    other_precision: str
    base_bytes: int
    other_bytes: int
    base_bits_per_weight: float | None
    other_bits_per_weight: float | None
    max_kl: float | None
    max_changed: float | None
    passed: bool = True
    failures: list[str] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    variants: list["ClassComparison"] = field(default_factory=list)

    @property
    def notes(self) -> list[str]:
        return [notice.message for notice in self.notices]

    @property
    def method(self) -> str:
        return f"{self.predictions:,} predictions for {self.rows:,} rows; {self.provider}"

    @property
    def verdict(self) -> str:
        each = self.variants or [self]
        if failed := [own.other_name for own in each if not own.passed]:
            return f"FAILED: {', '.join(failed)} did not pass against {self.base_name}."
        names = ", ".join(own.other_name for own in each)
        if (self.max_kl, self.max_changed) == (None, None):
            return f"MEASURED: {names} against {self.base_name}, with no limit set."
        return f"PASSED: {names} stayed within the limits against {self.base_name}."

    def table(self) -> list[tuple[str, ...]]:
        others = [own._cells("other") | own._paired_cells() for own in self.variants or [self]]
        return [(name, *(column.get(name, "") for column in (self._cells("base"), *others))) for name in others[0]]

    def to_dict(self) -> dict[str, Any]:
        document = vars(self) | {"notes": self.notes, "notices": list(map(vars, self.notices))}
        return document | {"variants": [variant.to_dict() for variant in self.variants]}

    def to_markdown(self) -> str:
        return job_summary.to_markdown(self.verdict, self.table(), [*self.failures, *self.notes, self.method])

    def _cells(self, side: str) -> dict[str, str]:
        own = {name.removeprefix(f"{side}_"): value for name, value in vars(self).items() if name.startswith(side)}
        cells = {"": own["name"], "Format": own["format"]}
        cells |= {} if own["loss"] is None else {"Loss": f"{own['loss']:.4f}"}
        cells |= {} if own["accuracy"] is None else {"Accuracy": f"{own['accuracy']:.2%}"}
        return cells | {"Rows a second": f"{own['rows_per_second']:,.0f}", "Size": f"{own['bytes'] / 1e6:,.1f} MB"}

    def _paired_cells(self) -> dict[str, str]:
        cells = {"Logit change: mean, max": f"{self.logit_change_mean:.3g}, {self.logit_change_max:.3g}"}
        if self.changed is None:
            return cells
        return cells | {
            "KL mean, max": f"{self.kl_mean:.3g}, {self.kl_max:.3g}",
            "Predictions changed": f"{self.changed:.2%}",
        }


def refuse_unless_alike(base: Model, other: Model, name: str, limits: Limits) -> None:
    """Classes that are only numbered go with any others."""
    facts, other_facts = base.manifest.model, other.manifest.model
    is_named = not any(all(label.startswith("LABEL_") for label in own.labels) for own in (facts, other_facts))
    names, other_names = ([label.casefold() for label in own.labels] for own in (facts, other_facts))
    if (
        facts.problem_type != other_facts.problem_type
        or len(names) != len(other_names)
        or (is_named and names != other_names)
    ):
        raise OnnxLossError(
            f"The base has the classes {facts.labels!r:.100} for {facts.problem_type}, and {name} "
            f"{other_facts.labels!r:.100} for {other_facts.problem_type}. Give models with the same ones, in one order."
        )
    if facts.problem_type == problems.REGRESSION and (limits.max_kl, limits.max_changed) != (None, None):
        raise OnnxLossError("A regression has no probabilities and no classes. Leave out --max-kl and --max-changed.")


def predict(
    model: Model, examples: Sequence[Example], window: int | None, shows_bar: bool, classes_of: Model | None = None
) -> Predictions:
    """With `classes_of`, the labels go by that model's names."""
    facts = dataclasses.replace(model.manifest.model, labels=(classes_of or model).manifest.model.labels)
    tokenizer, options = copy.copy(model.tokenizer), ScoreOptions(window=window)
    tokenizer.facts = facts
    logits, counts, row_counts = [], LabelCounts(), RowCounts()
    with model.in_memory() as engine, progress.bar("Scoring rows", len(examples), shows_bar) as advance:
        started = time.perf_counter()
        for start in range(0, len(examples), _EXAMPLES_AT_A_TIME):
            items = [(None, example) for example in examples[start : start + _EXAMPLES_AT_A_TIME]]
            for text in answers.answer(engine, tokenizer, engine.task.prepare(tokenizer, items, options), options):
                logits.append(predictions.logits_of(text, facts))
                counts.add(predictions.count(logits[-1], text, facts))
                row_counts.add(text.notices)
            advance(len(items))
        seconds = time.perf_counter() - started
    row_counts.tell("row")
    if not any(map(len, logits)):
        raise OnnxLossError("Nothing to compare on: there are no rows, or all are empty. Check the input and --field.")
    return Predictions(np.concatenate(logits), list(map(len, logits)), counts, seconds)


def compare(
    base: Predictions, other: Predictions, described: tuple[Description, Description], model: Model, limits: Limits
) -> ClassComparison:
    if base.units_by_row != other.units_by_row:
        raise OnnxLossError(
            "The two tokenizers do not find the same words in some rows. Give each row as a list of words."
        )
    problem, changes = model.manifest.model.problem_type, np.abs(other.logits - base.logits)
    changed = kl = None
    if problem != problems.REGRESSION:
        before, after = (problems.log_probabilities(problem, own.logits) for own in (base, other))
        kl = (np.exp(before) * (before - after)).sum(axis=(1, 2)).clip(min=0)
        differs = problems.decisions(problem, base.logits) != problems.decisions(problem, other.logits)
        changed = float(differs.any(axis=1).mean())
    rows = len(base.units_by_row)
    of_each: dict[str, Any] = {}
    for side, own, description in zip(("base", "other"), (base, other), described, strict=True):
        of_each |= as_fields(side, description) | {f"{side}_rows_per_second": rows / own.seconds}
        of_each |= {f"{side}_loss": own.counts.mean_loss, f"{side}_accuracy": own.counts.accuracy}
    measured = ClassComparison(
        task=model.task,
        rows=rows,
        predictions=len(changes),
        provider=model.engine.runner.options.provider,
        changed=changed,
        kl_mean=None if kl is None else float(kl.mean()),
        kl_max=None if kl is None else float(kl.max()),
        logit_change_mean=float(changes.mean()),
        logit_change_max=float(changes.max()),
        max_kl=limits.max_kl,
        max_changed=limits.max_changed,
        notices=notices.so_far(),
        **of_each,
    )
    return _judged(measured)


def _judged(own: ClassComparison) -> ClassComparison:
    """Each test is written so that a figure of NaN fails it."""
    failures = []
    if own.max_kl is not None and own.kl_mean is not None and not own.kl_mean <= own.max_kl:
        failures.append(f"The mean KL divergence is {own.kl_mean:.3g}, past the limit of {own.max_kl:g}.")
    if own.max_changed is not None and own.changed is not None and not 100 * own.changed <= own.max_changed:
        failures.append(f"{own.changed:.3%} of the predictions changed, past the limit of {own.max_changed:g}%.")
    return dataclasses.replace(own, passed=not failures, failures=failures)
