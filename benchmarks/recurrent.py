"""A random model with the widths of Qwen 3.5 0.8B, and a sixth of its layers and vocabulary. Writes the docs' table."""

import numpy as np
import torch
import transformers

import onnxloss
from benchmarks import contest, peers
from benchmarks.contest import OURS, Contestant
from benchmarks.tables import publish
from onnxloss.scoring.request import Request
from support import lowerings

SIZES = {
    "vocab_size": 41_000,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,  # three with linear attention, and one with ordinary attention
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
WINDOW, WINDOWS = 1024, 2


def main():
    source, folder = peers.WORK / "qwen3_5" / "source", peers.WORK / "qwen3_5" / "onnx"
    if not folder.exists():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model("qwen3_5_text", **SIZES)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(source)
        onnxloss.export(source, folder)
    windows = list(np.random.default_rng(0).integers(0, SIZES["vocab_size"], (WINDOWS, WINDOW)))
    requests = [Request.next_tokens(ids) for ids in windows]

    fused = onnxloss.load(folder).engine
    scanned = lowerings.engine(folder, fused.runner.backend.with_lowering(linear_attention=False))
    pytorch = peers.pytorch(source)

    def summed(engine):
        return sum(float(values["loss"].sum()) for values in engine.answer(requests))

    contestants = [
        Contestant(OURS, "defaults", lambda: summed(fused)),
        Contestant("onnxloss without the kernel", "a `Scan` over the tokens", lambda: summed(scanned)),
        Contestant("PyTorch", "", lambda: peers.summed_whole(pytorch, windows, 1)),
    ]
    for contestant in contestants:
        contestant.run()  # loads its weights
    table = contest.run(contestants, WINDOWS * (WINDOW - 1))
    publish("recurrent", table)


if __name__ == "__main__":
    main()
