"""An encoder-decoder's model.onnx, in which each row has a source of its own. Its core takes:

input_ids, attention_mask    [sources, sequence]
decoder_input_ids            [batch, target]
source_of_row                [batch]: which source each target belongs to
"""

import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxloss.graph.ops import FLOAT, INT64, Ops
from onnxloss.graph.public import model_onnx
from onnxloss.graph.public.loss import outside
from onnxloss.graph.public.pass_through import feed_ids_and_mask
from onnxloss.store.manifest import Manifest, ModelFacts


def _feed(op: Ops, core_inputs: Mapping[str, ir.Value], manifest: Manifest) -> ir.Value:
    ids, labels = feed_ids_and_mask(op, core_inputs, manifest, ["batch", "target"])
    core_inputs["source_of_row"].replace_all_uses_with(op.arange(op.sizes(ids, 0)))
    core_inputs["decoder_input_ids"].replace_all_uses_with(_decoder_ids(op, labels, manifest.model))
    return labels


def _decoder_ids(op: Ops, labels: ir.Value, facts: ModelFacts) -> ir.Value:
    """The labels, one column to the right. requests.py does the same in NumPy."""
    ids = op.Where(outside(op, labels, op.constant(facts.vocab_size)), facts.pad_token_id, labels)  # -100 too
    if facts.decoder_start_id is None:
        is_real = op.cast(op.Not(op.Equal(ids, facts.pad_token_id)), FLOAT)
        lengths = op.cast(op.reduce("ReduceSum", is_real, axis=1, keepdims=True), INT64)
        start = op.take_along_rows(ids, op.Max(op.Sub(lengths, 1), 0))
    else:
        start = op.full(op.join(op.sizes(ids, 0), [1]), np.int64(facts.decoder_start_id))
    return op.slice(op.Concat(start, ids, axis=1), 0, -1, axis=1)


build = functools.partial(model_onnx.build, feed=_feed, label_axis="target")
