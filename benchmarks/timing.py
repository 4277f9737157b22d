"""Timings swing from one minute to the next, so contestants take turns and each keeps its median."""

import os
import platform
import re
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime

SLOW_SECONDS = 30  # a contestant that takes this long, and 1.5 times the leader's time, gets no further turn


@dataclass
class Result:
    turns: list[float] = field(default_factory=list)  # seconds
    answer: object = None

    @property
    def seconds(self):
        return statistics.median(self.turns)


def timed(run):
    """The seconds that a function takes, and its answer."""
    started = time.perf_counter()
    answer = run()
    return time.perf_counter() - started, answer


def race(contestants, rounds, take_turn=timed):
    """Each contestant is a function. Gives a `Result` for each."""
    results = {name: Result() for name in contestants}
    for number in range(rounds):
        for name, run in contestants.items():
            result = results[name]
            if number and result.seconds > max(SLOW_SECONDS, 1.5 * min(other.seconds for other in results.values())):
                continue
            seconds, result.answer = take_turn(run)
            result.turns.append(seconds)
    return results


def process(command):
    """Seconds and peak resident megabytes of a command. It is started by a small process, since a child of this
    one would begin with this one's peak."""
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter(); "
        "subprocess.run(sys.argv[1:], check=True, stdout=2); "
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    )
    result = subprocess.run([sys.executable, "-c", script, *map(str, command)], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr[-2000:])
    return tuple(map(float, result.stdout.split()))


def machine():
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    vectors = ", ".join(flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16") if flag in info)
    processor = name[1] if name else platform.machine()
    return f"{processor} ({vectors}), {os.cpu_count()} cores, ONNX Runtime {onnxruntime.__version__}"
