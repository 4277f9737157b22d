"""How a GGUF model is found, what is refused in one, and its tokenizer against llama-tokenize."""

import itertools
import shutil

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

import onnxloss
from onnxloss import OnnxLossError, notices
from onnxloss.exporters.load import hf_tokenizer, lazy_weights, loading
from onnxloss.exporters.load.gguf import splitting
from onnxloss.exporters.load.origin import Origin
from support import chats, corpora, llama_cpp, quantisers, tiny, truth

pytestmark = [llama_cpp.needs_programs, pytest.mark.filterwarnings("ignore:.*by its weights")]

IDS = np.arange(3, 40)
TEMPLATE = chats.unmarked(chats.HEADERS)
AWKWARD = " The cat'S 12345 mat,\n\n  it'll  rainRain/\r\n\tin 猫 🙂 the park</s> the dog<s>ran   "


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    source = quantisers.model()
    return source, llama_cpp.from_model(source, tmp_path_factory.mktemp("gguf"), "F16", TEMPLATE)


def load(name, allow=None):
    with notices.gathering(allow):
        return loading.load(Origin(str(name)))


def words_of(name):
    return hf_tokenizer.load(Origin(str(name))).tokenizer


def changed(file, path, metadata=None, tensors=None):
    """A copy, in which None removes a key or a tensor."""
    reader = gguf.GGUFReader(file)
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    fields |= metadata or {}
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
    for key, value in fields.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, data in ({tensor.name: tensor.data for tensor in reader.tensors} | (tensors or {})).items():
        if data is not None:
            writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_llamas_permuted_rows_stay_quantised(plain):
    """Its Q8_0 rounds each row alone, so the source's own rows can be rounded the same way."""
    source, file = plain
    loaded = load(llama_cpp.quantise(file, "Q8_0"))
    for (name, found), own in zip(loaded.named_parameters(), source.parameters(), strict=True):
        kind = gguf.GGMLQuantizationType["Q8_0" if own.ndim > 1 else "F32"]
        expected = gguf.dequantize(gguf.quantize(own.detach().numpy(), kind), kind)
        assert torch.equal(lazy_weights.values(found), torch.tensor(expected)), name
        assert own.ndim == 1 or lazy_weights.rows_of(found)


def test_a_split_model_by_any_part_by_its_type_and_on_the_hub(plain, hub, tmp_path):
    source, file = plain
    (folder := tmp_path / "files" / "F16").mkdir(parents=True)
    llama_cpp.run("gguf-split", "--split-max-tensors", 8, file, folder / "tiny-F16")
    for other in ("tiny-BF16.gguf", "mmproj-F16.gguf", "tiny-UD-Q4_0.gguf", "tiny-Q4_0.gguf"):
        (folder.parent / other).write_bytes(b"not wanted")
    hub.push("owner/tiny-GGUF", folder.parent)
    _, second, third = sorted(folder.iterdir())
    for name in (second, f"{folder.parent}:F16", "owner/tiny-GGUF:f16"):
        assert truth.losses(load(name), IDS) == pytest.approx(truth.losses(source, IDS), abs=1e-5)
    assert not [request for request in hub.requests if "BF16" in request or "Q4_0" in request]

    third.unlink()
    refusals = {
        second: "00003-of-00003.gguf does not exist. Put all its parts in one folder",
        shutil.copy(second, tmp_path / "renamed.gguf"): "it is split into 3 part",
        "owner/tiny-GGUF:Q4_0": "several GGUF files of type Q4_0.*tiny-Q4_0.gguf, tiny-UD-Q4_0.gguf",
        "owner/tiny-GGUF:Q5_K_M": "no GGUF file of type Q5_K_M.*tiny-BF16.gguf",
        "owner/tiny-GGUF": "holds GGUF files.*Name one by its type",
        tmp_path / "missing.gguf": "missing.gguf does not exist",
    }
    for name, message in refusals.items():
        with pytest.raises(OnnxLossError, match=message):
            load(name)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "its architecture is mamba"),
        ({"general.type": "adapter"}, {}, "its general.type is adapter"),
        ({"llama.logit_scale": 0.5}, {}, "not followed.*llama.logit_scale.*--allow unknown-metadata"),
        ({"prism.hadamard.version": 1}, {}, "not followed.*prism.hadamard.version"),
        ({"llama.attention.causal": False}, {}, "its llama.attention.causal is False"),
        ({"llama.rope.scaling.type": "new"}, {}, "its rope.scaling.type is new"),
        ({"llama.feed_forward_length": [128, 64]}, {}, "llama.feed_forward_length differs from layer to layer"),
        ({"llama.block_count": None}, {}, "its metadata lack llama.block_count"),
        ({"llama.block_count": 1}, {}, "no place in a llama model.*blk.1.attn_k.weight.*--allow unused-weights"),
        ({"llama.feed_forward_length": 96}, {}, r"mlp.gate_proj.weight is \[128, 64\]"),
        ({}, {"blk.1.ffn_up.weight": None}, "it has no tensor blk.1.ffn_up.weight"),
        ({}, {"blk.1.ffn_up.weight": np.ones((128, 64), np.int8)}, "blk.1.ffn_up.weight is of type I8"),
        ({}, {"rope_freqs.weight": np.arange(8, 0, -1, "f")}, "rope_freqs.weight is not of Llama 3's kind"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(plain, metadata, tensors, message, tmp_path):
    with pytest.raises(OnnxLossError, match=message):
        load(changed(plain[1], tmp_path / "changed.gguf", metadata, tensors))


def test_a_publishers_notes_and_another_name_make_no_difference(plain, tmp_path):
    file = changed(plain[1], tmp_path / "sha256-0123", {"somebody.quantized_by": "a script"})
    assert truth.losses(load(file), IDS) == pytest.approx(truth.losses(plain[0], IDS), abs=1e-5)


def test_a_truncated_file_and_an_unknown_type_are_refused(plain, tmp_path):
    whole = plain[1].read_bytes()
    after_shape = whole.index(b"output_norm.weight") + len(b"output_norm.weight") + 4 + 8
    contents = dict.fromkeys((whole[:2], whole[:300], whole[: len(whole) // 2], whole[:-40]), "is truncated")
    contents[whole[:after_shape] + bytes([200]) + whole[after_shape + 1 :]] = "has a tensor of type 200"
    contents[b"version https://git-lfs.github.com/spec/v1"] = "is not a whole GGUF file"
    for number, (content, message) in enumerate(contents.items()):
        (tmp_path / f"{number}.GGUF").write_bytes(content)
        with pytest.raises(OnnxLossError, match=message):
            load(tmp_path / f"{number}.GGUF")


@pytest.mark.parametrize("pre", [names.split()[0] for names in splitting._NAMES.values()])
def test_each_pre_tokenizer_splits_as_llama_cpps(plain, pre, tmp_path):
    """Every two neighbouring bytes of the text can merge, so the ids show each cut."""
    spelt = bytes_to_unicode()
    letters = [spelt[byte] for byte in AWKWARD.encode()]
    merges = list(dict.fromkeys(itertools.pairwise(letters)))
    tokens = ["<unk>", "<s>", "</s>", *spelt.values(), *map("".join, merges), "Ġpark"]
    vocabulary = {
        "tokens": tokens,
        "token_type": [3] * 3 + [1] * (len(tokens) - 3),
        "merges": list(map(" ".join, merges)),
    }
    metadata = {
        f"tokenizer.ggml.{key}": value for key, value in (vocabulary | {"pre": pre, "add_bos_token": None}).items()
    }
    file = changed(plain[1], tmp_path / "changed.gguf", metadata)
    words = words_of(file)
    assert words(AWKWARD).input_ids == llama_cpp.token_ids(file, AWKWARD, tmp_path)
    assert words.decode(words(AWKWARD, add_special_tokens=False).input_ids) == AWKWARD


@pytest.mark.parametrize("model_type", ["mistral", "gemma2"])
def test_sentencepiece_splits_as_llama_cpps(model_type, tmp_path):
    file = llama_cpp.from_model(tiny.model(model_type), tmp_path)
    for text in (AWKWARD, " ".join(corpora.texts(9))):
        assert words_of(file)(text).input_ids == llama_cpp.token_ids(file, text, tmp_path)


@pytest.mark.parametrize("change", [{"pre": "default"}, {"model": "rwkv"}, {"remove_extra_whitespaces": True}])
def test_an_unknown_tokenizer_is_refused_unless_another_is_given(plain, change, tmp_path):
    ((key, value),) = change.items()
    file = changed(plain[1], tmp_path / "changed.gguf", {f"tokenizer.ggml.{key}": value})
    with pytest.raises(OnnxLossError, match=f"({key} is not|is {value},).*Pass --tokenizer"):
        words_of(file)
    assert hf_tokenizer.load(Origin(str(file)), str(plain[1].parent / "source")).can_be_saved


@pytest.mark.slow
def test_compare_shows_each_models_own_format_and_size(plain, tmp_path):
    source, file = plain[0], llama_cpp.quantise(plain[1], "Q4_0")
    conversation = [{"role": "user", "content": "the cat sat"}, {"role": "assistant", "content": "on the mat"}]
    result = onnxloss.compare(plain[1].parent / "source", file, [conversation], chat=True, also=plain[1])
    quantised, halves = result.variants
    assert (result.passed, result.base_format, result.base_bytes) == (True, "fp32", 4 * source.num_parameters())
    assert (quantised.other_format, quantised.other_bytes) == ("GGUF Q4_0", file.stat().st_size)
    assert quantised.other_bits_per_weight == 8 * file.stat().st_size / source.num_parameters()
    assert halves.other_format == "GGUF F16" and halves.kl_mean < 1e-6 < quantised.kl_mean
    assert [notice.kind for notice in quantised.notices] == ["gguf-weights"]


@pytest.mark.slow
def test_a_gate_excuses_llama_cpps_added_spaces_and_no_other_split(tmp_path):
    good, source = llama_cpp.from_model(tiny.model("mistral", sliding_window=None), tmp_path), tmp_path / "source"
    words = transformers.AutoTokenizer.from_pretrained(source)
    words.backend_tokenizer.normalizer = None
    words.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words.backend_tokenizer).save_pretrained(source)
    scores = gguf.GGUFReader(good).fields["tokenizer.ggml.scores"].contents()
    bad = changed(good, tmp_path / "bad.gguf", {"tokenizer.ggml.scores": [-score for score in scores]})
    result = onnxloss.compare(source, good, " " + "</s>".join(corpora.texts(3)), also=bad, max_kl=1e-6)
    excused, failed = result.variants
    assert excused.passed and [notice.kind for notice in excused.notices] == ["other-spaces"]
    assert not failed.passed and "The tokenizers differ" in failed.failures[0]
