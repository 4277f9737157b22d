"""What a text gets from a model: which of the head's values it needs, and what is made of those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import Reduction
from onnxloss.notices import Notice
from onnxloss.options.scoring import TOTALS, ScoreOptions
from onnxloss.runtime.question import DETAILS, LOSS, Question
from onnxloss.scoring.rows import measures, scores, word_boundary
from onnxloss.scoring.rows.answered import AnsweredText
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import ModelFacts

# By name. A type is one of Python's, or a list of one type, or a dict of the types of its fields.
FieldTypes = dict[str, Any]
TOTAL_TYPES: FieldTypes = {"nll": float, "tokens": int, "loss": float, "perplexity": float}
LABEL_COUNTS = "_labels"  # a figure that no row shows: for the summary, the fields of a `LabelCounts`


@dataclass
class LabelCounts:
    """Of one row of a classifier's, or of many."""

    tokens: int = 0
    labels: int = 0  # each has a loss
    loss: float = 0.0  # their sum
    judged: int = 0  # rows or words whose prediction is right or wrong
    right: int = 0

    def add(self, other: "LabelCounts") -> None:
        for name, count in vars(other).items():
            setattr(self, name, getattr(self, name) + count)

    @property
    def mean_loss(self) -> float | None:
        return self.loss / self.labels if self.labels else None

    @property
    def accuracy(self) -> float | None:
        return self.right / self.judged if self.judged else None


@dataclass(frozen=True, kw_only=True)
class Results:
    question: Callable[[Tokenizer, ScoreOptions], Question]
    result: Callable[[Tokenizer, AnsweredText, ScoreOptions, Sequence[Notice]], Any]  # that of `Model.score`
    # The fields that a row of a corpus gains, whatever else is asked for. The flag says whether it has labels.
    field_types: Callable[[ModelFacts, bool], FieldTypes]
    figures: Callable[[Tokenizer, AnsweredText], dict[str, Any]]
    ranked_by: str  # the field that filters go by, unless they are told another
    summary_lacks: tuple[str, ...]  # the fields of a run's summary that mean nothing here


def _question(tokenizer: Tokenizer, options: ScoreOptions) -> Question:
    """The cheapest one that gives all that is asked for."""
    facts = tokenizer.facts
    if options.top_k is None and not options.word_boundary:
        return DETAILS if options.rank or options.entropy or measures.need_moments(options) else LOSS
    if (options.top_k or 0) > facts.vocab_size:
        raise OnnxLossError(f"--top-k is past the model's vocabulary. Use {facts.vocab_size:,} or less.")
    if options.word_boundary:
        token_sets = word_boundary.token_sets(tokenizer, facts.eos_token_id)
        return Question(Reduction.EVERYTHING, options.top_k or 1, token_sets)
    return Question(Reduction.RANKED if options.rank else Reduction.DISTRIBUTION, options.top_k or 1)


def _totals(_: Tokenizer, text: AnsweredText) -> dict[str, Any]:
    total = scores.total(text.values)
    return {name: getattr(total, name) for name in TOTALS}


OF_LANGUAGE_MODELS = Results(
    question=_question,
    result=scores.to_score,
    field_types=lambda facts, has_labels: TOTAL_TYPES,
    figures=_totals,
    ranked_by="perplexity",
    summary_lacks=("labels", "loss", "accuracy"),
)
