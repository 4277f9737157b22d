"""Can this quantised model ship?    python check_quantised.py BASE QUANTISED FILE"""

import sys
from pathlib import Path

import onnxloss

base, quantised, file = sys.argv[1:]
result = onnxloss.compare(base, quantised, Path(file), max_ppl_increase=1.5, max_kl=0.02)
print(f"{result.base_perplexity:.3f} -> {result.other_perplexity:.3f}, KL {result.kl_mean:.4f}")
sys.exit("\n".join(result.failures) or 0)
