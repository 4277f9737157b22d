"""The model arguments of lm-eval's `hf` backend, and its corner cases, against that backend."""

import shutil

import peft
import pytest
import tokenizers
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM

import onnxloss
from onnxloss.lm_eval import OnnxLossLM
from support import corpora, tiny, truth

PAIRS = [("the cat", " sat down"), ("", "the cat"), ("<s>the", " dog "), ("ends in space ", "x")]
TEXTS = [("the cat sat on the mat",), ("<s>the dog",)]


def ask(backend, kind, arguments):
    return getattr(backend, kind)([Instance(kind, {}, each, 0) for each in arguments])


def assert_same_scores(ours, theirs, tolerance=1e-3):
    expected = [logprob for logprob, _ in ask(theirs, "loglikelihood", PAIRS)]
    assert [logprob for logprob, _ in ask(ours, "loglikelihood", PAIRS)] == pytest.approx(expected, abs=tolerance)
    expected = ask(theirs, "loglikelihood_rolling", TEXTS)
    assert ask(ours, "loglikelihood_rolling", TEXTS) == pytest.approx(expected, abs=tolerance)


@pytest.fixture
def twins(mistral, tmp_path):
    """Copies of the tiny Mistral's checkpoint and of its exported folder, to change alike."""
    return [shutil.copytree(folder, tmp_path / folder.name) for folder in (mistral.source, mistral.folder)]


@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(
    "arguments",
    [{}, {"add_bos_token": True}, {"add_bos_token": False}, {"prefix_token_id": 2, "max_length": 12}],
    ids=str,
)
def test_the_arguments_that_change_the_tokens(twins, template, arguments):
    for folder in twins:
        stored = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        special_tokens = [("<s>", 1), ("</s>", 2)]
        stored.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=special_tokens)
        stored.save(str(folder / "tokenizer.json"))
    source, folder = map(str, twins)
    assert_same_scores(OnnxLossLM(folder, **arguments), HFLM(source, device="cpu", **arguments))


def test_the_usual_arguments_and_the_default_device(gpt2, exported):
    usual = {
        "revision": "main",
        "device": "cuda:0",
        "batch_size": "auto",
        "parallelize": False,
        "trust_remote_code": True,
    }
    theirs = HFLM(str(gpt2.source), device="cpu")
    with pytest.warns(onnxloss.OnnxLossWarning, match="Running on the CPU"):
        assert_same_scores(OnnxLossLM(str(gpt2.folder), dtype=torch.float32, **usual), theirs)
    half = exported("gpt2", precision="fp16").folder
    assert_same_scores(OnnxLossLM(str(half.parent), subfolder=half.name, dtype="float16"), theirs, tolerance=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dtype": "float16"}, "stored in fp32"),
        ({"revision": 143000}, "not from there"),
        ({"peft": "adapter", "revision": "v2"}, "leave out revision"),
        ({"rope_theta": 5}, "no model argument 'rope_theta'"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(gpt2, arguments, message):
    with pytest.raises(onnxloss.OnnxLossError, match=message):
        OnnxLossLM(str(gpt2.folder), **arguments)


def test_an_adapter(gpt2, tmp_path):
    """The vocabulary is the tokenizer's size, since `hf` would cut a larger one down to that."""
    (base := tiny.model("gpt2", vocab_size=len(gpt2.words), n_layer=1)).save_pretrained(tmp_path / "base")
    gpt2.words.save_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True))
    adapted.save_pretrained(tmp_path / "adapter")
    arguments = {"pretrained": str(tmp_path / "base"), "peft": str(tmp_path / "adapter"), "device": "cpu"}
    assert_same_scores(OnnxLossLM(**arguments), HFLM(**arguments))


def test_an_adapter_on_a_padded_vocabulary_draws_a_warning(gpt2, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(gpt2.source)
    peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True)).save_pretrained(tmp_path)
    with pytest.warns(onnxloss.OnnxLossWarning, match="cuts the model's vocabulary"):
        OnnxLossLM(str(gpt2.source), peft=str(tmp_path))


def test_a_continuation_that_merges_with_its_context_fails_as_in_hf(gpt2):
    with pytest.raises(AssertionError):
        ask(HFLM(str(gpt2.source), device="cpu"), "loglikelihood", [("the ca", "t")])
    with pytest.raises(onnxloss.OnnxLossError, match="a continuation of 0"):
        ask(OnnxLossLM(str(gpt2.folder)), "loglikelihood", [("the ca", "t")])


def test_generation_stops_at_each_eos_id(mistral, twins):
    ids = mistral.words("the cat").input_ids
    for _ in range(3):
        ids.append(truth.logits(mistral.torch, ids)[-1].argmax().item())
    for folder in twins:
        (folder / "generation_config.json").write_text(f'{{"eos_token_id": [2, {ids[-1]}]}}')
    source, folder = map(str, twins)
    request = [("the cat", {"until": [], "max_gen_toks": 12})]
    (expected,) = ask(HFLM(source, device="cpu"), "generate_until", request)
    assert ask(OnnxLossLM(folder), "generate_until", request) == [expected]
    assert mistral.words.decode(ids[-3:]).startswith(expected)


def test_the_models_repetition_penalty_is_applied(twins):
    source, folder = map(str, twins)
    requests = [(text, {"until": [], "max_gen_toks": 24}) for text in corpora.texts(3)]
    plain = ask(HFLM(source, device="cpu"), "generate_until", requests)
    for twin in twins:
        (twin / "generation_config.json").write_text('{"eos_token_id": 2, "repetition_penalty": 1.1}')
    expected = ask(HFLM(source, device="cpu"), "generate_until", requests)
    assert ask(OnnxLossLM(folder), "generate_until", requests) == expected != plain


def test_a_generation_setting_that_cannot_be_applied_is_refused(twins):
    for folder in twins:
        (folder / "generation_config.json").write_text('{"eos_token_id": 2, "no_repeat_ngram_size": 2}')
    source, folder = map(str, twins)
    settings = {"until": [], "max_gen_toks": 6}
    with pytest.raises(onnxloss.OnnxLossError, match=r"Set no_repeat_ngram_size to 0 .* --allow generation-settings"):
        ask(OnnxLossLM(folder), "generate_until", [("the cat", settings)])
    as_advised = [("the cat", settings | {"no_repeat_ngram_size": 0})]
    expected = ask(HFLM(source, device="cpu"), "generate_until", as_advised)
    assert ask(OnnxLossLM(folder), "generate_until", as_advised) == expected
    allowing = OnnxLossLM.create_from_arg_string(f"pretrained={folder},allow=generation-settings+unknown-role")
    assert ask(allowing, "generate_until", [("the cat", settings)]) == expected
    assert [notice.kind for notice in allowing.notices] == ["generation-settings"]


def test_a_window_as_long_as_longropes_switch(longrope):
    text = "0123456789" * 4
    theirs = HFLM(longrope.torch, tokenizer=tiny.tokenizer(), max_length=16)
    (expected,) = ask(theirs, "loglikelihood_rolling", [(text,)])
    assert longrope.model.perplexity(text, protocol="lm-eval", window=16).nll == pytest.approx(-expected, abs=1e-3)
    ((expected, _),) = ask(theirs, "loglikelihood", [(text[:12], text[:5])])
    assert longrope.model.loglikelihood([(text[:12], text[:5])])[0].logprob == pytest.approx(expected, abs=1e-3)


def test_sampling_follows_its_seed_and_not_its_batch(gpt2, tmp_path):
    settings = {"until": [], "max_gen_toks": 8, "temperature": 1.0}
    requests = [("the cat", settings), ("the cat", settings), ("a dog", settings)]
    first = ask(OnnxLossLM(gpt2.model, seed=1), "generate_until", requests)
    assert len(set(first)) == 3
    assert ask(OnnxLossLM(gpt2.model, seed=1), "generate_until", requests[2:]) == first[2:]
    for seed in (2, 1):  # the cache gives back neither the other seed's texts, nor one text for both repeats
        found = ask(CachingLM(OnnxLossLM(gpt2.model, seed=seed), str(tmp_path / "a.db")), "generate_until", requests)
        assert (found == first) == (seed == 1)
    likeliest = [("the cat", settings | {"top_k": 1})]
    greedy = ask(HFLM(str(gpt2.source), device="cpu"), "generate_until", [("the cat", settings | {"temperature": 0.0})])
    assert ask(OnnxLossLM(gpt2.model), "generate_until", likeliest) == greedy


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 1, "min_p": 0.1}, "cannot apply min_p=0.1"),
        ({"stop": ["a"]}, "cannot apply stop="),
        ({"max_length": 2}, "counts the prompt"),
        ({"do_sample": True}, "needs a temperature"),
        ({"temperature": 1, "top_p": 2}, "top_p must be"),
    ],
    ids=str,
)
def test_other_settings_are_refused_by_name(gpt2, settings, message):
    with pytest.raises(onnxloss.OnnxLossError, match=message):
        ask(OnnxLossLM(gpt2.model), "generate_until", [("the cat", {"max_gen_toks": 3, **settings})])
