"""Fine-tune in onnxruntime-training (the train extra).    python fine_tune.py MODEL FILE OUTPUT"""

import sys
from pathlib import Path

import onnxloss

model, file, output = sys.argv[1:]
text = Path(file).read_text(encoding="utf-8")
rate = onnxloss.find_lr(model, text, block=32).suggested_lr
result = onnxloss.train(model, text, output, steps=20, lr=rate, block=32)
print(f"Held-out perplexity {result.held_out_before:.1f} -> {result.held_out_after:.1f}")
