"""The gate can fail, and says why."""

import copy as copying
import functools
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper

import onnxloss
from onnxloss.checks.parity import cases, reference
from onnxloss.exporters.reference.torch_losses import Rounding, answer_row
from onnxloss.testing import assert_parity
from support import damage, tiny, truth


def constant(name, *values):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(values)))


def failed(folder, **options):
    return {case.name for case in onnxloss.check(folder, **options).failures}


def test_a_good_folder_passes_every_kind_of_case(mistral, cli, tmp_path):
    (tmp_path / "mine.txt").write_text("the dog ran " * 70)
    report = cli("check", mistral.folder, "--text-file", tmp_path / "mine.txt", "--json").json()
    assert report["passed"] and all(case["error"] <= case["tolerance"] < 1e-4 for case in report["cases"])
    names = [case["name"] for case in report["cases"]]
    kinds = [
        "length 1",
        "left padding",
        "ignored labels",
        "past the attention window",
        "real text",
        "your text 1, from token 159",
    ]
    assert {f"{graph} on cpu: {kind}" for graph in ("model.onnx", "runner") for kind in kinds} < set(names)
    assert {
        "tokenizer",
        "runner on cpu: shared prefixes, unpacked",
        "runner on cpu: length 160, the full context",
    } < set(names)
    assert "capped at 20" in cli("check", mistral.folder, "--max-length", 20).out


def test_one_matrix_off_by_one_percent(copy, cli, tmp_path):
    damage.scale_weight(copy, "transformer.h.1.mlp.c_proj.weight", 1.01)
    out = cli("check", copy, "--junit", tmp_path / "j.xml", "--markdown", tmp_path / "s.md", status=1).out
    assert "Worst token: row" in out and "First layer that diverges: layer 1 " in out
    suite = ElementTree.parse(tmp_path / "j.xml").find("testsuite")
    assert len(suite.findall("testcase/failure")) == int(suite.get("failures")) > 10
    assert "### FAILED" in (tmp_path / "s.md").read_text()
    with pytest.raises(AssertionError, match="layer 1"):
        assert_parity(copy)


def test_an_unshifted_label(copy):
    slices = [
        helper.make_node("Slice", ["labels", "c0", end, "c1"], [name])
        for name, end in (("first", "c1"), ("most", "c-1"))
    ]
    nodes = [constant("c0", 0), constant("c1", 1), constant("c-1", -1), *slices]
    damage.reroute_input(copy, "labels", [*nodes, helper.make_node("Concat", ["first", "most"], ["changed"], axis=1)])
    assert "model.onnx on cpu: length 7" in failed(copy)


def test_a_dropped_mask(copy):
    damage.reroute_input(
        copy, "attention_mask", [constant("c1", 1), helper.make_node("Max", ["attention_mask", "c1"], ["changed"])]
    )
    names = failed(copy)
    assert "model.onnx on cpu: left padding" in names and "model.onnx on cpu: length 7" not in names


def test_a_wrong_tokenizer(copy, mistral):
    shutil.copy(mistral.folder / "tokenizer.json", copy)
    assert failed(copy) == {"tokenizer"}


def test_a_changed_source_is_said(gpt2, copy, tmp_path):
    changed = copying.deepcopy(gpt2.torch)
    changed.transformer.ln_f.bias.data += 0.1
    changed.save_pretrained(tmp_path / "source")
    damage.edit_json(copy / "onnxloss.json", lambda record: record["source"].update(name=str(tmp_path / "source")))
    report = onnxloss.check(copy)
    assert not report.passed and any("no longer has the weights" in note for note in report.notes)
    assert onnxloss.check(copy, gpt2.torch).passed


def test_a_reference_file_needs_no_torch(copy, cli, python, tmp_path):
    cli("check", copy, "--save-reference", file := tmp_path / "reference.json")
    check = functools.partial(
        python, "from onnxloss.cli.main import main; main()", "check", copy, without=["torch", "transformers"]
    )
    assert check("--reference-file", file).returncode == 0
    assert 'pip install ".[cpu]"' in check().stderr
    damage.scale_weight(copy, "transformer.h.0.attn.c_attn.weight", 1.01)
    assert check("--reference-file", file).returncode == 1
    damage.edit_json(file, lambda document: document["rounding"].update(fp32=float("inf")))
    assert "not finite" in cli("check", copy, "--reference-file", file, status=2).err
    file.write_text(file.read_text()[:500])
    assert "not a whole reference" in cli("check", copy, "--reference-file", file, status=2).err


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_tolerances_follow_the_precision(exported, precision, tmp_path):
    folder = exported("gpt2", precision=precision).folder
    assert_parity(folder)
    assert not onnxloss.check(folder, tolerance=5e-5).passed
    assert not onnxloss.check(
        folder, tiny.randomise(copying.deepcopy(exported("gpt2").torch)).requires_grad_(False).apply(negate)
    ).passed


def negate(module):
    if isinstance(module, torch.nn.LayerNorm):
        module.weight.neg_()


def test_rotary_angles_are_not_rounded():
    frequencies, positions = torch.rand(1, 8, 1), torch.arange(2048.0).reshape(1, 1, -1)
    for precision in ("fp32", "fp16"):
        with Rounding(precision):
            angles = frequencies @ positions
        assert torch.equal(angles, frequencies * positions)


def test_the_rounding_estimate_is_near_pytorchs_true_error(gpt2):
    made = cases.for_self_check(gpt2.model.manifest.model)
    answers = reference.compute(made, functools.partial(answer_row, gpt2.torch, ["fp32"]))
    wide = copying.deepcopy(gpt2.torch).double()
    exact = [truth.token_loss(wide, case.tensors.ids, case.tensors.mask, case.tensors.labels) for case in made]
    true_error = max(np.abs(a - b).max() for a, b in zip(answers.losses, exact, strict=True))
    assert true_error / 4 < answers.rounding["fp32"] < true_error * 4
