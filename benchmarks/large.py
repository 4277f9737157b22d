"""A random model of over 2 GB exports within 1.5x its weights plus 1 GB, moves, and matches PyTorch."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import onnxloss
from benchmarks import timing
from support import truth


def main():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 7, "num_attention_heads": 16}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()
    weights = sum(parameter.nbytes for parameter in model.parameters()) / 2**20
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(source := Path(scratch) / "source", max_shard_size="1GB")
        seconds, peak = timing.process([sys.executable, "-m", "onnxloss", "export", source, "-o", f"{scratch}/out"])
        moved = (Path(scratch) / "out").rename(Path(scratch) / "moved")
        ids = np.arange(5, 45)
        error = np.abs(onnxloss.load(moved).loss(ids).token_loss[0, 1:] - truth.losses(model, ids)).max()
    limit = 1.5 * weights + 1024
    print(f"Weights {weights:,.0f} MB; export {seconds:.0f} s, peak {peak:,.0f} of {limit:,.0f} MB; error {error:.1e}")
    sys.exit(0 if peak < limit and error < 1e-4 else 1)


if __name__ == "__main__":
    main()
