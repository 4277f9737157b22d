"""Does the model prefer the grammatical sentence?    python minimal_pairs.py MODEL"""

import sys

import onnxloss

PAIRS = [
    ("The dogs near the gate bark.", "The dogs near the gate barks."),
    ("Maria hurt herself.", "Maria hurt itself."),
]

scores = onnxloss.load(sys.argv[1]).score([text for pair in PAIRS for text in pair], bos=True)
for (sentence, _), good, bad in zip(PAIRS, scores[::2], scores[1::2], strict=True):
    print(f"{bad.nll - good.nll:+.4f} nats in favour of: {sentence}")
