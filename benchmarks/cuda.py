"""onnxloss against PyTorch on one GPU, both in fp16, on a random model with the shape of Llama 3.2 1B. No download.

Each contestant has a process of its own. Its memory is what the GPU lost between the start and the end, since both
libraries keep the most that they have needed. PyTorch gets its best case: texts sorted by length, and no attention
mask, so that it takes its flash kernel. The exit status is 1 unless onnxloss is both the fastest and the smallest.
"""

import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers

import onnxloss
from benchmarks import llama_1b
from benchmarks.tables import markdown
from onnxloss.options.models import RunOptions
from onnxloss.runtime import backends
from onnxloss.scoring.request import Request

DEVICE = "cuda"
LENGTHS = {
    "Long": [2048] * 128,
    "Mixed": np.clip(np.random.default_rng(0).lognormal(5, 1.2, 1000), 2, 2048).astype(int),
}
PYTORCH_BATCH_TOKENS = (2048, 8192, 16384)
ROUNDS = 3
COMPARED_TEXTS = 8
# In a text's summed loss, for each square root of its length. Unrelated hidden states would give about 1.
LOSS_TOLERANCE = 0.05


def ours(folder):
    engine = onnxloss.load(folder, DEVICE).engine

    def summed_loss(texts):
        answers = engine.stream(Request.next_tokens(ids) for ids in texts)
        return sum(float(losses.sum()) for _, losses in answers)

    return summed_loss


def pytorch(source, batch_tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float16).to(DEVICE)

    @torch.inference_mode()
    def summed_loss(texts):
        waiting, total = sorted(texts, key=len, reverse=True), 0
        while waiting:
            count = batch_tokens // len(waiting[0])
            group, waiting = waiting[:count], waiting[count:]
            labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, group)), True, -100).to(DEVICE)
            loss = model(labels.clamp(min=0), labels=labels, use_cache=False).loss
            total += loss.double() * sum(len(ids) - 1 for ids in group)
        return float(total)

    return summed_loss


def measure(lengths, make, *arguments):
    """Tokens a second, GiB, and the first texts' scaled losses. None if the GPU is too small for PyTorch's batch."""
    random = np.random.default_rng(0)
    texts = [random.integers(0, llama_1b.VOCABULARY, length) for length in lengths]
    targets = sum(len(ids) - 1 for ids in texts)
    free_before, _ = torch.cuda.mem_get_info()
    summed_loss, seconds = make(*arguments), []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        try:
            summed_loss(texts)
        except torch.OutOfMemoryError:
            return None
        seconds.append(time.perf_counter() - started)
    free_after, _ = torch.cuda.mem_get_info()
    losses = np.array([summed_loss([ids]) / len(ids) ** 0.5 for ids in texts[:COMPARED_TEXTS]])
    return targets / min(seconds), (free_before - free_after) / 2**30, losses


def in_own_process(function, *arguments, **keywords):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def main():
    backends.of(RunOptions(provider=DEVICE)).ensure_usable()
    rows, misses = [], []
    with tempfile.TemporaryDirectory() as scratch:
        source = llama_1b.save(Path(scratch, "source"))
        folder = in_own_process(onnxloss.export, source, Path(scratch, "fp16"), precision="fp16", provider=DEVICE)
        contestants = {"onnxloss": (ours, folder)}
        contestants |= {f"PyTorch, {size:,} tokens a batch": (pytorch, source, size) for size in PYTORCH_BATCH_TOKENS}
        for text, lengths in LENGTHS.items():
            results = {name: in_own_process(measure, lengths, *made) for name, made in contestants.items()}
            results = {name: result for name, result in results.items() if result is not None}
            rows += [[text, name, f"{r[0]:,.0f}", f"{r[1]:.2f}"] for name, r in results.items()]
            speed, memory, losses = results.pop("onnxloss")
            if not results:
                misses.append(f"{text}: PyTorch did not fit on this GPU, so nothing was compared")
            for name, (other_speed, other_memory, other_losses) in results.items():
                losing = {
                    "speed": speed <= other_speed,
                    "memory": memory >= other_memory,
                    "the loss": not np.allclose(losses, other_losses, rtol=0, atol=LOSS_TOLERANCE),
                }
                misses += [f"{text}: missed on {what}, against {name}" for what, lost in losing.items() if lost]
    print(torch.cuda.get_device_name())
    print(markdown(["Texts", "Contestant", "Tokens a second", "GiB"], rows))
    sys.exit("\n".join(misses) or 0)


if __name__ == "__main__":
    main()
