"""What is dropped, missing or guessed while a model loads reaches the user."""

import base64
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


def test_a_dropped_layer_is_named_at_the_export_and_at_each_later_use(source, cli):
    damage.edit_json(source / "config.json", lambda config: config.update(num_hidden_layers=1))
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    for _ in range(2):
        result = cli("perplexity", source, "--text", TEXT, "--json")
        assert "9 weight(s) that its config has no place for" in result.err and "model.layers.1." in result.err
        expected = truth.losses(model, tiny.tokenizer(add_bos=True)(TEXT).input_ids).mean()
        assert result.json()["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tie_word_embeddings": True}, "transformers warned: .* tie"),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "factor": 4}},
            "transformers warned: .*factor",
        ),
    ],
    ids=["a head that is not tied", "a rotary setting that is ignored"],
)
def test_what_transformers_warns_of_is_passed_on_every_time(mistral, source, change, message):
    damage.edit_json(source / "config.json", lambda config: config.update(change))
    for _ in range(2):
        with pytest.warns(onnxloss.OnnxLossWarning, match=message):
            onnxloss.check(mistral.folder, source, max_length=8)


def test_harmless_leftovers_make_no_noise(mistral, source):
    leftovers = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.masked_bias",
        "v_head.weight",
    ]
    edit_weights(source, lambda weights: weights | {name: torch.ones(1) for name in leftovers})
    damage.edit_json(source / "generation_config.json", lambda config: config.update(temperature=0.5))
    report, heard = check_against(mistral, source)
    assert (report.passed, heard) == (True, "")


def test_a_dropped_bias_is_named(mistral, source):
    edit_weights(source, lambda weights: weights | {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)})
    assert "q_proj.bias" in check_against(mistral, source)[1]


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


def test_a_tokenizer_that_transformers_rebuilds_otherwise_is_named(tmp_path):
    file = signatures.write("plain", tmp_path)
    stored = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    stored.normalizer = tokenizers.normalizers.Lowercase()
    stored.save(str(tmp_path / "tokenizer.json"))
    damage.edit_json(tmp_path / "tokenizer_config.json", lambda config: config.update(tokenizer_class="GPT2Tokenizer"))
    with pytest.warns(onnxloss.OnnxLossWarning, match="copy it under another name"):
        rebuilt = onnxloss.load(file)
    as_stored = onnxloss.load(file, tokenizer=shutil.copy(tmp_path / "tokenizer.json", tmp_path / "mine.json"))
    expected = [transformers.AutoTokenizer.from_pretrained(tmp_path)("The Cat").input_ids, stored.encode("The Cat").ids]
    found = [model.perplexity("The Cat").nll for model in (rebuilt, as_stored)]
    np.testing.assert_allclose(found, [signatures.losses(ids).sum() for ids in expected], atol=1e-4)
