"""Other people's ONNX files. tests/test_makers.py runs the makers' real output."""

import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import onnxloss
from onnxloss.scoring.request import Request
from onnxloss.scoring.tasks import causal
from support import damage, signatures, tiny, truth
from support import tokenizer_family as family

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
    (planned,) = causal.TASK.plan([Request.next_tokens(np.arange(9))], model.engine.layout)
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


def edit(file, change):
    change(model := onnx.load(file))
    onnx.save(model, file)


@pytest.mark.filterwarnings("error::onnxloss.OnnxLossWarning")
@pytest.mark.parametrize("maker", ["plain", "encoder"])
def test_causality_is_proved_of_a_quantised_graph_that_takes_one_row(maker, tmp_path):
    file = signatures.write(maker, tmp_path)
    edit(file, lambda model: setattr(model.graph.input[0].type.tensor_type.shape.dim[0], "dim_value", 1))
    quantization.quantize_dynamic(file, file := tmp_path / "int8.onnx", op_types_to_quantize=["MatMul"])
    if maker == "encoder":
        with pytest.raises(onnxloss.OnnxLossError, match="sees ahead"):
            onnxloss.load(file)
        return
    ids = tiny.tokenizer()(TEXT).input_ids
    assert onnxloss.load(file).loss(ids).loss == pytest.approx(signatures.losses(ids).mean(), abs=0.05)


def test_causality_that_cannot_be_proved_is_refused(tmp_path):
    file = signatures.write("plain", tmp_path)
    edit(file, lambda model: setattr(model.graph.input[0].type.tensor_type.shape.dim[0], "dim_value", 1))
    quantization.quantize_dynamic(file, file, op_types_to_quantize=["MatMul"])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(fused := tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(file, options)
    with pytest.raises(onnxloss.OnnxLossError, match="--allow unproved-causality"):
        onnxloss.load(fused)
    assert [notice.kind for notice in onnxloss.load(fused, allow="unproved-causality").notices] == [
        "unproved-causality"
    ]


def test_an_fp32_graph_is_held_to_fp32s_precision(tmp_path):
    """Here the other rows of a batch move a loss by a few thousandths of a nat."""
    file = signatures.write("plain", tmp_path)
    assert onnxloss.load(file).manifest.parity["tolerance"] < 1e-4
    leak = """share = Constant<value = float {0.001}>()  others = ReduceMean<axes = [0]>(hidden)
        little = Mul(others, share)  both = Add(hidden, little)  logits = MatMul(both, head)"""

    def add_leak(model):
        del model.graph.node[-1]
        model.graph.node.extend(onnx.parser.parse_graph(f"leak () => () {{ {leak} }}").node)

    edit(file, add_leak)
    with pytest.raises(onnxloss.OnnxLossError, match="does not give the same losses"):
        onnxloss.load(file)


@pytest.mark.filterwarnings("error::onnxloss.OnnxLossWarning")
@pytest.mark.parametrize("length", [64, 50])
def test_a_context_that_no_config_gives_is_found_exactly(length, tmp_path):
    file = signatures.write("model zoo", tmp_path)

    def cut_positions(model):
        (table,) = (weight for weight in model.graph.initializer if weight.name == "places")
        table.CopyFrom(onnx.numpy_helper.from_array(signatures.WEIGHTS["places"][:length], "places"))

    edit(file, cut_positions)
    assert onnxloss.load(file).manifest.model.context_length == length


def test_a_context_that_the_graph_does_not_show_is_read_or_refused(mistral, tmp_path):
    file = family.Model(tiny.VOCABULARY).write(tmp_path)
    (tmp_path / "config.json").unlink()
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(onnxloss.OnnxLossError, match=r"config.json beside it.*--allow guessed-context"):
        onnxloss.load(file)
    trained_on = mistral.torch.config.max_position_embeddings
    with pytest.raises(onnxloss.OnnxLossError, match="guessed-context"):  # that model is wider
        onnxloss.load(file, tokenizer=mistral.folder)
    alike = shutil.copytree(mistral.folder, tmp_path / "alike")
    damage.edit_json(alike / "config.json", lambda config: config.update(hidden_size=4))
    assert onnxloss.load(file, tokenizer=alike).manifest.model.context_length == trained_on
    damage.edit_json(tmp_path / "tokenizer_config.json", lambda config: config.update(model_max_length=100))
    assert onnxloss.load(file).manifest.model.context_length == 100


def with_class(folder, normaliser=None, **settings):
    """Name a class of transformers that builds the tokenizer anew. Returns the tokenizer as it is stored."""
    stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    stored.normalizer = normaliser
    stored.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "GPT2Tokenizer", **settings}
    damage.edit_json(folder / "tokenizer_config.json", lambda config: config.update(settings))
    return stored


def assert_scores(model, ids):
    assert model.score("The Cat")[0].nll == pytest.approx(signatures.losses(ids).sum(), abs=1e-4)


def test_a_tokenizer_with_two_readings_is_refused_from_a_cold_and_a_warm_cache(tmp_path):
    file = signatures.write("plain", tmp_path)
    stored = with_class(tmp_path, tokenizers.normalizers.Lowercase(), chat_template="{{ messages }}")
    refusals, folders = set(), set()
    for _ in range(2):
        with pytest.raises(onnxloss.OnnxLossError, match="copy it under another name") as refusal:
            onnxloss.load(file)
        with pytest.warns(onnxloss.OnnxLossWarning, match="splits ordinary text otherwise"):
            allowed = onnxloss.load(file, allow="guessed-tokenizer")
        assert [notice.kind for notice in allowed.notices] == ["guessed-tokenizer"]
        assert_scores(allowed, transformers.AutoTokenizer.from_pretrained(tmp_path)("The Cat").input_ids)
        refusals.add(str(refusal.value))
        folders.add((allowed.folder, (allowed.folder / "onnxloss.json").stat().st_mtime_ns))
    assert len(refusals) == len(folders) == 1

    as_stored = onnxloss.load(file, tokenizer=shutil.copy(tmp_path / "tokenizer.json", tmp_path / "mine.json"))
    assert_scores(as_stored, stored.encode("The Cat").ids)
    assert transformers.AutoTokenizer.from_pretrained(as_stored.folder).chat_template == "{{ messages }}"


@pytest.mark.filterwarnings("error::onnxloss.OnnxLossWarning")
@pytest.mark.parametrize("prefix_space", [False, True])
def test_a_config_that_overrides_the_tokenizers_file_needs_transformers(prefix_space, tmp_path, monkeypatch):
    file = signatures.write("plain", tmp_path)
    with_class(tmp_path, add_prefix_space=prefix_space)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)("The Cat").input_ids
    assert_scores(onnxloss.load(file), ids)
    monkeypatch.setitem(sys.modules, "transformers", None)
    if prefix_space:
        with pytest.raises(onnxloss.OnnxLossError, match="pip install transformers"):
            onnxloss.load(file)
    else:
        assert_scores(onnxloss.load(file), ids)


def test_a_tokenizer_whose_own_code_is_not_trusted_is_refused(tmp_path):
    file = signatures.write("plain", tmp_path)
    with_class(tmp_path, tokenizer_class="OwnTokenizer", auto_map={"AutoTokenizer": [None, "own.OwnTokenizer"]})
    with pytest.raises(onnxloss.OnnxLossError, match=r"--trust-remote-code.*--allow guessed-tokenizer"):
        onnxloss.load(file)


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


@pytest.mark.filterwarnings("error::onnxloss.OnnxLossWarning")
def test_our_own_graph_keeps_its_limits_through_a_quantiser(longrope, tmp_path):
    quantization.quantize_dynamic(longrope.folder / "model.onnx", file := tmp_path / "int8.onnx")
    facts, config = onnxloss.load(file, tokenizer=longrope.words).manifest.model, longrope.torch.config
    assert facts.context_length == config.max_position_embeddings
    assert facts.length_switch == config.original_max_position_embeddings


@pytest.mark.parametrize("quantiser", ["int8", "4 bits"])
def test_a_copy_of_our_folder_whose_graph_a_quantiser_replaced(quantiser, gpt2, copy):
    file = copy / "model.onnx"
    if quantiser == "int8":
        quantization.quantize_dynamic(gpt2.folder / "model.onnx", file)
    else:
        (four_bits := MatMulNBitsQuantizer(onnx.load(file), block_size=32)).process()
        four_bits.model.save_model_to_file(str(file), use_external_data_format=True)
    shutil.copy(gpt2.source / "model.safetensors", copy)  # as in a fine-tuned folder
    ids = np.array([gpt2.words(TEXT).input_ids])
    theirs = truth.run(truth.session(file), input_ids=ids, attention_mask=np.ones_like(ids), labels=ids)["token_loss"]
    assert np.abs(theirs[0, 1:] - truth.losses(gpt2.torch, ids[0])).max() > 1e-3
    for name in (copy, file):
        np.testing.assert_allclose(onnxloss.load(name).loss(ids).token_loss, theirs, atol=1e-4)
    assert onnxloss.compare(gpt2.folder, copy, TEXT).kl_mean > 1e-7

    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(onnxloss.OnnxLossError, match="damaged"):
        onnxloss.load(copy).perplexity(TEXT)


def test_our_own_int8_folder_is_not_taken_for_such_a_copy(exported):
    made = exported("gpt2", precision="int8")
    assert made.model.folder == made.folder.resolve()
