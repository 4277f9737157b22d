"""The stored folders in ONNX Runtime for 64-bit Arm, under qemu. `make test-arm` installs it."""

import shutil

import numpy as np
import pytest
import torch
import transformers

from onnxloss.exporters.load import parameters
from onnxloss.store.manifest import read_manifest
from support import corpora, signatures, tiny, truth

pytestmark = pytest.mark.arm
TEXT = "the cat sat on the mat"


@pytest.fixture
def processor():
    """That of Graviton 2 and Ampere Altra."""
    return "neoverse-n1"


# ONNX Runtime picks its kernels by what these have: no int8 dot product, that product, and also i8mm and SVE.
@pytest.mark.parametrize("processor", ["cortex-a72", "neoverse-n1", "max,sve256=on,sme=off,pauth=off"])
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("int8", 0.03)])
def test_a_folder_matches_its_reference_file(arm, stored, precision, limit):
    reference = stored.folder / "reference.json"
    report = arm.onnxloss("check", stored.folder / precision, "--reference-file", reference, "--json").json()
    worst = max(case["error"] for case in report["cases"])
    print(f"The worst error is {worst:.1e}")
    assert report["passed"] and len(report["cases"]) > 20 and worst < limit


def test_ranks_and_compare(arm, stored):
    ids = tiny.tokenizer(add_bos=True)(TEXT).input_ids
    logits = truth.logits(stored.torch, ids)
    (row,) = arm.onnxloss("score", stored.fp32, "--text", TEXT, "--rank").rows()
    ranks = [1 + (logits[index] > logits[index, target]).sum() for index, target in enumerate(ids[1:])]
    assert [token["rank"] for token in row["per_token"]] == ranks
    result = arm.onnxloss("compare", stored.fp32, stored.int8, "-", "--json", input=TEXT.encode()).json()
    assert result["base_perplexity"] == pytest.approx(np.exp(truth.losses(stored.torch, ids).mean()), rel=1e-5)
    assert 0 < result["kl_mean"] < 0.01


def test_an_attached_folder(arm, stored):
    found = arm.onnxloss("perplexity", stored.folder / "attached", "--text", TEXT, "--json").json()
    assert found["loss"] == pytest.approx(signatures.losses(tiny.tokenizer()(TEXT).input_ids).mean(), abs=1e-5)


def test_a_folder_of_a_masked_model(arm, stored):
    folder = stored.folder.with_name("format-2") / "masked"
    model = transformers.BertForMaskedLM(transformers.BertConfig.from_pretrained(folder)).eval()
    model.load_state_dict(parameters.rebuild(folder, read_manifest(folder)).state_dict())
    words = tiny.tokenizer_for("masked")
    ids = torch.tensor(words(TEXT).input_ids)
    is_masked = torch.eye(len(ids), dtype=torch.bool)[1:-1]
    expected = model(torch.where(is_masked, words.mask_token_id, ids), labels=torch.where(is_masked, ids, -100)).loss
    found = arm.onnxloss("perplexity", folder, "--text", TEXT, "--json").json()
    assert found["loss"] == pytest.approx(expected.item(), abs=1e-5)


def test_an_unfinished_score_run_is_finished_on_two_threads(arm, stored):
    shutil.copytree(stored.folder / "score-run", arm.folder, dirs_exist_ok=True)
    arm.onnxloss("score", stored.fp32, "corpus.jsonl", "-o", "scores.jsonl", "--batch-tokens", 256, "--threads", 2)
    rows, words = corpora.read_rows(arm.folder / "scores.jsonl"), tiny.tokenizer(add_bos=True)
    expected = [truth.losses(stored.torch, words(row["text"]).input_ids).sum() for row in rows]
    assert len(rows) == 90 and [row["nll"] for row in rows] == pytest.approx(expected, abs=1e-3)


def test_fp16_on_a_processor_that_has_instructions_for_it(arm, exported):
    made = exported("gpt2", precision="fp16")
    (row,) = arm.onnxloss("score", made.folder, "--text", TEXT, "--per-token").rows()
    expected = truth.losses(made.torch, made.words(TEXT).input_ids)
    assert [token["loss"] for token in row["per_token"][1:]] == pytest.approx(expected, abs=0.02)


def test_our_kernels_run(arm, stored):
    found = arm.onnxloss("perplexity", stored.fp32, "--text", TEXT, "--json", "--threads", 2).json()
    losses = truth.losses(stored.torch, tiny.tokenizer(add_bos=True)(TEXT).input_ids)
    assert found["kernels"] in ["neon"] and found["loss"] == pytest.approx(losses.mean(), abs=1e-5)
