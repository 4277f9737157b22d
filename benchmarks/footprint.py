"""Whole processes: peak memory, time to a first answer, and export. Writes the docs' table."""

import sys

from benchmarks import peers, timing
from benchmarks.tables import markdown, publish
from support import data

OURS = [sys.executable, "-m", "onnxloss"]
SENTENCE = "here is an example of gpt2 model"
TRANSFORMERS = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
batch = AutoTokenizer.from_pretrained("gpt2")({SENTENCE!r}, return_tensors="pt")
print(AutoModelForCausalLM.from_pretrained("gpt2")(**batch, labels=batch.input_ids).loss.item())
"""
STOCK = """
import sys, tokenizers
from benchmarks import peers
ids = tokenizers.Tokenizer.from_file(sys.argv[1]).encode(open(sys.argv[2]).read()).ids
windows = [(ids[start : start + 1024], 512 if start else 1) for start in range(0, len(ids) - 512, 512)]
print(peers.summed(peers.stock("gpt2"), windows, 1))
"""


def best_of_three(work, commands):
    """The contestants take turns."""
    turns = [{name: timing.process(command) for name, command in commands.items()} for _ in range(3)]
    return {(work, name): min(turn[name] for turn in turns) for name in commands}


def main():
    if data.folder() is None:
        print(f"benchmarks.footprint: {data.MISSING}")
        return
    work, results = peers.WORK / "gpt2", {}
    peers.stock_file("gpt2")
    exports = {
        "onnxloss": [*OURS, "export", "gpt2", "-o", work / "ours"],
        "optimum-cli": peers.optimum_command("gpt2", work / "optimum"),
    }
    results |= {("Export, self-check included", name): timing.process(command) for name, command in exports.items()}
    starts = {
        "onnxloss": [*OURS, "perplexity", work / "ours", "--text", SENTENCE],
        "transformers": [sys.executable, "-c", TRANSFORMERS],
    }
    results |= best_of_three("One sentence, from process start", starts)

    text = (data.folder() / "wiki.test.joined.txt").read_text(encoding="utf-8")
    (file := work / "9000.txt").write_text(text[:9000], encoding="utf-8")
    label, tokenizer = "Perplexity of 9,000 characters", work / "ours" / "tokenizer.json"
    results[label, "onnxloss"] = timing.process([*OURS, "perplexity", work / "ours", file])
    results[label, "stock export"] = timing.process([sys.executable, "-c", STOCK, tokenizer, file])

    cells = [[*key, f"{seconds:.1f}", f"{memory:,.0f}"] for key, (seconds, memory) in results.items()]
    publish("footprint", markdown(["Work", "Contestant", "Seconds", "Peak MB"], cells))


if __name__ == "__main__":
    main()
