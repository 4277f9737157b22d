"""What a collator gives for a masked model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import IGNORE
from onnxloss.scoring import tensors
from onnxloss.scoring.request import Request
from onnxloss.scoring.tasks.masked.requests import MaskedRow
from onnxloss.store.manifest import Manifest, ModelFacts


class MaskedTensors(tensors.PassedThrough):
    def requests(self, _: Manifest) -> list[Request]:
        requests: list[Request] = []
        for row, counted in enumerate(self.counted):
            types = None if self.token_types is None else self.token_types[row]
            positions, targets = np.flatnonzero(counted), self.labels[row, counted]
            requests.append(
                MaskedRow(self.ids[row], positions, targets, attention_mask=self.mask[row], token_types=types)
            )
        return requests

    def text_around(self, row: int, column: int) -> tuple[np.ndarray, int]:
        return np.where(self.counted, self.labels, self.ids)[row], column


def read(batch: Mapping[str, Any], facts: ModelFacts) -> MaskedTensors:
    given = tensors.Given(batch)
    given.refuse_other_keys(
        ["input_ids", "attention_mask", "labels", *(["token_type_ids"] if facts.token_types else [])]
    )
    if "labels" not in given:
        raise OnnxLossError(
            "A masked model's loss needs labels: the true ids where input_ids are masked, and -100 elsewhere, as "
            "DataCollatorForLanguageModeling gives them. For a pseudo-log-likelihood, use `.score`."
        )
    everywhere, types = np.ones(given.ids.shape, bool), None
    if facts.token_types and "token_type_ids" in given:
        types = given.like_ids("token_type_ids", 0)
        rule = f"the model has {facts.token_types} token type(s), from 0"
        tensors.check_range("token_type_ids", types, everywhere, facts.token_types, rule)
    checked = MaskedTensors(given.ids, given.mask, given.like_ids("labels", IGNORE), token_types=types)
    tensors.check_vocabulary(checked, facts, everywhere)
    tensors.check_width("input_ids", given.ids, facts)
    return checked
