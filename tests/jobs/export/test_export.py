"""What export accepts, refuses and leaves alone."""

import json
import re
import shlex
import shutil
from importlib import metadata

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import onnxloss
from onnxloss.jobs.export import folders
from support import damage, signatures, tiny, truth


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_live_model_is_left_as_it_was_found(tmp_path):
    model = tiny.model("gpt2").bfloat16().train()
    model.set_attn_implementation("sdpa")
    before = (model.config.to_json_string(), {name: x.clone() for name, x in model.state_dict().items()})
    random = torch.get_rng_state()
    folder = onnxloss.export(model, tmp_path / "out")
    assert (model.training, model.config._attn_implementation, model.config.to_json_string()) == (
        True,
        "sdpa",
        before[0],
    )
    assert all(torch.equal(x, before[1][name]) and x.dtype == torch.bfloat16 for name, x in model.state_dict().items())
    assert all(p.requires_grad for p in model.parameters()) and not any(m._forward_hooks for m in model.modules())
    assert torch.equal(torch.get_rng_state(), random)
    assert truth.worst_error(model.float().eval(), onnxloss.load(folder)) < 1e-4
    with pytest.raises(onnxloss.OnnxLossError, match=r"no tokenizer\.json"):
        onnxloss.load(folder).perplexity("some text")


def test_the_folder_describes_itself(gpt2):
    record = json.loads((gpt2.folder / "onnxloss.json").read_text())
    assert {"model.onnx", "model.onnx.data", "tokenizer.json", "config.json"} < set(contents(gpt2.folder))
    assert (record["format_version"], record["source"]["name"]) == (1, str(gpt2.source))
    assert record["versions"]["torch"] == metadata.version("torch")
    assert 0 < record["parity"]["worst_error"] < record["parity"]["tolerance"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: transformers.AutoModel.from_config(tiny.config("gpt2")), "GPT2Model, a base model with no head"),
        (lambda: tiny.model("bert", is_decoder=False), "sees ahead"),
        (lambda: transformers.BartModel(tiny.config("bart")), "BartModel, a base model with no head"),
    ],
)
def test_a_model_with_no_head_is_refused(make, message, tmp_path):
    (model := make()).save_pretrained(tmp_path / "source")
    for given in (model, tmp_path / "source"):
        with pytest.raises(onnxloss.OnnxLossError, match=message):
            onnxloss.export(given, tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["source"]


def test_a_missing_weight_is_never_made_up(mistral, tmp_path):
    source = shutil.copytree(mistral.source, tmp_path / "source")
    weights = safetensors.torch.load_file(source / "model.safetensors")
    del weights["lm_head.weight"]
    safetensors.torch.save_file(
        {name: x.clone() for name, x in weights.items()}, source / "model.safetensors", {"format": "pt"}
    )
    with pytest.raises(onnxloss.OnnxLossError, match=r"lm_head\.weight, which would be random"):
        onnxloss.export(source, tmp_path / "out")


def test_a_repositorys_code_runs_only_when_trusted(gpt2, cli, tmp_path):
    source = shutil.copytree(gpt2.source, tmp_path / "source")
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nraise SystemError('custom')")
    mapping = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    damage.edit_json(source / "config.json", lambda config: config.update(model_type="custom", auto_map=mapping))
    assert "--trust-remote-code" in cli("export", source, "-o", tmp_path / "out", status=2).err
    assert not (tmp_path / "ran").exists()
    cli("export", source, "-o", tmp_path / "out", "--trust-remote-code", status=2)
    assert (tmp_path / "ran").exists()


def test_a_log_gets_each_stage_and_then_a_command_that_works(mistral, cli, tmp_path):
    result = cli("export", mistral.source, "-o", tmp_path / "my model")
    lines = result.err.splitlines()
    assert len(lines) == 7 and all(re.fullmatch(r"\[\d+:\d\d\] [ -~]+", line) for line in lines)
    _, *arguments = shlex.split(result.out.partition("Next: ")[2])
    expected = truth.losses(mistral.torch, mistral.words(arguments[-1]).input_ids).mean()
    assert cli(*arguments, "--json").json()["loss"] == pytest.approx(expected, abs=1e-5)


def test_somebody_elses_folder_is_never_overwritten(gpt2, cli):
    before = contents(gpt2.source)
    assert "left alone" in cli("export", gpt2.source, "-o", gpt2.source, status=2).err
    assert contents(gpt2.source) == before


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError(28, "No space left on device"), "wrong graph"])
def test_a_failed_export_leaves_the_old_folder(fault, copy, monkeypatch):
    write_graphs, before = folders.write_graphs, contents(copy)

    def write_then_fail(folder, *arguments):
        write_graphs(folder, *arguments)
        if fault != "wrong graph":
            raise fault
        damage.scale_weight(folder, "words", 1.01)

    monkeypatch.setattr(folders, "write_graphs", write_then_fail)
    with pytest.raises(KeyboardInterrupt if fault is KeyboardInterrupt else onnxloss.OnnxLossError):
        onnxloss.export(signatures.Model(), copy, context=64)
    assert contents(copy) == before
    assert [path.name for path in copy.parent.iterdir()] == [copy.name]


def test_exporting_again_keeps_what_the_user_added(copy):
    (copy / "notes.txt").write_text("mine")
    onnxloss.export(signatures.Model(), copy, context=64)
    assert (copy / "notes.txt").read_text() == "mine"
    assert not (copy / "tokenizer.json").exists()
    found = onnxloss.load(copy).loss([4, 5, 6]).token_loss[0, 1:]
    np.testing.assert_allclose(found, signatures.losses([4, 5, 6]), atol=1e-5)
