"""CUDA libraries that compute nothing, on which the real onnxruntime-gpu runs without a GPU.

They show where nodes are placed, which kernels are launched, and how much memory is held. They never show a value or
a time. `make standin` builds them:

- standin.c is the device, and build.py compiles it for one onnxruntime-gpu.
- device.py reads its counters, from inside a process that runs on it.
- This file starts such processes.
"""

import os
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "build" / "standin"
IS_BUILT = (FOLDER / ".ready").exists()
MISSING = "needs the stand-in for CUDA (make standin, on x86-64 Linux with gcc)"
GENERATIONS = {"T4": 7, "A100": 8, "H100": 9}


def run(*arguments, gpu="A100", memory_mib=80 * 1024, with_cudnn=True, **environment):
    """Run Python with these arguments, with onnxruntime-gpu in place of the installed ONNX Runtime."""
    libraries = [FOLDER / "cuda", FOLDER / "cudnn"] if with_cudnn else [FOLDER / "cuda"]
    environment = {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "PYTHONPATH": os.pathsep.join(map(str, [FOLDER / "wheel", Path(__file__).parents[1]])),
        "STANDIN_GENERATION": str(GENERATIONS[gpu]),
        "STANDIN_MIB": str(memory_mib),
        **environment,
    }
    return subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)


def command(*arguments, **settings):
    return run("-m", "onnxloss", *arguments, **settings)
