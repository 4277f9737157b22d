"""The kernels behind driver.c: for this processor under AddressSanitizer, and for the other kind under qemu."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from onnxloss.kernels import build
from onnxloss.runtime import kernel_library

MACHINES = {"avx512": "x86_64", "avx2": "x86_64", "neon": "aarch64"}
TYPES = {b"f": np.float32, b"l": np.int64, b"b": np.uint8}
OUTPUT_COUNTS = {"Round": 3, "Top": 2}
SANITIZERS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize=pointer-overflow", "-fno-sanitize-recover=all"]


class KernelError(Exception):
    pass


class Driver:
    """`run(name, *inputs)` gives the outputs. Lists of Python's numbers become int64 or float32."""

    Error = KernelError

    def __init__(self, command):
        self.command, self.process = command, None

    def __call__(self, name, *inputs):
        if self.process is None or self.process.poll() is not None:
            self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        parts = [name.encode().ljust(32, b"\0"), np.int64(len(inputs))]
        for given in inputs:
            array = np.asarray(given)
            array = array.astype(np.float32) if array.dtype == np.float64 else array
            parts += [np.int64(-1)] if given is None else [np.int64([array.ndim, *array.shape, array.nbytes]), array]
        self.process.stdin.write(b"".join(part if isinstance(part, bytes) else part.tobytes() for part in parts))
        self.process.stdin.flush()
        if error := self._block():
            raise KernelError(error.decode())
        blocks = [(self._block(), self._block(), self._block()) for _ in range(OUTPUT_COUNTS.get(name, 1))]
        return [
            np.frombuffer(data, TYPES[kind]).reshape(np.frombuffer(shape, np.int64)) for kind, shape, data in blocks
        ]

    def _block(self):
        size = self.process.stdout.read(8)
        assert size, f"The driver ended with {self.process.wait()}"
        return self.process.stdout.read(int.from_bytes(size, "little"))


def emulator(instruction_set):
    machine = MACHINES[instruction_set]
    found = shutil.which(f"qemu-{machine}-static") or shutil.which(f"qemu-{machine}")
    if instruction_set == "avx512":
        pytest.skip("this processor has no AVX-512, and qemu has none either")
    if found is None:
        pytest.skip(f"needs qemu-{machine}-static")
    return [found, "-cpu", "max"]


@pytest.fixture(scope="session", params=MACHINES)
def run(request, shared):
    is_native = request.param in kernel_library.instruction_sets()
    machine, prefix = (platform.machine(), []) if is_native else (MACHINES[request.param], emulator(request.param))
    program = shared / f"driver-{machine}-{is_native}"
    with FileLock(f"{program}.lock"):
        if not program.exists():
            other = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-musl"]
            compiler = [*build.find_compiler(), *SANITIZERS] if is_native else other
            build.compile_to(program, Path(__file__).with_name("driver.c"), compiler, machine)
    driver = Driver([*prefix, program, request.param])
    yield driver
    if driver.process is not None:
        driver.process.communicate()
        assert driver.process.returncode == 0  # or the sanitizer found a leak
