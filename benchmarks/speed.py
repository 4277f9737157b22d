"""onnxloss beside its peers, in one run. Writes the docs' table for the model.

python -m benchmarks.speed MODEL [long choices pairs paragraphs]
"""

import json
import os
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import transformers

import onnxloss
from benchmarks import peers, timing
from benchmarks.tables import markdown, write_section
from onnxloss.scoring import batching
from onnxloss.scoring.request import Request
from onnxloss.scoring.windows import sliding
from support import data

ROUNDS = int(os.environ.get("ROUNDS", 3))
WINDOW, STRIDE, WINDOWS = 1024, 512, 4


def rows(work, seconds, answers, ours="onnxloss"):
    """A contestant that disagrees with us has done other work, and its time would mean nothing."""
    for name, answer in answers.items():
        if answer is not None and not np.isclose(
            answer, answers[ours], rtol=2e-2 if "int8" in name or "bf16" in name else 1e-4
        ):
            raise SystemExit(f"{name} gives {answer}, and {ours} {answers[ours]}")
    return [[work, name, f"{spent:.2f}", f"{spent / seconds[ours]:.2f}x"] for name, spent in seconds.items()]


def sgemm(repeats=10):
    """ONNX Runtime's own rate on one large product with a packed weight. Gives the function and its FLOPs."""
    text = (
        '<ir_version: 10, opset_import: ["": 18]> g (float[1024, 768] x) => (float[1024, 3072] y) { y = MatMul(x, w) }'
    )
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((768, 3072), np.float32), "w"))
    session, x = onnxruntime.InferenceSession(model.SerializeToString()), np.ones((1024, 768), np.float32)
    return (lambda: [session.run(None, {"x": x}) for _ in range(repeats)] and None, repeats * 2 * 1024 * 768 * 3072)


def needed_flops(name, requests):
    """Causal attention; and after the last layer's keys and values, only the scored positions."""
    config = transformers.AutoConfig.from_pretrained(name)
    width, layers = config.hidden_size, config.num_hidden_layers
    keys = (
        2
        * width
        * width
        * getattr(config, "num_key_value_heads", config.num_attention_heads)
        // config.num_attention_heads
    )
    mlp = 3 * width * config.intermediate_size if hasattr(config, "intermediate_size") else 8 * width * width
    rest, total = 2 * width * width + mlp, 0
    for request in requests:
        fed, scored = len(request.ids) - 1, request.target_count
        attended = ((layers - 1) * fed**2 + fed**2 - (fed - scored) ** 2) / 2
        total += 2 * (fed * (layers * keys + (layers - 1) * rest) + scored * (rest + width * config.vocab_size))
        total += 4 * width * attended
    return total


def long(name, model):
    text = (data.folder() / "wiki.test.joined.txt").read_text(encoding="utf-8")[:30_000]
    tokens = model.tokenizer.encode(text)
    text = text[: tokens.offsets[WINDOW + STRIDE * (WINDOWS - 1) - 1, 1]]
    requests = list(sliding(model.tokenizer.encode(text).ids, WINDOW, STRIDE))
    plain = [(request.ids, len(request.lead_in)) for request in requests]
    int8, stock = onnxloss.load(name, precision="int8").open(), peers.stock(name)
    fp32, bf16 = (peers.pytorch(name, dtype) for dtype in ("float32", "bfloat16"))
    product, flops = sgemm()
    contestants = {
        "onnxloss": lambda: model.perplexity(text, window=WINDOW, stride=STRIDE).nll,
        "sgemm": product,
        "stock export": lambda: peers.summed(stock, plain, 1),
        "onnxloss int8": lambda: int8.perplexity(text, window=WINDOW, stride=STRIDE).nll,
        "PyTorch fp32": lambda: peers.summed(fp32, plain, 1),
    }
    # Without bf16 instructions PyTorch takes minutes a window, so it gets a few tokens, scaled up.
    few = timing.race({"bf16": lambda: peers.summed(bf16, [(plain[0][0][:32], 1)], 1)}, rounds=2)[0]["bf16"]
    if few < 1:
        contestants["PyTorch bf16"] = lambda: peers.summed(bf16, plain, 1)
    seconds, answers = timing.race(contestants, ROUNDS + 1)
    if few >= 1:
        seconds["PyTorch bf16, scaled up from 32 tokens"] = few * WINDOWS * WINDOW / 32
    rate = flops / seconds.pop("sgemm")
    share = needed_flops(name, requests) / rate / seconds["onnxloss"]
    note = (
        f"Long text: sgemm runs at {rate / 1e9:.0f} GFLOP/s, and fp32 reaches {share:.0%} of that on the FLOPs that "
        f"the job needs. int8 is {seconds['stock export'] / seconds['onnxloss int8']:.2f}x the stock export."
    )
    return rows(f"Long text, {WINDOWS} windows", seconds, answers), note


def choices(name, model):
    pairs = [
        (row["query"] + "\nAnswer:", f" {choice}")
        for row in data.rows("arc_easy_test.jsonl", 100)
        for choice in row["choices"]
    ]
    encode = model.tokenizer.encode
    plain = [(encode(context + choice).ids, len(encode(context).ids)) for context, choice in pairs]
    stock, hf, ort = peers.stock(name), peers.harness("hf", name), peers.harness("onnxruntime", name)
    size = timing.best_batch(hf, pairs[:32], (4, 16, 32))
    contestants = {
        "onnxloss": lambda: -sum(result.logprob for result in model.loglikelihood(pairs)),
        "stock export, batch 16, sorted": lambda: peers.summed(stock, plain, 16),
        f"lm-eval hf, batch {size}": lambda: hf(pairs, size),
        "lm-eval onnxruntime": lambda: ort(pairs, 1),
    }
    return rows("100 ARC-Easy questions", *timing.race(contestants, ROUNDS)), None


def pairs(name, model):
    files = sorted((data.folder() / "blimp").glob("*.jsonl"))
    texts = [
        row[f"sentence_{kind}"]
        for file in files
        for row in data.rows(file, 200 // len(files))
        for kind in ("good", "bad")
    ]
    minicons = peers.minicons(name)
    size = timing.best_batch(minicons, texts[::4], (16, 50, 100))
    contestants = {
        "onnxloss": lambda: sum(score.nll for score in model.score(texts)),
        f"minicons, batch {size}, sorted": lambda: minicons(texts, size),
    }
    return rows("200 BLiMP pairs", *timing.race(contestants, ROUNDS)), None


def paragraphs(name, model):
    lines = (data.folder() / "wiki.test.raw").read_text(encoding="utf-8").split("\n")
    texts = [line for line in lines if line.strip()][:48]
    plain = [(model.tokenizer.encode(text).ids, 1) for text in texts]
    stock = peers.stock(name)
    contestants = {"onnxloss": lambda: sum(score.nll for score in model.score(texts))}
    size = timing.best_batch(lambda requests, size: peers.summed(stock, requests, size), plain, (1, 2, 4))
    contestants[f"stock export, batch {size}, sorted"] = lambda: peers.summed(stock, plain, size)
    batches = [
        planned.batch for planned in batching.plan([Request.next_tokens(ids) for ids, _ in plain], model.engine.layout)
    ]
    padding = sum(((b.depths == 0) & (b.input_ids == 0)).sum() for b in batches) / sum(
        b.input_ids.size for b in batches
    )
    note = f"Paragraphs: {sum(len(ids) for ids, _ in plain):,} tokens, with {padding:.1%} padding."
    return rows("48 WikiText paragraphs", *timing.race(contestants, ROUNDS)), note


def main(name, *chosen):
    if data.folder() is None:
        print(f"benchmarks.speed: {data.MISSING}")
        return
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    model, saved = onnxloss.load(name).open(), peers.WORK / Path(name).name / "speed.json"
    saved.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(saved.read_text()) if chosen and saved.exists() else {}
    for job in (long, choices, pairs, paragraphs):
        if not chosen or job.__name__ in chosen:
            results[job.__name__] = job(name, model)
            print(results[job.__name__], flush=True)
            saved.write_text(json.dumps(results))
    table = markdown(
        ["Work", "Contestant", "Seconds", "Against onnxloss fp32"],
        [row for part, _ in results.values() for row in part],
    )
    text = "\n\n".join([f"{timing.machine()}.", table, *(note for _, note in results.values() if note)])
    print(text)
    write_section("performance.md", Path(name).name, text)


if __name__ == "__main__":
    main(*sys.argv[1:])
