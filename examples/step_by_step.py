"""Score a text a token at a time with past state, without onnxloss, and then in one call.

onnxloss export gpt2 -o gpt2-steps --with-past --no-shift --position-ids --int32
python step_by_step.py gpt2-steps "here is an example of gpt2 model"
"""

import sys

import numpy as np
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

folder, text = sys.argv[1:]
session = InferenceSession(f"{folder}/model.onnx")
ids = np.array([Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids], np.int32)
target_count = ids.shape[1] - 1

# Each past input is [batch, key heads, past length, head size], and starts with a length of 0.
empty_past = {
    value.name: np.zeros((1, value.shape[1], 0, value.shape[3]), np.float32)
    for value in session.get_inputs()
    if value.name.startswith("past_key_values.")
}
present_names = [name.replace("past_key_values.", "present.") for name in empty_past]


def run(start, stop, past):
    """Feed the tokens from `start` to `stop`. Returns the mean loss of the next token at each, and the new past."""
    feeds = {
        "input_ids": ids[:, start:stop],
        "labels": ids[:, start + 1 : stop + 1],  # with --no-shift, each column's label is the next token
        "position_ids": np.arange(start, stop, dtype=np.int32)[None],
        "attention_mask": np.ones((1, stop), np.int32),  # it covers the past too
    }
    loss, *present = session.run(["loss", *present_names], feeds | past)
    return float(loss), dict(zip(past, present, strict=True))


losses, past = [], empty_past
for step in range(target_count):
    loss, past = run(step, step + 1, past)
    losses.append(loss)

print(f"{np.mean(losses):.5f} step by step")
print(f"{run(0, target_count, empty_past)[0]:.5f} in one call")
