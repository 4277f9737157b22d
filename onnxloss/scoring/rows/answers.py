"""Run prepared texts. scoring/rows/scores.py shapes the results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss import progress
from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import Reduction
from onnxloss.options.scoring import ScoreOptions
from onnxloss.runtime.question import DETAILS, LOSS, Question
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.engine import Engine, RunBatches, joined
from onnxloss.scoring.request import Request, count_targets
from onnxloss.scoring.rows import measures, word_boundary
from onnxloss.scoring.rows.prepared import PreparedText
from onnxloss.scoring.text import row_notices
from onnxloss.scoring.text.row_notices import RowNotice
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.scoring.text.unread import Unread


@dataclass(frozen=True)
class AnsweredText:
    """A text, or a part of one, with the values for its targets."""

    text: str
    tokens: Tokens
    is_target: np.ndarray  # bool [tokens]
    values: TargetValues
    unread: Unread
    other_notices: list[RowNotice]
    has_markers: bool = False

    @property
    def notices(self) -> list[RowNotice]:
        return self.unread.notices + self.other_notices


def answer(
    engine: Engine,
    tokenizer: Tokenizer,
    texts: Sequence[PreparedText],
    options: ScoreOptions,
    advance: progress.Advance = progress.ignore,
    run_batches: RunBatches | None = None,
) -> list[AnsweredText]:
    """The values for each text's targets, joined over its windows. All the texts are batched together."""
    question = _question(engine, tokenizer, options)
    requests = [request for text in texts for request in _all_requests(text)]
    window_answers = iter(engine.answer(requests, question, advance, run_batches))

    def values_of(own: Sequence[Request]) -> TargetValues:
        return joined([next(window_answers) for _ in own] or [dict.fromkeys(question.outputs, np.zeros(0))])

    answered = []
    for text in texts:
        values = values_of(text.requests)
        if text.after_the_end is not None:
            set_log_probs = np.concatenate([values["set_log_probs"], next(window_answers)["set_log_probs"]])
            ids = text.tokens.ids[text.is_target]
            values = values | word_boundary.terms(tokenizer, ids, set_log_probs, bool(text.is_target[0]))
        if text.alone:
            values = values | {"loss_alone": values_of(text.alone)["loss"]}
        notices = text.other_notices + row_notices.counted(row_notices.CUT_CONTEXT, text.cut_tokens)
        answered.append(
            AnsweredText(text.text, text.tokens, text.is_target, values, text.unread, notices, text.has_markers)
        )
    return answered


def count_predictions(texts: Sequence[PreparedText]) -> int:
    """What `answer` reports as its progress."""
    return sum(count_targets(_all_requests(text)) for text in texts)


def _all_requests(text: PreparedText) -> list[Request]:
    return [*text.requests, *filter(None, [text.after_the_end]), *text.alone]


def _question(engine: Engine, tokenizer: Tokenizer, options: ScoreOptions) -> Question:
    """The cheapest one that gives all that is asked for."""
    facts = engine.facts
    if options.top_k is None and not options.word_boundary:
        return DETAILS if options.rank or options.entropy or measures.need_moments(options) else LOSS
    if (options.top_k or 0) > facts.vocab_size:
        raise OnnxLossError(f"--top-k is past the model's vocabulary. Use {facts.vocab_size:,} or less.")
    if options.word_boundary:
        token_sets = word_boundary.token_sets(tokenizer, facts.eos_token_id)
        return Question(Reduction.EVERYTHING, options.top_k or 1, token_sets)
    return Question(Reduction.RANKED if options.rank else Reduction.DISTRIBUTION, options.top_k or 1)
