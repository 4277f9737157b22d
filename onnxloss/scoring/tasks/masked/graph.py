"""A masked model's model.onnx. Its core takes input_ids, attention_mask and perhaps token_type_ids, as that does."""

import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxloss.graph.ops import BATCH_SEQUENCE, Ops
from onnxloss.graph.public import model_onnx
from onnxloss.graph.public.pass_through import feed_ids_and_mask, integer_input, within
from onnxloss.store.manifest import Manifest


def _feed(op: Ops, core_inputs: Mapping[str, ir.Value], manifest: Manifest) -> ir.Value:
    ids, labels = feed_ids_and_mask(op, core_inputs, manifest, BATCH_SEQUENCE)
    if manifest.options.token_type_ids:
        token_types = integer_input(op, "token_type_ids", manifest.options, BATCH_SEQUENCE)
        token_types, labels = within(op, token_types, manifest.model.token_types, labels)
        core_inputs["token_type_ids"].replace_all_uses_with(token_types)
    elif "token_type_ids" in core_inputs:
        core_inputs["token_type_ids"].replace_all_uses_with(op.full(op.Shape(ids), np.int64(0)))
    return labels


build = functools.partial(model_onnx.build, feed=_feed, label_axis="sequence")
