"""Installs as users make them, in new environments outside the checkout: `make test-install`."""

import json
import math
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from onnxloss.runtime import kernel_library
from support import corpora, truth
from support.lowest import lowest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]
TEXT = "the cat sat on the mat"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes the sdist, and the wheel from that."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "-o", folder, ROOT], check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def install(folder, *requirements):
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    pip = [folder / "env" / "bin" / "pip", "install", "-q", "--no-compile"]
    if not any(str(requirement).startswith("torch==") for requirement in requirements):
        pip += ["-c", ROOT / "constraints.txt"]
    subprocess.run([*pip, *requirements], check=True)
    return lambda *arguments: subprocess.run(
        [folder / "env" / "bin" / "onnxloss", *arguments], capture_output=True, text=True, cwd=folder
    )


def assert_scores(onnxloss, folder, gpt2):
    result = onnxloss("perplexity", folder, "--text", TEXT, "--json")
    assert result.returncode == 0, result.stderr
    expected = truth.losses(gpt2.torch, gpt2.words(TEXT).input_ids).mean()
    assert json.loads(result.stdout)["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.quick
def test_the_wheel_claims_one_name_and_holds_all_the_source(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"onnxloss"}
    source = subprocess.check_output(["git", "ls-files", "onnxloss", "exporters"], cwd=ROOT, text=True).split()
    assert {f"onnxloss/{name.removeprefix('onnxloss/')}" for name in source} < set(names) and len(source) > 100


@pytest.fixture
def origin(request, wheel):
    """The git URL gives the last commit."""
    return wheel.as_uri() if request.param == "wheel" else f"git+file://localhost{ROOT}"


@pytest.mark.parametrize("origin", [pytest.param("wheel", marks=pytest.mark.quick), "git"], indirect=True)
def test_scoring_needs_only_the_runtime_extra(origin, gpt2, tmp_path):
    result = install(tmp_path, f"onnxloss @ {origin}")("perplexity", gpt2.folder, "--text", TEXT)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and 'pip install ".[cpu]"' in result.stderr

    onnxloss = install(tmp_path, f"onnxloss[runtime] @ {origin}")
    assert_scores(onnxloss, gpt2.folder, gpt2)
    findings = json.loads(onnxloss("doctor", "--json").stdout)
    assert "torch" not in findings["versions"]
    assert findings["features"]["Own CPU kernels"] in kernel_library.instruction_sets()
    assert 'pip install ".[cpu]"' in onnxloss("export", gpt2.source).stderr


def test_it_installs_without_a_compiler_and_builds_the_kernels_later(gpt2, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    onnxloss = install(tmp_path, f"onnxloss[runtime] @ git+file://localhost{ROOT}")
    assert_scores(onnxloss, gpt2.folder, gpt2)
    assert "no-such-compiler did not start" in onnxloss("doctor").stdout
    monkeypatch.delenv("CC")
    subprocess.run([tmp_path / "env" / "bin" / "python", "-m", "onnxloss.kernels.build"], cwd=tmp_path, check=True)
    assert "own kernels" in onnxloss("perplexity", gpt2.folder, "--text", TEXT).stdout


@pytest.mark.parametrize("origin", ["wheel", "git"], indirect=True)
def test_the_cpu_extra_exports(origin, gpt2, tmp_path):
    onnxloss = install(tmp_path, f"onnxloss[cpu] @ {origin}")
    assert onnxloss("export", gpt2.source, "-o", "out").returncode == 0
    assert_scores(onnxloss, "out", gpt2)


def test_cpu_exports_and_scores_at_the_lowest_versions(wheel, gpt2, tmp_path):
    onnxloss = install(tmp_path, f"{wheel}[cpu]", *lowest("runtime", "export", "parquet"))
    for precision in ("fp32", "int8"):
        for result in (
            onnxloss("export", gpt2.source, "-o", precision, "--precision", precision),
            onnxloss("check", precision),
        ):
            assert result.returncode == 0, result.stdout + result.stderr
    assert_scores(onnxloss, "fp32", gpt2)
    (tmp_path / "in.txt").write_text(TEXT)
    assert onnxloss("score", "fp32", "in.txt", "-o", "out.parquet", "--html", "page.html").returncode == 0


def test_ray_and_eval_need_no_torch_at_the_lowest_versions(wheel, gpt2, tmp_path):
    onnxloss = install(tmp_path, wheel, *lowest("runtime", "eval", "ray"))
    (tmp_path / "in.jsonl").write_text(json.dumps({"text": TEXT}))
    ids = gpt2.words(TEXT).input_ids
    scored = onnxloss("score", gpt2.folder, "in.jsonl", "--ray", "local")
    assert json.loads(scored.stdout)["loss"] == pytest.approx(truth.losses(gpt2.torch, ids).mean(), abs=1e-5)

    result = onnxloss("eval", gpt2.folder, "--tasks", corpora.rolling_task(tmp_path / "in.jsonl"), "--json")
    assert result.returncode == 0, result.stderr
    expected = truth.losses(gpt2.torch, [1, *ids]).sum() / math.log(2) / len(TEXT)
    assert json.loads(result.stdout)["results"]["t"]["bits_per_byte,none"] == pytest.approx(expected, 1e-5)


def test_gpu_scores_on_the_cpu_at_the_lowest_versions(wheel, gpt2, tmp_path):
    onnxloss = install(tmp_path, wheel, *lowest("gpu"))
    assert_scores(onnxloss, gpt2.folder, gpt2)
    on_cuda = onnxloss("perplexity", gpt2.folder, "--text", TEXT, "--provider", "cuda")
    assert "cuda, fp32" in on_cuda.stdout or "there is no NVIDIA driver" in on_cuda.stderr


def test_train_learns_and_plots_at_the_lowest_versions(wheel, gpt2, tmp_path):
    onnxloss = install(tmp_path, f"{wheel}[train]", *lowest("export"))
    (tmp_path / "in.txt").write_text(f"{TEXT} " * 200)
    found = onnxloss("train", gpt2.source, "in.txt", "--find-lr")
    assert found.returncode == 0 and (tmp_path / "find-lr.png").exists(), found.stderr
    trained = onnxloss("train", gpt2.source, "in.txt", "-o", "out", "--steps", "5", "--lr", "1e-2", "--json")
    losses = json.loads(trained.stdout)["losses"]
    assert losses[-1] < losses[0] - 1
