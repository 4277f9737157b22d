"""Race onnxloss against peers that each run at their best settings, and make a table of it."""

import functools
import itertools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks import timing
from benchmarks.tables import markdown

ROUNDS = int(os.environ.get("ROUNDS", 3))
OURS = "onnxloss"
SAME_ANSWER = 1e-3  # relative. llama.cpp keeps keys and values in 16 bits, even with F32 weights.


@dataclass(frozen=True)
class Contestant:
    name: str
    settings: str
    run: Callable[[], float]  # does the work, and gives its summed loss
    precision: str = "fp32"


def at_its_best(name, candidates, work, sample, batch_sizes, precision="fp32"):
    """`candidates` yields (settings, score), as in engines.py. The fastest on `sample` gets the `work`."""
    options = {}
    for (settings, score), size in itertools.product(candidates, batch_sizes):
        label = ", ".join(filter(None, [settings, f"batch {size}" if len(batch_sizes) > 1 else ""]))
        options[label] = functools.partial(score, batch_size=size)
    # The first turn pays for taking memory, so the better of two counts. A lone option takes one, to warm up.
    trials = {label: functools.partial(score, sample) for label, score in options.items()}
    tried = timing.race(trials, rounds=min(len(options), 2))
    best = min(tried, key=lambda label: min(tried[label].turns))
    return Contestant(name, best, functools.partial(options[best], work), precision)


def run(contestants, targets, take_turn=timing.timed):
    """Gives the table. All have one precision, and `targets` is how many tokens each scores."""
    raced = timing.race({contestant: contestant.run for contestant in contestants}, ROUNDS, take_turn)
    ours = next(result for contestant, result in raced.items() if contestant.name == OURS)
    rows = []
    for contestant, result in sorted(raced.items(), key=lambda item: item[1].seconds):
        if result.answer is None:
            rows.append([contestant.name, contestant.settings, "Killed, for want of memory", "", ""])
            continue
        if contestant.precision == "fp32" and not np.isclose(result.answer, ours.answer, rtol=SAME_ANSWER):
            raise SystemExit(f"{contestant.name} did other work: it gives {result.answer}, and {OURS} {ours.answer}")
        spread = f"{min(result.turns):.2f} to {max(result.turns):.2f}" if len(result.turns) > 1 else "one run"
        rows.append(
            [
                contestant.name,
                contestant.settings,
                f"{result.seconds:.2f} ({spread})",
                f"{result.seconds / ours.seconds:.2f}x",
                f"{math.exp(result.answer / targets):.2f}",
            ]
        )
    header = [f"Contestant, {contestants[0].precision}", "Settings", "Seconds", "Against onnxloss", "Perplexity"]
    return markdown(header, rows)
