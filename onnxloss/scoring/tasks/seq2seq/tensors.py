"""What a collator gives for an encoder-decoder model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import IGNORE
from onnxloss.scoring import tensors
from onnxloss.scoring.request import Request
from onnxloss.scoring.tasks.seq2seq.requests import Seq2SeqRequest
from onnxloss.store.manifest import Manifest, ModelFacts


class Seq2SeqTensors(tensors.PassedThrough):
    """`ids` and `mask` are the sources'. `labels` is [batch, target]."""

    @classmethod
    def as_labels(cls, stored: Sequence[Sequence[float]], ids: np.ndarray, problem_type: str | None) -> np.ndarray:
        return np.array(stored, np.int64).reshape(len(ids), -1)

    def requests(self, manifest: Manifest) -> list[Request]:
        """Padding on a source's right is left out, unless the model is one that sees it."""
        requests: list[Request] = []
        for ids, mask, labels in zip(self.ids, self.mask, self.labels, strict=True):
            real = np.flatnonzero(mask)
            fed = slice(None if manifest.capabilities.whole_rows or not len(real) else real[-1] + 1)
            requests.append(Seq2SeqRequest.of(ids[fed], labels, manifest.model, mask[fed]))
        return requests

    def text_around(self, row: int, column: int) -> tuple[np.ndarray, int]:
        counted = self.counted[row]
        return self.labels[row, counted], int(counted[:column].sum())


def read(batch: Mapping[str, Any], facts: ModelFacts) -> Seq2SeqTensors:
    given = tensors.Given(batch)
    if "labels" not in given:
        raise OnnxLossError(
            "An encoder-decoder model's loss needs labels. Pass tokenizer(sources, text_target=targets)."
        )
    labels, _ = tensors.to_matrix("labels", given.values["labels"], IGNORE)
    if len(labels) != len(given.ids) or not given.mask.any(axis=1).all():
        raise OnnxLossError(
            f"labels has {len(labels)} row(s), and input_ids {given.mask.any(axis=1).sum()} that hold a token. "
            "Give each target one source."
        )
    checked = Seq2SeqTensors(given.ids, given.mask, labels)
    tensors.check_vocabulary(checked, facts, np.ones(given.ids.shape, bool))
    tensors.check_width("input_ids", given.ids, facts)
    tensors.check_width("labels", labels, facts)
    if "decoder_input_ids" in given:
        _refuse_other_decoder_ids(given.values.pop("decoder_input_ids"), checked, facts)
    given.refuse_other_keys(["input_ids", "attention_mask", "labels"])
    return checked


def _refuse_other_decoder_ids(given: Any, batch: Seq2SeqTensors, facts: ModelFacts) -> None:
    """DataCollatorForSeq2Seq adds them if it has the model. They are then the ones that the labels give."""
    decoder_ids, _ = tensors.to_matrix("decoder_input_ids", given, facts.pad_token_id)
    ours = (Seq2SeqRequest.of(ids, labels, facts).ids for ids, labels in zip(batch.ids, batch.labels, strict=True))
    if decoder_ids.shape != batch.labels.shape or any(
        not np.array_equal(theirs[: len(own)], own) for theirs, own in zip(decoder_ids, ours, strict=True)
    ):
        raise OnnxLossError(
            "The loss makes the decoder's ids by shifting the labels, and decoder_input_ids are other ones. Leave "
            "them out. To make the decoder read a token that is not scored, subtract its `token_loss`."
        )
