"""Run prepared texts. scoring/rows/scores.py shapes the results."""

from collections.abc import Sequence

import numpy as np

from onnxloss import progress
from onnxloss.options.scoring import ScoreOptions
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.engine import Engine, RunBatches, joined
from onnxloss.scoring.request import Request, count_targets
from onnxloss.scoring.rows import word_boundary
from onnxloss.scoring.rows.answered import AnsweredText
from onnxloss.scoring.rows.prepared import PreparedText
from onnxloss.scoring.text import row_notices
from onnxloss.scoring.text.tokenizer import Tokenizer


def answer(
    engine: Engine,
    tokenizer: Tokenizer,
    texts: Sequence[PreparedText],
    options: ScoreOptions,
    advance: progress.Advance = progress.ignore,
    run_batches: RunBatches | None = None,
) -> list[AnsweredText]:
    """The values for each text's targets, joined over its windows. All the texts are batched together."""
    question = engine.task.results.question(tokenizer, options)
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
            AnsweredText(
                text.text, text.tokens, text.is_target, values, text.unread, notices, text.has_markers, text.asked
            )
        )
    return answered


def count_predictions(texts: Sequence[PreparedText]) -> int:
    """What `answer` reports as its progress."""
    return sum(count_targets(_all_requests(text)) for text in texts)


def _all_requests(text: PreparedText) -> list[Request]:
    return [*text.requests, *filter(None, [text.after_the_end]), *text.alone]
