"""Peak memory of whole commands, at a chat model's vocabulary and context. Writes the docs' table.

It exits with 1 if a command passes its limit. It downloads gpt2, and needs no data set.
"""

import json
import sys

import onnx
import torch
import transformers

import onnxloss
from benchmarks import peers, timing
from benchmarks.tables import markdown, publish
from onnxloss.checks.parity.cases import PROSE
from support import tiny

VOCABULARY, CONTEXT = 151_936, 131_072
WORK = peers.WORK / "memory"
ONNXLOSS = [sys.executable, "-m", "onnxloss"]
ALL_THREE_IN_ONE_PROCESS = """
import sys, onnxloss
base, other, text = onnxloss.load(sys.argv[1]), onnxloss.load(sys.argv[2]), open(sys.argv[3]).read()
base.perplexity(text), base.score(text, rank=True), other.score(text, rank=True), onnxloss.compare(base, other, text)
"""
LOGPROBS = "import sys, onnxloss; onnxloss.load(sys.argv[1]).logprobs(list(range(4096)), top_k=100)"
PYTORCH = """
import sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = transformers.AutoTokenizer.from_pretrained(sys.argv[1])(open(sys.argv[2]).read(), return_tensors="pt").input_ids
model.requires_grad_(False)(ids[:, :2048], labels=ids[:, :2048], use_cache=False)
"""


def write_text(tokenizer, token_count):
    ids = tokenizer(" ".join(PROSE[:2]) * (token_count // 100), verbose=False).input_ids
    path = WORK / f"{token_count}.txt"
    path.write_text(tokenizer.decode(ids[:token_count]), encoding="utf-8")
    return path


def write_foreign_graphs(model, tokenizer):
    """Two files from `torch.onnx.export`. The second makes its logits inside an If, as optimum's merged files do."""

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids):
            return self.model(input_ids, use_cache=False).logits

    folder, dynamic = WORK / "foreign", torch.export.Dim.DYNAMIC
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": CONTEXT}))
    plain, branching = folder / "plain.onnx", folder / "branching.onnx"
    example = (torch.ones(2, 9, dtype=torch.int64),)
    shapes = [{0: dynamic, 1: dynamic}]
    torch.onnx.export(Logits().eval(), example, plain, dynamic_shapes=shapes, output_names=["logits"], verbose=False)

    proto = onnx.load(plain)
    product = proto.graph.node.pop()
    branches = {}
    for name in ("then_branch", "else_branch"):
        result = onnx.helper.make_tensor_value_info(f"{name}_logits", onnx.TensorProto.FLOAT, None)
        node = onnx.helper.make_node(product.op_type, product.input, [result.name])
        branches[name] = onnx.helper.make_graph([node], name, [], [result])
    proto.graph.input.append(onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    proto.graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], ["logits"], **branches))
    onnx.save(proto, branching)
    return [onnxloss.attach(file, WORK / file.stem) for file in (plain, branching)]


def commands():
    """Each is (model, work, command, its limit in MB or None)."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    model = tiny.model("llama", vocab_size=VOCABULARY, max_position_embeddings=CONTEXT)
    source = WORK / "source"
    model.save_pretrained(source)
    tokenizer.save_pretrained(source)
    wide = onnxloss.export(source, WORK / "wide")
    text = write_text(tokenizer, 4096)
    ranks = ["--unit", "file", "--rank", "--entropy"]

    yield "Wide", "PyTorch's own loss of one window, for scale", [sys.executable, "-c", PYTORCH, source, text], None
    yield "Wide", "`perplexity`", [*ONNXLOSS, "perplexity", wide, text], 800
    yield "Wide", "`score --rank --entropy`", [*ONNXLOSS, "score", wide, text, *ranks], 800
    words = ["--unit", "file", "--rows", "word", "--top-k", 10, "--word-boundary"]
    yield "Wide", "`score --rows word --top-k 10 --word-boundary`", [*ONNXLOSS, "score", wide, text, *words], 800
    (rows := WORK / "ids.jsonl").write_text(f"{list(range(VOCABULARY - 4096, VOCABULARY))}\n" * 10)
    arrays = ["--ids", "--arrays", "--top-k", 100, "-o", WORK / "arrays.parquet", "--overwrite"]
    yield (
        "Wide",
        "`score --ids --arrays --top-k 100`, ten rows, to Parquet",
        [*ONNXLOSS, "score", wide, rows, *arrays],
        800,
    )
    yield "Wide", "`.logprobs(top_k=100)`", [sys.executable, "-c", LOGPROBS, wide], 800
    yield "Wide", "`compare` with itself", [*ONNXLOSS, "compare", wide, wide, text], 800
    for window in (8192, 16_384, 32_768, 65_536):
        command = [*ONNXLOSS, "perplexity", wide, write_text(tokenizer, window), "--window", window]
        yield "Wide", f"`perplexity --window {window}`", command, 800 if window <= 32_768 else None
    yield "Wide", "`check`", [*ONNXLOSS, "check", wide], 2500

    window_of_logits = 2048 * VOCABULARY * 4 // 2**20
    plain, branching = write_foreign_graphs(model, tokenizer)
    for name, folder, logits in (
        ("Wide, attached", plain, 0),
        ("Wide, attached, logits in an If", branching, window_of_logits),
    ):
        yield name, "`score --rank --entropy`", [*ONNXLOSS, "score", folder, text, *ranks], 1500 + logits
        yield name, "`compare` with itself", [*ONNXLOSS, "compare", folder, folder, text], 1500 + 2 * logits

    fp32, int8 = (onnxloss.load("gpt2", precision=precision).folder for precision in ("fp32", "int8"))
    text = write_text(tokenizer, 2048)
    yield "gpt2", "`perplexity`", [*ONNXLOSS, "perplexity", fp32, text], None
    yield "gpt2", "`score --rank --entropy`", [*ONNXLOSS, "score", fp32, text, *ranks], 800
    yield "gpt2", "`compare` with its int8 form", [*ONNXLOSS, "compare", fp32, int8, text], 1200
    command = [sys.executable, "-c", ALL_THREE_IN_ONE_PROCESS, fp32, int8, text]
    yield "gpt2", "Loss, ranks and that comparison, in one process", command, 1200


def main():
    WORK.mkdir(parents=True, exist_ok=True)
    cells, within_limits = [], True
    for model, work, command, limit in commands():
        seconds, peak = timing.process(command)
        cells.append([model, work, f"{seconds:.1f}", f"{peak:,.0f}", "" if limit is None else f"{limit:,}"])
        within_limits &= limit is None or peak < limit
        print(cells[-1], flush=True)
    table = markdown(["Model", "Work", "Seconds", "Peak MB", "Limit"], cells)
    publish("memory", table)
    sys.exit(0 if within_limits else 1)


if __name__ == "__main__":
    main()
