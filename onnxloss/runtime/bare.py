"""Feed model.onnx as a user would, whatever its form."""

from collections.abc import Mapping

import numpy as np

from onnxloss.runtime.session import Session

_PAST = "past_key_values"


def run(
    session: Session,
    ids: np.ndarray,
    mask: np.ndarray,
    labels: np.ndarray,
    earlier: Mapping[str, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """`mask` covers the past too, and `earlier` is the result of the call before."""
    integer = np.int32 if "int32" in session.inputs["input_ids"].type else np.int64
    positions = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -ids.shape[1] :]
    given = {"input_ids": ids, "attention_mask": mask, "labels": labels, "position_ids": positions}
    feeds = {name: value.astype(integer) for name, value in given.items()}
    for name, value in session.inputs.items():
        if name.startswith(_PAST):
            empty = np.zeros((len(ids), value.shape[1], 0, value.shape[3]), np.float32)
            feeds[name] = empty if earlier is None else earlier[name.replace(_PAST, "present")]
    return session.run(feeds)
