"""What `score` computes for each record, and the fields that it adds to the output."""

import dataclasses
from dataclasses import dataclass

from onnxloss.options.jobs import ScoreJob
from onnxloss.options.scoring import PROBABILITY_PREFIX, ScoreOptions
from onnxloss.scoring import tasks
from onnxloss.scoring.rows import arrays, scores
from onnxloss.scoring.rows.results import TOTAL_TYPES, FieldTypes, Results
from onnxloss.store.manifest import CAUSAL, ModelFacts

CHOICE_FIGURES = ("choice_nll", "choice_tokens", "best")
NOTICES = "notices"
LISTS = ("per_token", "per_word")


@dataclass(frozen=True)
class ScoreSpec:
    options: ScoreOptions
    keep_windows: bool = False  # for the HTML page; see `chunk_scoring.take_windows`
    has_choices: bool = False
    has_groups: bool = False
    rows: str | None = None  # "word" or "token": the output has a row for each of those
    task: str = CAUSAL
    totals: FieldTypes = dataclasses.field(default_factory=TOTAL_TYPES.copy)  # what each row gains, without choices

    @classmethod
    def of(cls, job: ScoreJob, facts: ModelFacts) -> "ScoreSpec":
        totals = tasks.named(facts.task).results.field_types(facts, job.label_field is not None)
        has_parts = bool(job.choice_fields), bool(job.group_fields)
        return cls(job.scoring, job.html is not None, *has_parts, job.rows, facts.task, totals)

    @property
    def numbers(self) -> list[str]:
        """The figures that rows can be kept by."""
        classes = self.totals["probabilities"] if isinstance(self.totals.get("probabilities"), dict) else ()
        totals = [name for name, kind in self.totals.items() if kind in (int, float)]
        return [*totals, *self.options.measures, *(f"{PROBABILITY_PREFIX}{name}" for name in classes)]

    @property
    def results(self) -> Results:
        return tasks.named(self.task).results

    @property
    def label(self) -> dict[str, str]:
        """What each row of the output gains, unless the model is causal, so that its figures are not mistaken."""
        return {} if self.task == CAUSAL else {"task": self.task}

    @property
    def lists(self) -> dict[str, list[str]]:
        """For each list that is asked for, the fields of its items. The dataclasses have more, which hold None."""
        options = self.options
        is_asked = {"rank": options.rank, "entropy": options.entropy, "top": options.top_k is not None}

        def names(item_type: type) -> list[str]:
            return [field.name for field in dataclasses.fields(item_type) if is_asked.get(field.name, True)]

        lists = {}
        if options.lists_tokens and self.rows != "word":
            lists["per_token"] = names(scores.TokenScore)
        if options.lists_words:
            lists["per_word"] = names(scores.WordScore)
        return lists

    @property
    def arrays(self) -> dict[str, arrays.Column]:
        return arrays.columns(self.options)

    @property
    def added_fields(self) -> list[str]:
        """Those of one row of the output."""
        if self.rows is not None:
            return ["row", "index", *self.lists[f"per_{self.rows}"], *self.label, NOTICES]
        figures = CHOICE_FIGURES if self.has_choices else self.totals
        return [*figures, *self.options.measures, *self.label, *self.arrays, *self.lists, NOTICES]
