"""pytest and PyTorch run on this machine. onnxloss runs in another system's Python, which set_up.py installs."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from onnxloss.exporters.load import parameters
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
    """This tree, as it would be installed."""
    folder = tmp_path_factory.mktemp("installed")
    shutil.copytree(set_up.ROOT / "onnxloss", folder / "onnxloss")
    shutil.copytree(set_up.ROOT / "exporters", folder / "onnxloss" / "exporters")
    return folder


@pytest.fixture
def windows(installed, tmp_path):
    """Its working folder and its cache have spaces and other scripts in their paths."""
    home, folder = set_up.ROOT / "build" / "windows", tmp_path / "Мои файлы 港"
    folder.mkdir()
    paths = (installed, home / "wheels", Path(__file__).with_name("stricter"))
    variables = {"PYTHONPATH": ";".join(f"Z:{path}" for path in paths), "ONNXLOSS_CACHE": f"Z:{tmp_path}/кэш é"}
    return System(["wine", home / "python" / "python.exe"], set_up.wine_variables(home) | variables, folder)


@pytest.fixture
def arm(installed, tmp_path, processor):
    home = set_up.ROOT / "build" / "arm"
    program = ["qemu-aarch64-static", "-cpu", processor, "-L", home / set_up.SYSROOT, home / "python/bin/python"]
    return System(program, {"PYTHONPATH": f"{installed}:{home / 'wheels'}"}, tmp_path)


@pytest.fixture(scope="session")
def stored():
    """The folders of tests/store/test_released.py, and the PyTorch model of `fp32` and `int8`."""
    folder = set_up.ROOT / "tests" / "fixtures" / "format-1"
    model = parameters.rebuild(folder / "fp32", read_manifest(folder / "fp32"))
    model.set_attn_implementation("eager")
    return SimpleNamespace(folder=folder, fp32=folder / "fp32", int8=folder / "int8", torch=model)
