"""What is dropped, missing or guessed while a model loads is right, or refused."""

import base64
import copy
import re
import shutil
import warnings

import numpy as np
import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import onnxloss
from support import damage, signatures, tiny, truth
from support import tokenizer_family as family

pytestmark = pytest.mark.slow
TEXT = "the cat sat on the mat"


@pytest.fixture
def source(mistral, tmp_path):
    return shutil.copytree(mistral.source, tmp_path / "source")


def edit_weights(folder, change):
    weights = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    safetensors.torch.save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


def check_against(mistral, reference):
    """`check` loads a model as `export` does, and takes less time. Returns the report, and our warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        report = onnxloss.check(mistral.folder, reference, max_length=8)
    return report, " ".join(str(warning.message) for warning in caught if warning.category is onnxloss.OnnxLossWarning)


def refusal(source, **options):
    with pytest.raises(onnxloss.OnnxLossError) as caught:
        onnxloss.export(source, source.with_name("out"), **options)
    return str(caught.value)


def test_a_dropped_layer_is_refused_and_if_allowed_stays_on_the_folder(source, cli, tmp_path):
    damage.edit_json(source / "config.json", lambda config: config.update(num_hidden_layers=1))
    message = refusal(source)
    assert "9 weight(s)" in message and "model.layers.1." in message and "--allow unused-weights" in message

    written = cli("export", source, "-o", tmp_path / "out", "--allow", "unused-weights", "--json").json()
    assert [notice["kind"] for notice in written["notices"]] == ["unused-weights"]
    result = cli("perplexity", tmp_path / "out", "--text", TEXT, "--json")
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    expected = truth.losses(model, tiny.tokenizer(add_bos=True)(TEXT).input_ids).mean()
    assert "model.layers.1." in result.err and result.json()["loss"] == pytest.approx(expected, abs=1e-5)
    cli("check", tmp_path / "out", "--max-length", 8)


@pytest.mark.parametrize("has_scales", [True, False])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_a_quantised_matrix_is_never_read_as_plain_floats(source, dtype, has_scales):
    name = "model.layers.0.mlp.up_proj.weight"
    scales = {f"{name}_scale": torch.tensor(0.01)} if has_scales else {}
    edit_weights(source, lambda weights: weights | {name: (weights[name] * 100).to(dtype), **scales})
    assert f"is a quantised checkpoint that cannot be read: it stores {name}" in refusal(source)
    assert "is a quantised checkpoint" in refusal(source, allow=onnxloss.notices.WORDS)


def test_quantised_matrices_are_found_in_a_pickle_and_in_memory(mistral, source):
    model = copy.deepcopy(mistral.torch)
    model.model.layers[0].mlp.up_proj.to(torch.float8_e5m2)
    (source / "model.safetensors").unlink()
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    assert "float8_e5m2" in refusal(source)
    with pytest.raises(onnxloss.OnnxLossError, match="quantised weights"):
        onnxloss.export(model, source.with_name("out"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tie_word_embeddings": True}, "tie_word_embeddings=False"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "factor": 4}}, "factor"),
    ],
    ids=["a head that is not tied", "a rotary setting that is ignored"],
)
def test_what_transformers_warns_of_is_refused_every_time(source, change, message):
    damage.edit_json(source / "config.json", lambda config: config.update(change))
    for _ in range(2):
        assert re.search(f"transformers warned: .*{message}.*--allow loading-warning", refusal(source))


def test_harmless_leftovers_make_no_noise(mistral, source):
    leftovers = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
        "model.layers.0.self_attn.rotary_emb.cos_cached": torch.ones(9, 8),
        "model.layers.0.self_attn.bias": torch.ones(1, 1, 9, 9, dtype=torch.uint8),
        "model.layers.0.self_attn.o_proj.bias": torch.zeros(64),
        "model.layers.2.eh_proj.weight": torch.ones(64, 128),
        "model.position_ids": torch.arange(9)[None],
        "model.vision_tower.proj.weight": torch.ones(2, 2),
        "output.weight": mistral.torch.get_input_embeddings().weight.detach().clone(),
        "v_head.weight": torch.ones(1, 64),
    }
    edit_weights(source, lambda weights: weights | leftovers)
    damage.edit_json(source / "config.json", lambda config: config.update(num_nextn_predict_layers=1))
    damage.edit_json(source / "generation_config.json", lambda config: config.update(temperature=0.5))
    report, heard = check_against(mistral, source)
    assert (report.passed, heard) == (True, "")


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.q_proj.bias", "model.layers.0.mlp.up_proj.weight_scale"])
def test_a_dropped_weight_is_named(source, name):
    edit_weights(source, lambda weights: weights | {name: torch.ones(64)})
    assert name in refusal(source)


def test_a_second_copy_of_the_weights_is_refused_only_if_it_differs(mistral, source, tmp_path):
    torch.save(copy.deepcopy(mistral.torch).bfloat16().state_dict(), source / "pytorch_model.bin")
    (source / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "gone.safetensors"}}')
    report, heard = check_against(mistral, source)
    assert (report.passed, heard) == (True, "")

    tuned = copy.deepcopy(mistral.torch)
    tuned.model.layers[1].mlp.up_proj.weight.data += 1e-3
    tuned.save_pretrained(tmp_path / "tuned", max_shard_size="100KB")
    shutil.copytree(tmp_path / "tuned", source, dirs_exist_ok=True)
    assert re.search(r"two versions of model.layers.1.mlp.up_proj.* --allow ambiguous-weights", refusal(source))


def test_stale_shards_are_found_under_names_that_transformers_converts(tmp_path):
    model = tiny.model("mixtral")
    model.save_pretrained(tmp_path / "source")
    model.model.layers[0].mlp.experts.down_proj.data[-1, -1] += 1
    model.save_pretrained(tmp_path / "tuned", max_shard_size="100KB")
    shutil.copytree(tmp_path / "tuned", tmp_path / "source", dirs_exist_ok=True)
    assert "--allow ambiguous-weights" in refusal(tmp_path / "source")


def test_stale_shards_on_the_hub_are_refused(mistral, source, hub, tmp_path):
    mistral.torch.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    hub.push("team/model", shutil.copytree(tmp_path / "shards", source, dirs_exist_ok=True))
    with pytest.raises(onnxloss.OnnxLossError, match="--allow ambiguous-weights"):
        onnxloss.export("team/model", tmp_path / "out")


@pytest.mark.parametrize(("model_type", "settings"), [("apertus", {}), ("gemma", {"hidden_act": "gelu"})])
def test_what_transformers_says_of_ordinary_checkpoints_is_no_refusal(model_type, settings, tmp_path):
    from onnxloss.exporters.load import loading, origin

    tiny.model(model_type).save_pretrained(tmp_path)
    damage.edit_json(tmp_path / "config.json", lambda config: config.update(settings))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    found = truth.losses(loading.load(origin.Origin(tmp_path)), [5, 6, 7])
    np.testing.assert_allclose(found, truth.losses(theirs, [5, 6, 7]), atol=1e-4)


def test_one_weight_under_two_names_is_refused(source):
    edit_weights(source, lambda weights: weights | {"norm.weight": torch.ones(64)})
    assert "two versions of model.norm.weight" in refusal(source)


def test_embeddings_that_stand_in_for_a_head_are_refused(gpt2, tmp_path):
    transformers.T5Model(tiny.config("t5", decoder_start_token_id=0)).save_pretrained(tmp_path / "bare")
    assert "--allow untrained-head" in refusal(tmp_path / "bare", task="seq2seq")
    (shutil.copytree(gpt2.source, tmp_path / "embedder") / "modules.json").write_text("[]")
    assert "saved by sentence-transformers" in refusal(tmp_path / "embedder")


def test_a_trained_head_in_a_checkpoint_that_names_none_makes_no_noise(bert, tmp_path):
    source = shutil.copytree(bert.source, tmp_path / "source")
    damage.edit_json(source / "config.json", lambda config: config.update(architectures=["BertModel"]))
    report, heard = check_against(bert, source)
    assert (report.passed, heard) == (True, "")


def test_a_live_model_that_keeps_a_result_with_a_gradient(tmp_path):
    model, ids = tiny.model("recurrent_gemma"), torch.tensor([[5, 6, 7]])
    model(ids, labels=ids)
    loaded = onnxloss.load(onnxloss.export(model, tmp_path / "out"))
    assert loaded.loss(ids).loss == pytest.approx(truth.losses(model, ids[0]).mean(), abs=1e-5)


def test_branches_that_were_not_tried_are_refused_and_one_that_recurs_is_not(tmp_path):
    class Branching(torch.nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.table, self.scale = torch.nn.Embedding(50, 50), scale

        def forward(self, ids):
            return self.table(ids) * self.scale(ids.shape[1])

    def late(length):
        return 2 if all(length > step for step in range(20, 200, 20)) else 1

    with pytest.raises(onnxloss.OnnxLossError, match=r"--context 100\..*--allow untried-branches"):
        onnxloss.export(Branching(late), tmp_path / "out", context=512)
    with warnings.catch_warnings(action="error", category=onnxloss.OnnxLossWarning):
        onnxloss.export(Branching(lambda length: 1 if length % 16 else 1.0), tmp_path / "out", context=512)


def test_a_weight_of_another_shape_is_named(source, cli, tmp_path):
    damage.edit_json(source / "config.json", lambda config: config.update(vocab_size=300))
    assert (
        "as [320, 64], and its config.json asks for [300, 64]"
        in cli("export", source, "-o", tmp_path / "out", status=2).err
    )


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module."])
def test_a_checkpoint_that_was_saved_inside_a_wrapper(mistral, source, prefix):
    edit_weights(source, lambda weights: {prefix + name: x for name, x in weights.items()})
    report, heard = check_against(mistral, source)
    assert (report.passed, heard) == (True, "")


def test_a_compiled_peft_model_is_exported_and_check_asks_for_it(gpt2, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(gpt2.source, n_layer=1)
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True)).eval()
    expected = truth.losses(adapted, gpt2.words(TEXT).input_ids).mean()
    base.forward = torch.compile(base.forward)
    folder = onnxloss.export(torch.compile(adapted).train(), tmp_path / "out")
    assert onnxloss.load(folder).perplexity(TEXT).loss == pytest.approx(expected, abs=1e-5)
    with pytest.raises(onnxloss.OnnxLossError, match="Pass that model as the reference"):
        onnxloss.check(folder)
    assert onnxloss.check(folder, adapted, max_length=8).passed


def test_check_asks_for_the_source_of_a_live_model_from_another_revision(gpt2, tmp_path):
    """transformers keeps the name that a model was loaded from, and not its revision."""
    model = family.Model(tiny.VOCABULARY)
    model.name_or_path = str(gpt2.source)
    with pytest.raises(onnxloss.OnnxLossError, match="another revision"):
        onnxloss.check(onnxloss.export(model, tmp_path / "out", context=64))


def test_a_tokenizer_in_python_gives_the_real_reason(tmp_path, cli):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path / "source")
    model = family.Model(384)
    model.name_or_path = str(tmp_path / "source")
    with pytest.warns(onnxloss.OnnxLossWarning, match="ByT5Tokenizer is written in Python"):
        folder = onnxloss.export(model, tmp_path / "out", context=64)
    assert "ByT5Tokenizer is written in Python" in cli("perplexity", folder, "--text", TEXT, status=2).err
    ids = transformers.ByT5Tokenizer()(TEXT).input_ids
    assert onnxloss.load(folder).loss(ids).loss == pytest.approx(model.losses(ids).mean(), abs=1e-5)


def test_a_folder_with_only_tiktoken_model_is_converted(tmp_path):
    file = signatures.write("plain", tmp_path / "theirs")
    file.with_name("tokenizer.json").unlink()
    pieces = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b"at"]
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    file.with_name("tiktoken.model").write_text("".join(lines))
    ids = [257, *b" c", 258]
    assert onnxloss.load(file).perplexity("the cat").nll == pytest.approx(signatures.losses(ids).sum(), abs=1e-4)


def test_a_tokenizer_of_four_letters_is_kept(tmp_path):
    file = signatures.write("plain", tmp_path)
    tokenizers.Tokenizer(tokenizers.models.BPE({"A": 0, "C": 1, "G": 2, "T": 3}, [])).save(
        str(tmp_path / "tokenizer.json")
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    assert onnxloss.load(file).perplexity("GATC").nll == pytest.approx(signatures.losses([2, 0, 3, 1]).sum(), abs=1e-4)
