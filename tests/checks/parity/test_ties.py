"""A router's ties do not fail a right graph, and do not hide a wrong one."""

import shutil

import pytest
import torch

import onnxloss
from support import damage, tiny


def export(model, folder):
    model.save_pretrained(folder / "source")
    return onnxloss.export(folder / "source", folder / "out")


def with_swapped_experts(folder, layer, first, second):
    """A copy of the folder, in which two experts of one layer have each other's weights."""

    def swap(graph):
        weights = {weight.name: weight for weight in graph.initializer}
        for matrix in ("gate_up_proj", "down_proj"):
            one, other = (weights[f"model.layers.{layer}.mlp.experts.{matrix}.{index}.T"] for index in (first, second))
            one.raw_data, other.raw_data = other.raw_data, one.raw_data

    copy = shutil.copytree(folder, folder.with_name(f"swapped-{layer}"))
    damage.edit_graph(copy, swap)
    return copy


def test_two_experts_that_always_tie(tmp_path):
    model = tiny.model("olmoe", num_experts=16)
    with torch.no_grad():
        router = model.model.layers[0].mlp.gate.weight
        router[1] = router[0] + 2e-8 * torch.randn(64, generator=torch.Generator().manual_seed(0))
    folder = export(model, tmp_path)
    live = onnxloss.check(folder, save_reference=tmp_path / "reference.json")
    stored = onnxloss.check(folder, reference_file=tmp_path / "reference.json")
    for report in (live, stored):
        assert report.passed and "scores tied within rounding" in str(report)
    assert not onnxloss.check(with_swapped_experts(folder, 1, 2, 3), reference_file=tmp_path / "reference.json").passed


def test_a_router_with_a_threshold_in_fp16(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    tiny.model("phimoe").save_pretrained(tmp_path / "source")
    folder = onnxloss.export(tmp_path / "source", tmp_path / "out", precision="fp16")
    assert onnxloss.check(folder, save_reference=tmp_path / "reference.json").passed
    assert onnxloss.check(folder, reference_file=tmp_path / "reference.json").passed
    assert not onnxloss.check(with_swapped_experts(folder, 1, 2, 3), reference_file=tmp_path / "reference.json").passed


@pytest.mark.large
def test_16_layers_of_64_experts_at_full_length(tmp_path):
    sizes = {"num_hidden_layers": 16, "num_experts": 64, "num_experts_per_tok": 8, "max_position_embeddings": 2048}
    model = tiny.model("olmoe", **sizes)
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    folder = export(model, tmp_path)
    random = torch.Generator().manual_seed(0)
    texts = [bytes(torch.randint(33, 127, (2047,), generator=random).tolist()).decode() for _ in range(20)]
    report = onnxloss.check(folder, texts=texts, save_reference=tmp_path / "reference.json")
    assert report.passed, str(report)
    assert sum(case.tokens_after_ties > 0 for case in report.cases) > 2  # or no tie was put to the test
    for layer in (0, 8, 15):
        swapped = with_swapped_experts(folder, layer, 5, 6)
        assert not onnxloss.check(swapped, reference_file=tmp_path / "reference.json").passed
