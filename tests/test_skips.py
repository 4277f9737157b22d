"""The plugin that keeps CI from skipping a test unnoticed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

IN_A_TEST = "import pytest\ndef test_one(): pytest.skip({!r})"
ON_IMPORT = "import pytest\npytest.skip({!r}, allow_module_level=True)"


@pytest.mark.parametrize(
    ("code", "fails"),
    [
        (IN_A_TEST.format("no browser"), True),
        (ON_IMPORT.format("no browser"), True),
        (IN_A_TEST.format("ONNXLOSS_DATA is not set"), False),
    ],
)
def test_only_a_listed_skip_passes(code, fails, tmp_path):
    (tmp_path / "test_it.py").write_text(code)
    settings = {
        "ONLY_LISTED_SKIPS": "1",
        "PYTHONPATH": str(Path(__file__).parent),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "support.skips"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    assert (result.returncode != 0, "does not list" in result.stdout) == (fails, fails)
