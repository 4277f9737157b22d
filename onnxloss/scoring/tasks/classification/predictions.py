"""What a text gets from a classifier."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxloss.graph.contract import IGNORE
from onnxloss.notices import Notice
from onnxloss.options.scoring import ScoreOptions
from onnxloss.runtime.question import LOG_PROBS
from onnxloss.scoring.rows.answered import AnsweredText
from onnxloss.scoring.rows.results import LABEL_COUNTS, FieldTypes, LabelCounts, Results
from onnxloss.scoring.tasks.classification import problems
from onnxloss.scoring.tasks.classification.problems import ONE_LABEL, REGRESSION, SEVERAL_LABELS
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import ModelFacts


@dataclass(frozen=True)
class Classified:
    """The figures are None for a text with no token to read. A token classifier's first three have an item a word."""

    prediction: Any  # a name; for several labels, a list of names; for regression, a number or a list of them
    probabilities: Any  # by name. None for regression.
    logits: Any
    loss: float | None  # the mean over its labels, if it has any
    correct: bool | None  # of a token classifier, whether every labelled word is
    accuracy: float | None  # the share of its labelled words that are
    words: list[str] | None
    tokens: int  # those that were read
    task: str
    notices: list[Notice] = field(default_factory=list, compare=False)


def logits_of(text: AnsweredText, facts: ModelFacts) -> np.ndarray:
    return problems.logits_of(text.values) if len(text.values["loss"]) else np.zeros((0, facts.vocab_size))


def count(logits: np.ndarray, text: AnsweredText, facts: ModelFacts) -> LabelCounts:
    labels, problem = text.asked.labels, facts.problem_type
    if labels is None or not len(logits):
        return LabelCounts(text.asked.token_count)
    if problem == ONE_LABEL:
        logits, labels = (own[labels[:, 0] != IGNORE] for own in (logits, labels))
    loss = float(problems.losses(problem, logits, labels).sum())
    if problem == REGRESSION:
        return LabelCounts(text.asked.token_count, labels.size, loss)
    is_right = problems.decisions(problem, logits) == (labels if problem == ONE_LABEL else labels > 0.5)
    return LabelCounts(text.asked.token_count, labels.size, loss, len(labels), int(is_right.all(axis=1).sum()))


def for_each_unit(logits: np.ndarray, facts: ModelFacts) -> list[tuple[Any, Any, Any]]:
    """The prediction, the probabilities and the logits."""
    problem, names = facts.problem_type, facts.labels
    by_name = [dict(zip(names, own, strict=True)) for own in problems.probabilities(problem, logits).tolist()]
    return [
        (problems.prediction(problem, own, names), None if problem == REGRESSION else probabilities, own.tolist())
        for own, probabilities in zip(logits, by_name, strict=True)
    ]


def with_verdict(
    first_three: Sequence[Any], counts: LabelCounts, words: list[str] | None, task: str, notices: list[Notice]
) -> Classified:
    prediction, probabilities, logits = first_three
    correct = counts.right == counts.judged if counts.judged else None
    accuracy = None if words is None else counts.accuracy
    loss, tokens = counts.mean_loss, counts.tokens
    return Classified(prediction, probabilities, logits, loss, correct, accuracy, words, tokens, task, notices)


def results(result: Any, field_types: Any) -> Results:
    """For a task whose `result` gives a `Classified`."""

    def figures(tokenizer: Tokenizer, text: AnsweredText) -> dict[str, Any]:
        counts = count(logits_of(text, tokenizer.facts), text, tokenizer.facts)
        return vars(result(tokenizer, text, ScoreOptions(), [])) | {LABEL_COUNTS: vars(counts)}

    return Results(
        question=lambda tokenizer, options: LOG_PROBS,
        result=result,
        field_types=field_types,
        figures=figures,
        ranked_by="loss",
        summary_lacks=(
            "nll",
            "perplexity_quantiles",
            "highest_kept_perplexity",
            "unknown_tokens",
            "dropped_characters",
        ),
    )


def _result(tokenizer: Tokenizer, text: AnsweredText, _: ScoreOptions, of_the_call: Sequence[Notice]) -> Classified:
    facts = tokenizer.facts
    logits = logits_of(text, facts)
    (first_three,) = for_each_unit(logits, facts) or [(None, None, None)]
    return with_verdict(first_three, count(logits, text, facts), None, facts.task, [*text.notices, *of_the_call])


def _field_types(facts: ModelFacts, has_labels: bool) -> FieldTypes:
    if facts.problem_type == REGRESSION:
        return {"prediction": float if facts.vocab_size == 1 else [float]} | ({"loss": float} if has_labels else {})
    prediction = [str] if facts.problem_type == SEVERAL_LABELS else str
    of_labels = {"loss": float, "correct": bool} if has_labels else {}
    return {"prediction": prediction, "probabilities": dict.fromkeys(facts.labels, float)} | of_labels


RESULTS = results(_result, _field_types)
