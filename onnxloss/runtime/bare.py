"""Run model.onnx in a bare session, as a user would, whatever its form."""

from collections.abc import Mapping

import numpy as np

from onnxloss.runtime.session import Session

_PAST_PREFIX = "past_key_values"


def run(
    session: Session,
    ids: np.ndarray,
    mask: np.ndarray,
    labels: np.ndarray,
    previous_outputs: Mapping[str, np.ndarray] | None = None,
    token_types: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """`ids` and `labels` are [batch, sequence], and `mask` is [batch, past + sequence].

    A graph with past state starts from the `previous_outputs` of the call before, or else from an empty past.
    """
    batch_size, length = ids.shape
    position_ids = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -length:]
    integers = {"input_ids": ids, "attention_mask": mask, "position_ids": position_ids}
    integers["token_type_ids"] = np.zeros_like(ids) if token_types is None else token_types
    dtype = np.int32 if "int32" in session.inputs["input_ids"].type else np.int64
    feeds = {name: values.astype(dtype) for name, values in integers.items()}
    declared = session.inputs["labels"]  # a classifier's may be floats, or one for each row
    feeds["labels"] = labels.astype(np.float32 if "float" in declared.type else dtype)
    feeds["labels"] = feeds["labels"][:, 0] if len(declared.shape) == 1 else feeds["labels"]
    for name, declared in session.inputs.items():
        if not name.startswith(_PAST_PREFIX):
            continue
        if previous_outputs is None:
            _, kv_heads, _, head_size = declared.shape
            feeds[name] = np.zeros((batch_size, kv_heads, 0, head_size), np.float32)
        else:
            feeds[name] = previous_outputs[name.replace(_PAST_PREFIX, "present")]
    return session.run(feeds)
