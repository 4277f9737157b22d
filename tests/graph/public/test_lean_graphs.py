"""model.onnx at a vocabulary of several tiles, in its default form and with --long."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import onnxloss
from onnxloss.graph.public import sliced_matrix
from onnxloss.scoring.request import Request
from onnxloss.scoring.tasks import causal
from support import damage, tiny, truth

VOCABULARY, CONTEXT = 4500, 700  # a narrow last tile, and several steps of each loop
SIZES = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT}
slow = pytest.mark.slow


def export(model, folder, **options):
    return onnxloss.export(model, folder, tokenizer=tiny.tokenizer(), **options)


def errors(model, session, ids, mask, labels):
    found = truth.run(session, input_ids=ids, attention_mask=mask, labels=labels)
    return np.abs(found["token_loss"] - truth.token_loss(model, ids, mask, labels))


def operators(graph):
    for node in graph.node:
        yield node.domain, node.op_type
        for attribute in node.attribute:
            yield from operators(attribute.g)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """It has a tied head, soft caps, grouped heads, and a window in every other layer."""
    model, folder = tiny.model("gemma2", **SIZES), tmp_path_factory.mktemp("lean")
    folders = {long: export(model, folder / str(long), long=long) for long in (False, True)}
    return model, folders, {long: truth.session(own) for long, own in folders.items()}


@pytest.mark.parametrize("long", [False, True])
@given(st.lists(st.sampled_from([1, 2, 3, 5, 127, 128, 129, 300, CONTEXT]), min_size=1, max_size=2), st.floats(0, 1))
def test_any_batch_and_any_share_of_labels_matches_pytorch(gemma, long, lengths, share):
    model, _, sessions = gemma
    ids, mask = truth.padded(lengths, VOCABULARY, left=[0])
    ids[:, -4:] = [0, 2047, 2048, VOCABULARY - 1][-ids.shape[1] :]  # at the edges of tiles
    labels = np.where(np.random.default_rng(0).random(ids.shape) < share, ids, -100)
    assert errors(model, sessions[long], ids, mask, labels).max() < 1e-4


@pytest.mark.parametrize("long", [False, True])
def test_it_is_standard_onnx_that_holds_each_weight_once_and_no_row_of_all_logits(gemma, long):
    model, folders, _ = gemma
    onnx.checker.check_model(folders[long] / "model.onnx", full_check=True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(folders[long] / "model.onnx"), data_prop=True).graph
    used = set(operators(graph))
    assert {domain for domain, _ in used} == {""} and (("", "Loop") in used) == long and ("", "If") not in used
    assert (folders[long] / "model.onnx.data").stat().st_size < 4.01 * sum(own.numel() for own in model.parameters())
    shapes = [[axis.dim_value for axis in value.type.tensor_type.shape.dim] for value in graph.value_info]
    assert [shape for shape in shapes if VOCABULARY in shape and 0 in shape] == []  # 0 is an axis of any size


@pytest.mark.parametrize("long", [False, True])
def test_check_proves_it_and_can_fail(gemma, long, tmp_path):
    model, folders, _ = gemma
    assert onnxloss.check(folders[long], model, max_length=300).passed
    copy = shutil.copytree(folders[long], tmp_path / "copy")
    damage.scale_weight(copy, "model.embed_tokens.weight", 1.01)
    assert "model.onnx" in {case.graph for case in onnxloss.check(copy, model, max_length=64).failures}


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize("label", [-1, VOCABULARY])
def test_a_label_outside_the_vocabulary_gives_nan(gemma, long, label):
    ids = np.array([[5, 6, 7]])
    assert np.isnan(
        truth.run(gemma[2][long], input_ids=ids, attention_mask=ids * 0 + 1, labels=[[5, label, 7]])["loss"]
    )


@pytest.fixture(scope="module")
def in_parts(gemma, tmp_path_factory):
    """As a head of over 1 GiB is written."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sliced_matrix, "_MOST_FOLDED_BYTES", 2**20)
        return export(gemma[0], tmp_path_factory.mktemp("parts") / "out")


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.long
def test_onnx_runtimes_quantisers_reach_its_weights_and_attach_takes_their_output(
    gemma, in_parts, is_large, bits, tmp_path
):
    model, folder = gemma[0], in_parts if is_large else gemma[1][False]
    file = quantised(folder, bits, tmp_path / "model.onnx")
    matrices = [own for own in onnx.load(file).graph.initializer if len(own.dims) == 2 and "scale" not in own.name]
    in_fp32 = [own.name for own in matrices if own.data_type == onnx.TensorProto.FLOAT]
    assert in_fp32 == ([] if bits == 8 else ["model.embed_tokens.weight"])  # that quantiser takes no tables
    assert_attach_takes(file, folder, model)


def quantised(folder, bits, file):
    if bits == 8:
        quantization.quantize_dynamic(folder / "model.onnx", file)
    else:
        (quantiser := MatMulNBitsQuantizer(onnx.load(folder / "model.onnx"), block_size=16)).process()
        quantiser.model.save_model_to_file(str(file))
    return file


def assert_attach_takes(file, folder, model):
    """It keeps the quantiser's losses, and its body still ends before the logits."""
    ids, mask = truth.padded([40], VOCABULARY)
    theirs = truth.run(truth.session(file), input_ids=ids, attention_mask=mask, labels=ids)["token_loss"]
    attached = onnxloss.load(file, tokenizer=folder)
    np.testing.assert_allclose(attached.loss(ids).token_loss, theirs, atol=1e-4)
    assert np.abs(theirs - truth.token_loss(model, ids, mask)).mean() < 0.5
    (planned,) = causal.TASK.plan([Request.next_tokens(np.arange(9))], attached.engine.layout)
    assert attached.engine.runner.run_bodies([planned.batch])[0].head_inputs["hidden"].shape == (9, 64)


def test_after_static_quantisation_padding_moves_no_loss_and_attach_takes_it(gemma, tmp_path):
    model, folders, _ = gemma
    ids, mask = truth.padded([30, 120], VOCABULARY)
    batches = iter([{"input_ids": ids, "attention_mask": mask, "labels": ids}])
    reader, file = SimpleNamespace(get_next=lambda: next(batches, None)), tmp_path / "static.onnx"
    quantization.quantize_static(folders[False] / "model.onnx", file, reader, op_types_to_quantize=["MatMul", "Gemm"])
    session, alone = truth.session(file), ids[:1, :30]
    padded = truth.run(session, input_ids=ids, attention_mask=mask, labels=ids)["token_loss"][:1, :30]
    theirs = truth.run(session, input_ids=alone, attention_mask=mask[:1, :30], labels=alone)["token_loss"]
    np.testing.assert_allclose(padded, theirs, atol=1e-3)
    np.testing.assert_allclose(onnxloss.load(file, tokenizer=folders[False]).loss(alone).token_loss, theirs, atol=1e-3)
    assert np.abs(theirs - truth.token_loss(model, alone, mask[:1, :30])).mean() < 0.5


def test_attach_says_why_it_takes_no_graph_with_loops(gemma, tmp_path):
    with pytest.raises(onnxloss.OnnxLossError, match="without --long"):
        onnxloss.attach(gemma[1][True] / "model.onnx", tmp_path / "out")


@pytest.mark.parametrize("flag", ["--logits", "--with-past", "--for-training"])
def test_long_refuses_by_name(flag, cli):
    assert f"--long does not combine with {flag}" in cli("export", "any", "--long", flag, status=2).err


@slow
@pytest.mark.parametrize(
    ("model_type", "options", "tolerance"),
    [
        ("phi", {"precision": "int8"}, 0.3),  # its head has a bias
        ("phi", {"precision": "int8", "long": True}, 0.3),
        ("gpt_oss", {"precision": "fp16", "opset": 23, "single_file": True, "long": True}, 3e-2),  # sinks and experts
        ("llama4_text", {"long": True}, 1e-4),  # chunks
        ("bloom", {"long": True}, 1e-4),  # the plain path
    ],
)
@pytest.mark.long
def test_other_models_and_precisions(model_type, options, tolerance, tmp_path):
    model = tiny.model(model_type, **SIZES)
    ids, mask = truth.padded([600, 9], VOCABULARY, left=[1])
    found = errors(model, truth.session(export(model, tmp_path / "out", **options)), ids, mask, ids)
    assert np.quantile(found[mask == 1], 0.95 if "precision" in options else 1) < tolerance


@slow
def test_a_head_that_is_no_embedding_table_through_both_quantisers(tmp_path):
    model, (ids, mask) = tiny.model("phi", **SIZES), truth.padded([30], VOCABULARY)
    folder = export(model, tmp_path / "out")
    assert errors(model, truth.session(folder), ids, mask, ids).max() < 1e-4
    for bits in (8, 4):
        assert_attach_takes(quantised(folder, bits, tmp_path / f"{bits}.onnx"), folder, model)


@slow
def test_long_with_the_forms_that_it_takes(tmp_path):
    model = tiny.model("gpt2", **SIZES)
    session = truth.session(export(model, tmp_path / "out", long=True, shift=False, int32=True, position_ids=True))
    ids = truth.padded([200], VOCABULARY)[0].astype(np.int32)
    steps = {"input_ids": ids[:, :-1], "labels": ids[:, 1:], "position_ids": np.arange(199, dtype=np.int32)[None]}
    found = truth.run(session, **steps, attention_mask=np.ones((1, 199), np.int32))
    np.testing.assert_allclose(found["token_loss"][0], truth.losses(model, ids[0].tolist()), atol=1e-4)


@slow
@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize(("task", "model_type"), [("masked", "bert"), ("seq2seq", "bart")])
@pytest.mark.long
def test_the_other_tasks(task, model_type, long, tmp_path):
    model = tiny.of_task(task, model_type, vocab_size=VOCABULARY)
    folder = onnxloss.export(model, tmp_path / "out", tokenizer=tiny.tokenizer_for(task), long=long)
    assert truth.worst_error(model, onnxloss.load(folder)) < 1e-4
