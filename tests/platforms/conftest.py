"""pytest and PyTorch run on this machine. onnxloss runs in another system's Python, which set_up.py installs."""

import functools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from onnxloss.exporters.load import parameters
from onnxloss.kernels import build
from onnxloss.store.manifest import read_manifest
from platforms import set_up


@dataclass
class System:
    program: list
    variables: dict
    folder: Path  # the working one

    def python(self, *arguments, status=0, input=b""):
        command = list(map(str, [*self.program, *arguments]))
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "HF_"))}
        variables |= {"HF_HUB_OFFLINE": "1"} | self.variables
        done = subprocess.run(command, cwd=self.folder, env=variables, input=input, capture_output=True)
        out, err = (stream.decode(errors="backslashreplace") for stream in (done.stdout, done.stderr))
        found = done.returncode
        assert found == status, out + err
        return SimpleNamespace(
            out=out, err=err, json=lambda: json.loads(out), rows=lambda: list(map(json.loads, out.splitlines()))
        )

    def onnxloss(self, *arguments, **options):
        return self.python("-m", "onnxloss", *arguments, **options)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """This tree as it would be installed on a system, with kernels from the compiler that pip takes on Windows."""

    @functools.cache
    def install(target):
        folder, (machine, system, _) = tmp_path_factory.mktemp("installed"), target.split("-")
        shutil.copytree(set_up.ROOT / "onnxloss", folder / "onnxloss", ignore=shutil.ignore_patterns("library-*"))
        shutil.copytree(set_up.ROOT / "exporters", folder / "onnxloss" / "exporters")
        library = folder / "onnxloss" / "kernels" / build.library_name("win32" if system == "windows" else system)
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", target]
        build.compile_to(library, build.SOURCES / "onnx_runtime.c", compiler, machine, ["-shared"])
        return folder

    return install


@pytest.fixture
def windows(installed, tmp_path):
    """Its working folder and its cache have spaces and other scripts in their paths."""
    home, folder = set_up.ROOT / "build" / "windows", tmp_path / "Мои файлы 港"
    folder.mkdir()
    paths = (installed("x86_64-windows-gnu"), home / "wheels", Path(__file__).with_name("stricter"))
    variables = {"PYTHONPATH": ";".join(f"Z:{path}" for path in paths), "ONNXLOSS_CACHE": f"Z:{tmp_path}/кэш é"}
    return System(["wine", home / "python" / "python.exe"], set_up.wine_variables(home) | variables, folder)


@pytest.fixture
def arm(installed, tmp_path, processor):
    home = set_up.ROOT / "build" / "arm"
    program = ["qemu-aarch64-static", "-cpu", processor, "-L", home / set_up.SYSROOT, home / "python/bin/python"]
    return System(program, {"PYTHONPATH": f"{installed('aarch64-linux-gnu')}:{home / 'wheels'}"}, tmp_path)


@pytest.fixture(scope="session")
def stored():
    """The folders of tests/store/test_released.py, and the PyTorch model of `fp32` and `int8`."""
    folder = set_up.ROOT / "tests" / "fixtures" / "format-1"
    model = parameters.rebuild(folder / "fp32", read_manifest(folder / "fp32"))
    model.set_attn_implementation("eager")
    return SimpleNamespace(folder=folder, fp32=folder / "fp32", int8=folder / "int8", torch=model)
