"""A callable for your own `ray.data.Dataset.map_batches`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloss import strict_json
from onnxloss.corpus.read import fields
from onnxloss.corpus.spec import NOTICES
from onnxloss.errors import OnnxLossError
from onnxloss.jobs.load import load
from onnxloss.options.group import given
from onnxloss.options.reading import ReadOptions
from onnxloss.options.scoring import TOTALS, ScoreOptions
from onnxloss.scoring.text import id_fields
from onnxloss.scoring.text.row_notices import RowNotice
from onnxloss.store.manifest import CAUSAL


class Scorer:
    """Adds `nll`, `tokens`, `loss` and `perplexity` to each batch, and each `measure`;
    a row with nothing to score gets NaN.

    A model that is not causal adds `task` too. `notices` holds the row's own as JSON text, or "" if it has none.

    Ray makes one for each actor, so each actor loads the model once. Other keywords go to `onnxloss.load`.
    """

    def __init__(
        self,
        model: Any,
        field: str | None = None,
        context_field: str | None = None,
        bos: bool = False,
        masking: str | None = None,
        *,
        chat: bool = False,
        ids: bool = False,
        measure: str | Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        self._model = load(model, **{"threads": 1, **options})
        self._model.engine.task.refuse({"ray.Scorer": True}, "Use `score --ray`")
        self._field = ReadOptions(field=field, chat=chat, ids=ids).text_field
        self._context_field = context_field
        self._options = ScoreOptions(bos=bos, masking=masking, chat=chat, ids=ids, measure=measure)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name in filter(None, (self._field, self._context_field)):
            if name not in batch:
                raise OnnxLossError(f"There is no column {name!r}. The columns are: {', '.join(batch)}.")
        contexts = list(batch[self._context_field]) if self._context_field else None
        items = list(batch[self._field])
        if self._options.ids:  # with the row's labels and masks
            rows = [dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True)]
            items = [id_fields.Row.of(row).read(self._field, self._context_field) for row in rows]
            contexts = None
        scores = self._model.score(items, contexts=contexts, **given(self._options))
        figures = {}
        for name in (*TOTALS, *self._options.measures):
            dtype = np.int64 if name == "tokens" else np.float64  # which turns None into NaN
            figures[name] = np.array([getattr(score, name) for score in scores], dtype)
        if self._model.task != CAUSAL:
            figures["task"] = np.full(len(scores), self._model.task, object)
        own = [[notice for notice in score.notices if isinstance(notice, RowNotice)] for score in scores]
        figures[NOTICES] = np.array([strict_json.dumps(listed) if listed else "" for listed in own], object)
        return fields.merge(batch, figures)
