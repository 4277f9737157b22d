"""Keep the most natural half of a file's lines.    python filter_corpus.py MODEL FILE

For a corpus that does not fit in memory: onnxloss score MODEL FILE -o kept.jsonl --max-perplexity X
"""

import statistics
import sys
from pathlib import Path

import onnxloss

lines = Path(sys.argv[2]).read_text(encoding="utf-8").splitlines()
scores = onnxloss.load(sys.argv[1]).score(lines)
scored = [(score.perplexity, line) for score, line in zip(scores, lines, strict=True) if score.tokens]
limit = statistics.median(perplexity for perplexity, _ in scored)
print(*(line for perplexity, line in scored if perplexity <= limit), sep="\n")
