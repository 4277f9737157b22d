"""Timings swing from one minute to the next, so contestants take turns and each keeps its best."""

import math
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import onnxruntime


def race(contestants, rounds):
    """Each contestant is a function that returns its answer. Gives the best seconds and the answer of each."""
    seconds, answers = dict.fromkeys(contestants, math.inf), {}
    for number in range(rounds):
        for name, run in contestants.items():
            if number and seconds[name] > 20 and seconds[name] > 3 * min(seconds.values()):
                continue  # far behind and slow to run: a better turn would change little
            started = time.perf_counter()
            answers[name] = run()
            seconds[name] = min(seconds[name], time.perf_counter() - started)
    return seconds, answers


def best_batch(run, sample, sizes):
    """The batch size at which `run(sample, size)` is fastest."""
    run(sample[:2], 1)
    seconds, _ = race({size: lambda size=size: run(sample, size) for size in sizes}, rounds=1)
    return min(seconds, key=seconds.get)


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
