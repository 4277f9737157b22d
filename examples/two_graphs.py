"""The stand-alone loss graph behind a logits model that stays untouched.

python two_graphs.py LOGITS_MODEL.onnx ID ID ...
"""

import sys
import tempfile

import numpy as np
from onnxruntime import InferenceSession

import onnxloss

model = InferenceSession(sys.argv[1])
with tempfile.TemporaryDirectory() as scratch:
    loss = InferenceSession(onnxloss.export_loss(f"{scratch}/loss.onnx"))  # or once: onnxloss export-loss

ids = np.array([sys.argv[2:]], np.int64)
known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
(logits,) = model.run(["logits"], {value.name: known[value.name] for value in model.get_inputs()})
print(loss.run(["loss"], {"logits": logits, "labels": ids})[0])
