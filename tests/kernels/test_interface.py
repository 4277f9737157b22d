"""What onnx_runtime.h says of ONNX Runtime's C interface, against the real header."""

import re
import subprocess
from pathlib import Path

import pytest

from onnxloss.kernels import build

HEADERS = Path(__file__).parents[2] / "build" / "headers"
CONSTANTS = {
    "STATUS_FAIL": "ORT_FAIL",
    **{f"TYPE_{name}": f"ONNX_TENSOR_ELEMENT_DATA_TYPE_{name}" for name in ("FLOAT", "UINT8", "INT32", "INT64")},
    **{f"IS_{name}": f"INPUT_OUTPUT_{name}" for name in ("REQUIRED", "OPTIONAL", "VARIADIC")},
}


def test_every_place_and_constant_is_the_real_one(tmp_path):
    real = next(HEADERS.rglob("onnxruntime_c_api.h"), None)
    if real is None:
        pytest.skip("needs ONNX Runtime's header: make headers")
    ours = (build.SOURCES / "onnx_runtime.h").read_text()
    places = re.findall(r"X\((\d+), (\w+),", ours) + [
        pair[::-1] for pair in re.findall(r"PLACE_OF_(\w+) = (\d+)", ours)
    ]
    members = re.findall(r"\b([A-Z]\w+|version)(?:\)\(|;)", ours.partition("struct CustomOp {")[2])
    claims = [f"offsetof(OrtApi, {name}) == {place} * sizeof(void *)" for place, name in places]
    claims += [f"offsetof(OrtCustomOp, {name}) == offsetof(CustomOp, {name})" for name in members]
    claims += [f"(int){own} == (int){theirs}" for own, theirs in CONSTANTS.items()]
    claims.append("offsetof(OrtApiBase, GetApi) == offsetof(ApiBase, GetApi)")
    assert (len(places), len(members)) == (13, 22)
    source = tmp_path / "claims.c"
    includes = f'#include "{real}"\n#include "{build.SOURCES / "onnx_runtime.h"}"\n'
    source.write_text(includes + "".join(f'_Static_assert({claim}, "");\n' for claim in claims))
    result = subprocess.run([*build.find_compiler(), "-fsyntax-only", source], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
