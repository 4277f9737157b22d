"""Other people's ONNX files. tests/test_makers.py runs the makers' real output."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization

import onnxloss
from onnxloss.scoring import batching
from onnxloss.scoring.request import Request
from support import signatures, tiny, truth

TEXT = "the cat sat on the mat, and the dog ran"


@pytest.mark.parametrize("maker", signatures.SIGNATURES)
def test_each_signature_gets_the_same_inputs_and_outputs(maker, tmp_path):
    file = signatures.write(maker, tmp_path / "theirs")
    before = file.read_bytes()
    folder = onnxloss.attach(file, tmp_path / "ours")
    assert file.read_bytes() == before
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert onnx.load(folder / "model.onnx").opset_import[0].version == signatures.SIGNATURES[maker][0]

    ids, mask = truth.padded([12, 7], tiny.VOCABULARY, left=[1])
    expected = np.zeros(ids.shape)
    expected[0, 1:], expected[1, 6:] = signatures.losses(ids[0]), signatures.losses(ids[1, 5:])
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids}
    np.testing.assert_allclose(truth.run(truth.session(folder), **batch)["token_loss"], expected, atol=1e-5)
    model = onnxloss.load(folder)
    np.testing.assert_allclose(model.loss(**batch).token_loss, expected, atol=1e-5)
    assert model.manifest.model.context == 64


@pytest.mark.parametrize(("maker", "width"), [("optimum", 32), ("merged", tiny.VOCABULARY)])
def test_the_body_stops_before_the_logits_unless_they_are_made_in_a_branch(maker, width, tmp_path):
    model = onnxloss.load(signatures.write(maker, tmp_path))
    (planned,) = batching.plan([Request.next_tokens(np.arange(9))], model.engine.layout)
    assert model.engine.runner.run_bodies([planned.batch])[0].head_inputs["hidden"].shape == (9, width)

    ids = tiny.tokenizer()(TEXT).input_ids
    logits = signatures.Model()(torch.tensor([ids]))[0].detach()
    tokens = model.score(TEXT, rank=True, entropy=True)[0].per_token[1:]
    assert [token.rank for token in tokens] == [1 + (logits[n] > logits[n, id]).sum() for n, id in enumerate(ids[1:])]
    entropies = torch.distributions.Categorical(logits=logits[:-1]).entropy()
    assert [token.entropy for token in tokens] == pytest.approx(entropies.tolist(), abs=1e-4)


def test_commands_take_the_file_itself_without_torch(python, tmp_path):
    file = signatures.write("optimum", tmp_path / "theirs", save_as_external_data=True, location="weights")
    code = "import onnxloss; print(onnxloss.load(sys.argv[1]).perplexity(sys.argv[2]).loss)"
    expected = signatures.losses(tiny.tokenizer()(TEXT).input_ids).mean()
    for path in (file, file.parent):
        result = python(code, path, TEXT, without=["torch", "transformers"])
        assert float(result.stdout) == pytest.approx(expected, abs=1e-5), result.stderr
    assert onnxloss.check(file, signatures.Model()).passed


def test_a_dynamically_quantised_graph_keeps_its_arithmetic(tmp_path):
    file = signatures.write("transformers.js", tmp_path)
    quantization.quantize_dynamic(file, tmp_path / "int8.onnx", op_types_to_quantize=["MatMul"])
    session, texts = truth.session(tmp_path / "int8.onnx"), [TEXT, "the park", "one more text"]
    model = onnxloss.load(tmp_path / "int8.onnx")
    assert (model.manifest.capabilities.one_row, model.manifest.options.precision) == (True, "int8")
    for text, score in zip(texts, model.score(texts), strict=True):
        ids = np.array([tiny.tokenizer()(text).input_ids])
        logits = truth.run(session, input_ids=ids, attention_mask=ids * 0 + 1, num_logits_to_keep=np.array(0))["logits"]
        theirs = torch.nn.functional.cross_entropy(torch.tensor(logits[0, :-1]), torch.tensor(ids[0, 1:]))
        assert score.loss == pytest.approx(theirs.item(), abs=1e-5)
    with pytest.raises(onnxloss.OnnxLossError, match="Name the file that you mean"):
        onnxloss.load(tmp_path)


@pytest.mark.parametrize(
    ("maker", "message"),
    [
        ("last token", "full logits"),
        ("hidden states", "no logits"),
        ("encoder", "sees ahead"),
        ("unknown input", "pixel_values"),
    ],
)
def test_a_graph_without_causal_logits_is_refused(maker, message, cli, tmp_path):
    assert message in cli("attach", signatures.write(maker, tmp_path / "theirs"), "-o", tmp_path / "ours", status=2).err
    assert not (tmp_path / "ours").exists()


def test_a_quantised_encoder_is_refused_too(cli, tmp_path):
    file = signatures.write("encoder", tmp_path)
    quantization.quantize_dynamic(file, tmp_path / "int8.onnx", op_types_to_quantize=["MatMul"])
    assert "sees ahead" in cli("perplexity", tmp_path / "int8.onnx", "--text", TEXT, status=2).err


def test_a_context_that_no_config_gives_is_announced(cli, tmp_path):
    assert "runs on 64 tokens" in cli("attach", signatures.write("model zoo", tmp_path), "-o", tmp_path / "ours").err


@pytest.mark.parametrize(
    ("name", "cut", "message"),
    [
        ("model.onnx", 0.5, "truncated"),
        ("weights", 0.5, "truncated"),
        ("weights", None, "missing its external data"),
        ("tokenizer.json", None, "--tokenizer"),
    ],
)
def test_missing_pieces_are_named(name, cut, message, cli, tmp_path):
    file = signatures.write("optimum", tmp_path / "theirs", save_as_external_data=True, location="weights")
    content = (path := file.with_name(name)).read_bytes()
    path.unlink() if cut is None else path.write_bytes(content[: int(len(content) * cut)])
    assert message in cli("attach", file, "-o", tmp_path / "ours", status=2).err


def test_a_quantised_table_that_is_the_head_too_keeps_its_arithmetic(gpt2, tmp_path):
    quantization.quantize_dynamic(gpt2.folder / "model.onnx", file := tmp_path / "int8.onnx")
    ids = np.array([gpt2.words(TEXT).input_ids])
    theirs = truth.run(truth.session(file), input_ids=ids, attention_mask=np.ones_like(ids), labels=ids)["token_loss"]
    np.testing.assert_allclose(onnxloss.load(file, tokenizer=gpt2.folder).loss(ids).token_loss, theirs, atol=1e-5)


def test_our_own_graph_after_another_tools_quantiser(mistral, tmp_path):
    quantization.quantize_dynamic(mistral.folder / "model.onnx", file := tmp_path / "int8.onnx")
    ids = np.array([mistral.words(TEXT).input_ids])
    theirs = truth.run(truth.session(file), input_ids=ids, attention_mask=np.ones_like(ids), labels=ids)["loss"]
    found = onnxloss.load(file, tokenizer=mistral.folder).perplexity(TEXT).loss
    assert found == pytest.approx(theirs, abs=1e-4)
    assert found == pytest.approx(truth.losses(mistral.torch, ids[0]).mean(), abs=0.05)
