"""A callable for your own `ray.data.Dataset.map_batches`."""

from typing import Any

import numpy as np

from onnxloss import strict_json
from onnxloss.corpus.read import fields
from onnxloss.corpus.spec import NOTICES, TOTALS
from onnxloss.errors import OnnxLossError
from onnxloss.jobs.load import load
from onnxloss.scoring.text.row_notices import RowNotice
from onnxloss.store.manifest import CAUSAL


class Scorer:
    """Adds `nll`, `tokens`, `loss` and `perplexity` to each batch; a row with nothing to score gets NaN.

    A model that is not causal adds `task` too. `notices` holds the row's own as JSON text, or "" if it has none.

    Ray makes one for each actor, so each actor loads the model once. Other keywords go to `onnxloss.load`.
    """

    def __init__(
        self,
        model: Any,
        field: str = "text",
        context_field: str | None = None,
        bos: bool = False,
        masking: str | None = None,
        **options: Any,
    ) -> None:
        self._model = load(model, **{"threads": 1, **options})
        self._field, self._context_field, self._bos, self._masking = field, context_field, bos, masking

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name in filter(None, (self._field, self._context_field)):
            if name not in batch:
                raise OnnxLossError(f"There is no column {name!r}. The columns are: {', '.join(batch)}.")
        contexts = list(batch[self._context_field]) if self._context_field else None
        scores = self._model.score(list(batch[self._field]), contexts=contexts, bos=self._bos, masking=self._masking)
        figures = {}
        for name in TOTALS:
            dtype = np.int64 if name == "tokens" else np.float64  # which turns None into NaN
            figures[name] = np.array([getattr(score, name) for score in scores], dtype)
        if self._model.task != CAUSAL:
            figures["task"] = np.full(len(scores), self._model.task, object)
        own = [[notice for notice in score.notices if isinstance(notice, RowNotice)] for score in scores]
        figures[NOTICES] = np.array([strict_json.dumps(listed) if listed else "" for listed in own], object)
        return fields.merge(batch, figures)
