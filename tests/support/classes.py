"""What PyTorch says of a classifier."""

from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional


def labels_for(ids, mask, facts):
    """Of the kind and shape that transformers takes for this model."""
    classes = facts.vocab_size
    if facts.task == "token-classification":
        return np.where((mask == 1) & ((ids % 3 > 0) | (mask.cumsum(axis=1) == 1)), ids // 3 % classes, -100)
    if facts.problem_type == "single_label_classification":
        return np.where(np.arange(len(ids)) == 3, -100, ids[:, 0] % classes)
    labels = ((ids[:, :1] + np.arange(classes)) % 3 / 2).astype(np.float32)
    return labels[:, 0] if classes == 1 and facts.problem_type == "regression" else labels


def logits(model, **batch):
    with torch.no_grad():
        return model(**{name: torch.as_tensor(np.asarray(values)) for name, values in batch.items()}).logits.double()


def answers(model, batch, rows_alone=False):
    """The logits, each label's loss as [batch, any], and the mean. Alone, a row has no padding."""
    inputs = {name: values for name, values in batch.items() if name != "labels"}
    labels = torch.as_tensor(np.asarray(batch["labels"]))
    found = _of_rows_alone(model, inputs) if rows_alone else logits(model, **inputs)
    if not labels.is_floating_point():
        losses = functional.cross_entropy(found.flatten(0, -2), labels.flatten(), reduction="none")
        loss = losses.sum() / (labels != -100).sum()
    else:
        is_several = model.config.problem_type == "multi_label_classification"
        loss_of = functional.binary_cross_entropy_with_logits if is_several else functional.mse_loss
        losses = loss_of(found, labels.double().reshape(found.shape), reduction="none")
        loss = losses.mean()
    return SimpleNamespace(logits=found.numpy(), losses=losses.reshape(len(labels), -1).numpy(), loss=loss.item())


def _of_rows_alone(model, inputs):
    rows = []
    for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True):
        own = logits(model, input_ids=ids[None, mask == 1])[0]
        if own.ndim == 2:
            own = own.new_zeros(len(ids), own.shape[1]).index_copy(0, torch.as_tensor(np.flatnonzero(mask)), own)
        rows.append(own)
    return torch.stack(rows)
