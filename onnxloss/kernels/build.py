"""Compile the kernels into one library. setup.py runs this, and so does `python -m onnxloss.kernels.build`.

It imports only from Python's own library, since nothing else is there while pip builds the package.
"""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent
FAILURE_FILE = "library-failure.txt"  # beside the sources: why the last build failed

_X86 = {
    "avx512": ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mavx2", "-mfma"],
    "avx2": ["-mavx2", "-mfma"],
}
_ARM: dict[str, list[str]] = {"neon": []}
_FLAGS_BY_MACHINE = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM, "arm64": _ARM}
_FLAGS = ["-std=gnu11", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-fvisibility=hidden"]


class BuildError(Exception):
    pass


def library_name(system: str = sys.platform) -> str:
    """It holds a digest of the sources, so a library that was built from others is never found."""
    digest = hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(SOURCES.glob("[!.]*.[ch]"), key=lambda path: path.name))
    )
    return f"library-{digest.hexdigest()[:12]}{'.dll' if system == 'win32' else '.so'}"


def find_compiler() -> list[str]:
    """GCC or Clang. Microsoft's has no vector types. The package ziglang is a Clang for every system."""
    if os.environ.get("CC"):
        return shlex.split(os.environ["CC"], posix=os.name == "posix")
    found = [path for path in map(shutil.which, ("cc", "gcc", "clang")) if path]
    # On Windows, GCC does not align the stack for wide vectors.
    if importlib.util.find_spec("ziglang") and (sys.platform == "win32" or not found):
        return [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]
    if not found or sys.platform == "win32":
        raise BuildError("no C compiler was found")
    return found[:1]


def compile_to(output: Path, entry: Path, compiler: Sequence[str], machine: str, linking: Sequence[str] = ()) -> None:
    """Link the kernels, for each instruction set of `machine`, with the file `entry` that calls them."""
    if machine.lower() not in _FLAGS_BY_MACHINE:
        raise BuildError(f"there are none for {machine} processors")
    with tempfile.TemporaryDirectory() as scratch:
        objects = []
        for name, flags in _FLAGS_BY_MACHINE[machine.lower()].items():
            objects.append(Path(scratch, f"{name}.o"))
            _run(*compiler, *_FLAGS, *flags, f"-DTABLE=kernels_{name}", "-c", SOURCES / "kernels.c", "-o", objects[-1])
        linked = Path(scratch, output.name)  # some linkers leave other files beside it
        plain_sources: list[str | Path] = [f"-I{SOURCES}", entry, SOURCES / "instruction_sets.c"]
        _run(*compiler, *_FLAGS, *linking, *plain_sources, *objects, "-o", linked, "-lm")
        Path(shutil.copy(linked, f"{output}.{os.getpid()}")).replace(output)


def build_in(folder: Path) -> str | None:
    """Leaves the library there, or else the file that says why not. Returns that reason."""
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.glob("library-*"):
        if not earlier.name.startswith(library_name()):  # another install may be writing that one
            earlier.unlink(missing_ok=True)
    try:
        compile_to(
            folder / library_name(), SOURCES / "onnx_runtime.c", find_compiler(), platform.machine(), ["-shared"]
        )
    except BuildError as error:
        (folder / FAILURE_FILE).write_text(str(error), encoding="utf-8")
        return str(error)
    return None


def _run(*command: str | Path) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"the compiler {command[0]} did not start ({error.strerror})") from error
    if result.returncode:
        lines = result.stderr.splitlines() or [f"status {result.returncode}"]
        raise BuildError(f"the compiler failed ({next((line for line in lines if 'error' in line), lines[-1])})")


if __name__ == "__main__":
    try:
        failure = build_in(SOURCES)
    except OSError as error:
        failure = f"{SOURCES} cannot be written ({error.strerror})"
    if failure is not None:
        sys.exit(f"The kernels were not built: {failure}.")
    print(f"Built {SOURCES / library_name()}")
