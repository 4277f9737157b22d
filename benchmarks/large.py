"""Export random Llamas that were saved in bf16, score a text with each, and write the docs' table.

The argument chooses the work: 1.1b; 8b; or 8b-compare, which sets the model beside its Q4_0 file from llama-quantize.
Those at 8B take 60 GB of disk. TMPDIR says where.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import safetensors.torch
import torch
import transformers

from benchmarks import timing
from benchmarks.tables import markdown, write_section
from support import llama_cpp, tiny

OURS = [sys.executable, "-m", "onnxloss"]
TEXT = "the cat sat on the mat and the dog ran in the park while it was raining " * 8
NAMES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads")
SHAPES = {"1.1b": (32_000, 2048, 5632, 22, 4), "8b": (128_256, 4096, 14_336, 32, 8)}  # TinyLlama's and Llama 3's
PRECISIONS = {"1.1b": ("int8", "fp16", "fp32"), "8b": ("int8",)}
MOST_GB = {"1.1b": 3.1, "8b": 24, "8b-compare": 24}


@dataclass
class Usage:
    seconds: float = 0
    held: int = 0  # bytes of RssAnon, which the system cannot drop
    resident: int = 0  # with the pages of mapped files, which it can
    disk: int = 0

    def cells(self):
        return [f"{self.seconds:,.0f}", *(f"{size / 1e9:.1f}" for size in (self.held, self.resident, self.disk))]


def save(folder, shape):
    """A weight at a time, each in a shard of its own, so that the model is never in memory."""
    config = transformers.LlamaConfig(**dict(zip(NAMES, shape, strict=True)), dtype="bfloat16")
    config.max_position_embeddings, config.architectures = 8192, ["LlamaForCausalLM"]
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in transformers.LlamaForCausalLM(config).named_parameters()}
    config.save_pretrained(folder)
    tiny.tokenizer(add_bos=True).save_pretrained(folder)
    torch.manual_seed(0)
    files = {name: f"model-{number:05}.safetensors" for number, name in enumerate(shapes)}
    for name, size in shapes.items():
        weight = torch.empty(size).normal_(mean=float(len(size) == 1), std=0.5 * size[-1] ** -0.5)
        safetensors.torch.save_file({name: weight.bfloat16()}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def watch(command, scratch):
    """Run a command, and read its memory and the disk's every 20 ms."""
    usage, started, free = Usage(), time.perf_counter(), shutil.disk_usage(scratch).free
    process = psutil.Popen(list(map(str, command)))
    while process.poll() is None:
        memory = process.memory_info()
        usage.held = max(usage.held, memory.rss - memory.shared)
        usage.resident = max(usage.resident, memory.rss)
        usage.disk = max(usage.disk, free - shutil.disk_usage(scratch).free)
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    usage.seconds = time.perf_counter() - started
    return usage


def exports(source, scratch, size):
    usages, folder = {}, scratch / "onnx"
    for precision in PRECISIONS[size]:
        export = [*OURS, "export", source, "-o", folder, "--precision", precision]
        usages[f"`export --precision {precision}`"] = watch(export, scratch)
        if precision == "int8":
            usages["`perplexity` of a paragraph"] = watch([*OURS, "perplexity", folder, "--text", TEXT], scratch)
        shutil.rmtree(folder)
    return usages


def comparison(source, scratch):
    in_bf16 = llama_cpp.convert(source, scratch / "model.gguf", "BF16", pre="gpt-2")
    file, base, other = llama_cpp.quantise(in_bf16, "Q4_0"), scratch / "bf16", scratch / "q4"
    in_bf16.unlink()
    (scratch / "text.txt").write_text(TEXT * 5)
    commands = {
        "`export --precision bf16`": ["export", source, "-o", base, "--precision", "bf16"],
        "`export` of its Q4_0 file": ["export", file, "-o", other],
        "`compare` of the two, on two windows of 256 tokens": [
            *("compare", base, other, scratch / "text.txt", "--window", 256, "--stride", 256, "--max-windows", 2),
        ],
    }
    return {work: watch([*OURS, *command], scratch) for work, command in commands.items()}


def main():
    size = sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        save(source, SHAPES[size.removesuffix("-compare")])
        usages = (
            comparison(source, Path(scratch)) if size.endswith("-compare") else exports(source, Path(scratch), size)
        )
    header = ["Work", "Seconds", "Held, GB", "Whole peak, GB", "Disk, GB"]
    print(table := markdown(header, [[work, *usage.cells()] for work, usage in usages.items()]))
    write_section(
        "large-models.md", size, f"{timing.machine()}, {psutil.virtual_memory().total / 2**30:.0f} GiB.\n\n{table}"
    )
    sys.exit(0 if all(usage.held <= MOST_GB[size] * 1e9 for usage in usages.values()) else 1)


if __name__ == "__main__":
    main()
