"""The GPU memory that models of real sizes take on the stand-in for CUDA, which computes nothing."""

import json
import sys
import tempfile
from pathlib import Path

import onnxloss
import standin
from benchmarks import llama_1b
from benchmarks.tables import markdown, write_section
from support import lowerings, tiny

MODELS = {
    "2 layers, vocabulary 151,936": {"num_hidden_layers": 2, "vocab_size": 151_936},
    "16 layers, vocabulary 128,256": {},
}
COLUMNS = {"load": "Weights", "long": "Long text", "mixed": "Mixed lengths", "ranks": "Ranks and entropy"}


def peaks(folder):
    result = standin.run("-m", "standin.dry_run", folder, gpu="H100")
    if result.returncode:
        sys.exit(result.stderr)
    seen = json.loads(result.stdout)[folder.name]
    return [f"{seen[job]['peak_bytes'] / 2**30:.2f}" for job in COLUMNS]


def main():
    rows = []
    for name, changes in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            source = llama_1b.save(Path(scratch, "source"), **changes)
            fp32 = onnxloss.export(source, Path(scratch, "fp32"), tokenizer=tiny.tokenizer())
            fp16 = lowerings.in_fp16(fp32, Path(scratch, "fp16"))
            rows += [[name, folder.name, *peaks(folder)] for folder in (fp32, fp16)]
    table = markdown(["Model", "Precision", *COLUMNS.values()], rows)
    print(table)
    write_section("cuda.md", "memory", table)


if __name__ == "__main__":
    main()
