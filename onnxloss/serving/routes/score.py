"""`Model.score`, whose requests wait in the server's queue."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from onnxloss import progress
from onnxloss.errors import OnnxLossError, check_count, reworded
from onnxloss.options.scoring import ScoreOptions
from onnxloss.runtime.question import LOSS, Question
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.engine import Engine, RunBatches, joined
from onnxloss.scoring.request import Request, count_targets
from onnxloss.serving import limits
from onnxloss.serving.errors import HttpError
from onnxloss.serving.routes import bodies, prompts
from onnxloss.serving.routes.replies import Lazy
from onnxloss.serving.service import Visit
from onnxloss.serving.work.queries import Query

_USUAL_WINDOW = 2048
_OBJECTS_OF_A_ROW = 8
_FIELDS_BY_FLAG = {"--context-field": "contexts", "--label-field": "labels"} | {
    f"--{name.replace('_', '-')}": name for name in bodies.Score.__struct_fields__
}


def score(visit: Visit, body: Any) -> Lazy:
    """A result for each text. The body has the keywords of Model.score."""
    service, keywords = visit.service, msgspec.structs.asdict(body)
    del keywords["model"]
    texts, contexts = keywords.pop("texts"), keywords.pop("contexts")
    with reworded(_in_our_words):
        options = ScoreOptions(**{field.name: keywords[field.name] for field in dataclasses.fields(ScoreOptions)})
        _refuse_if_too_large(visit, texts, contexts, options)
        model = service.model.through(_Queue(visit, options))
        try:
            results = model.score(texts, contexts=contexts, **keywords)
        except _TooWideError:  # the default window, which the server's own limit now replaces
            keywords["window"] = service.max_length
            results = model.score(texts, contexts=contexts, **keywords)
    return Lazy(results=iter(results))


class _TooWideError(Exception):
    pass


class _Queue(Engine):
    def __init__(self, visit: Visit, options: ScoreOptions) -> None:
        super().__init__(visit.service.model.engine.runner)
        self._visit, self._options = visit, options

    def answer(
        self,
        requests: Sequence[Request],
        question: Question = LOSS,
        advance: progress.Advance = progress.ignore,
        run_batches: RunBatches | None = None,
    ) -> list[TargetValues]:
        service, options = self._visit.service, self._options
        widest = max((len(ids) for request in requests for ids in request.fed()), default=0)
        if widest > service.max_length and options.window is None:
            raise _TooWideError
        if widest > service.max_length:
            raise prompts.too_long(service, f"a window has {widest}", "window", "Lower window")
        limits.refuse_past(limits.READ_TOKENS, sum(request.size for request in requests), "tokens in all its windows")
        queries_by_request, row_count = [], 0
        for request in requests:
            queries_by_request.append([Query(part, question) for part in request.parts() if part.target_count])
            row_count += len(queries_by_request[-1])
            limits.refuse_past(limits.ROWS, row_count, "windows, or tokens of a masked model")
        self._hold_room(requests, row_count)
        self._visit.answer([query for queries in queries_by_request for query in queries])
        nothing = [dict.fromkeys(question.outputs, np.zeros(0, np.float32))]
        return [joined([query.values for query in queries] or nothing) for queries in queries_by_request]

    def _hold_room(self, requests: Sequence[Request], row_count: int) -> None:
        options, target_count = self._options, count_targets(requests)
        # Arrays have a place for the tokens that are not scored, too.
        token_count = sum(len(request.ids) for request in requests) if options.chat or options.ids else target_count
        log_probs = token_count * (1 + (options.top_k or 0))
        objects = log_probs * (options.lists_tokens or options.lists_words)
        objects += target_count * len(self.facts.labels)  # a classifier's probabilities
        limits.refuse_past(
            limits.OBJECTS, objects, "tokens and alternatives in lists", "Set arrays, or send it in parts"
        )
        self._visit.hold_for_reply(log_probs, objects + row_count * _OBJECTS_OF_A_ROW)


def _refuse_if_too_large(visit: Visit, texts: Any, contexts: Any, options: ScoreOptions) -> None:
    """Before any window is made. With small strides, there would be very many."""
    check_count("window", options.window, least=2)
    check_count("stride", options.stride)
    limits.refuse_past(limits.ROWS, len(texts) if isinstance(texts, list) and not options.ids else 1, "texts")
    longest = visit.service.max_length
    window = options.window or (longest if options.ids or options.chat else min(longest, _USUAL_WINDOW))
    stride = options.stride or window // 2
    most = min(limits.TOKENS, limits.ROWS * stride, window + limits.TOKENS * 2 * stride // window)
    if limits.has_more_tokens(most, visit.tokenizer, [texts, contexts]):
        limits.refuse_past(most, most + 1, "tokens" if most == limits.TOKENS else "tokens at this window and stride")


def _in_our_words(error: OnnxLossError) -> HttpError:
    """Messages name flags, where a client has fields."""
    flags = [flag for flag in re.findall(r"--[a-z-]+", str(error)) if flag in _FIELDS_BY_FLAG]
    message = re.sub(r"--[a-z-]+", lambda flag: _FIELDS_BY_FLAG.get(flag[0], flag[0]), str(error))
    return HttpError(message, _FIELDS_BY_FLAG[flags[0]] if flags else None)
