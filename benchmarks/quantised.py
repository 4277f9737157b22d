"""Our perplexity of a GGUF file beside llama-perplexity's, which also rounds activations. Writes the docs' table."""

import sys
import tempfile
from pathlib import Path

import onnxloss
from benchmarks.tables import markdown, publish
from support import data, llama_cpp

KINDS = {"gpt2": ("Q8_0", "Q4_K_M"), "HuggingFaceTB/SmolLM2-135M": ("Q8_0", "Q4_0")}
WINDOW, CHUNKS = 512, 8
OWN_KERNELS = ("-ub", 16)  # a build with BLAS gives it 32 tokens or more, with the weights unpacked
SAME_IN_F32 = 1e-3
MOST_BYTES = 1.6


def rows_for(name, scratch):
    """Each row of the table, with whether it keeps its limit."""
    plain, text = llama_cpp.from_the_hub(name, scratch), data.folder() / "wiki.test.raw"
    for kind in ("F32", *KINDS[name]):
        file = plain if kind == "F32" else llama_cpp.quantise(plain, kind)
        theirs, _ = llama_cpp.perplexity(file, text, WINDOW, "--chunks", CHUNKS, *OWN_KERNELS)
        model = onnxloss.load(onnxloss.export(file, scratch / kind))
        ours = model.perplexity(text.read_text("utf-8"), protocol="llama.cpp", window=WINDOW, max_windows=CHUNKS)
        gap, size = theirs / ours.perplexity - 1, (model.folder / "model.onnx.data").stat().st_size
        size /= model.manifest.parameter_count
        row = [name, kind, f"{ours.perplexity:.4f}", f"{theirs:.4f}", f"{gap:+z.3%}", f"{size:.2f}"]
        yield row, abs(gap) < SAME_IN_F32 if kind == "F32" else size <= MOST_BYTES


def main():
    if data.folder() is None:
        print(f"benchmarks.quantised: {data.MISSING}")
        return
    results = []
    for name in KINDS:
        with tempfile.TemporaryDirectory() as scratch:
            results += rows_for(name, Path(scratch))
    rows, kept = zip(*results, strict=True)
    header = ["Model", "File", "onnxloss", "llama-perplexity", "Gap", "Our folder's bytes for each parameter"]
    publish("gap", markdown(header, rows), "quantised.md")
    sys.exit(0 if all(kept) else 1)


if __name__ == "__main__":
    main()
