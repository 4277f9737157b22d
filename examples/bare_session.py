"""The loss from model.onnx, without onnxloss.    python bare_session.py FOLDER TEXT"""

import sys

import numpy as np
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

folder, text = sys.argv[1:]
ids = np.array([Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids], np.int64)
feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
print(InferenceSession(f"{folder}/model.onnx").run(["loss"], feeds)[0])
