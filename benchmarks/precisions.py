"""What int4 costs beside llama.cpp's Q4_0, and what bf16 saves beside fp32. Writes the docs' two tables.

python -m benchmarks.precisions [int4] [bf16]
"""

import functools
import sys
import tempfile
from pathlib import Path

import gguf
import torch
import transformers
from transformers.pytorch_utils import Conv1D

import onnxloss
from benchmarks import timing
from benchmarks.tables import markdown, publish, write_section
from support import data

SMOL = "HuggingFaceTB/SmolLM2-135M"
PAGE = "precisions.md"
WINDOWS = {"window": 1024, "stride": 1024, "max_windows": 8}
Q4_0, Q8_0 = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.Q8_0


@torch.no_grad()
def in_q4_0(name):
    """The model with the weights that `gguf` reads back from its own Q4_0, and how many bytes those take.

    llama-quantize gives the output projection more bits, and so does this.
    """
    model, size = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), 0
    head, left = model.get_output_embeddings(), {id(weight): weight for weight in model.parameters()}
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            kind, weight = Q8_0 if module is head else Q4_0, left.pop(id(module.weight))
            rows = weight.T if isinstance(module, Conv1D) else weight
            stored = gguf.quantize(rows.contiguous().numpy(), kind)
            rows.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
            size += stored.nbytes
    return model, size + sum(weight.nbytes for weight in left.values())


def int4(text):
    rows = []
    for name in (SMOL, "gpt2"):
        theirs, their_size = in_q4_0(name)
        ours = onnxloss.load(name, precision="int4")
        result = onnxloss.compare(name, ours, text, also=theirs, **WINDOWS)
        for title, own, size in zip(("int4", "Q4_0"), result.variants, (result.other_bytes, their_size), strict=True):
            kl, change = f"{own.kl_mean:.3f} ± {own.kl_mean_stderr:.3f}", f"{own.perplexity_ratio - 1:+.1%}"
            rows.append([name, title, f"{size / 1e6:.0f}", kl, change])
    print(table := markdown(["Model", "Format", "MB", "Mean KL", "Perplexity against fp32"], rows), flush=True)
    write_section(PAGE, "int4", table)


def bf16(text):
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "text.txt")).write_text(text[:40_000], encoding="utf-8")
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in WINDOWS.items()]
        commands = {
            name: [
                sys.executable,
                "-m",
                "onnxloss",
                "perplexity",
                onnxloss.load(SMOL, precision=name).folder,
                file,
                *flags,
            ]
            for name in ("fp32", "bf16", "int4")
        }
        runs = {name: functools.partial(timing.process, command) for name, command in commands.items()}
        results = timing.race(runs, rounds=3, take_turn=lambda run: run())
    rows = [[name, f"{own.seconds:.1f}", f"{own.answer:,.0f}"] for name, own in results.items()]
    publish("bf16", markdown(["Precision", "Seconds", "Peak memory, MB"], rows), PAGE)


def main(*parts):
    if data.folder() is None:
        print(f"benchmarks.precisions: {data.MISSING}")
        return
    text = (data.folder() / "wiki.test.joined.txt").read_text(encoding="utf-8")
    for part in parts or ("int4", "bf16"):
        {"int4": int4, "bf16": bf16}[part](text)


if __name__ == "__main__":
    main(*sys.argv[1:])
