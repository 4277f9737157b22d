"""A gate may fail a good model, and never passes a bad one. The truth is PyTorch's, in float64."""

import functools
import math
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import tokenizers
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import onnxloss
from onnxloss.checks.parity import cases
from support import chats, corpora, tiny, toys
from support.toys import Toy

KINDS = {
    "sound": {},
    "short": {"context": 16},
    "slightly off": {"head_noise": 0.02},
    "damaged head": {"head_noise": 0.3},
    "wrong late": {"late_noise": 1.0},
    "wrong very late": {"late_noise": 1.0, "sound_tokens": 40, "context": 48},
    "padded": {"extra_ids": 5},
    "heavy extra ids": {"extra_ids": 2, "extra_logit": 4.5},
    "heavy and damaged": {"extra_ids": 1, "extra_logit": 6.0, "head_noise": 0.1, "context": 32},
}
WORDS = tiny.tokenizer()
kinds = st.sampled_from(sorted(KINDS))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(kind):
        toy = Toy(**KINDS[kind])
        return SimpleNamespace(toy=toy, model=toy.attached(tmp_path_factory.mktemp("toy") / kind))

    return make


def true_figures(base, other, texts):
    shared, window = min(len(base.bias), len(other.bias)), min(base.context, other.context)
    kl, unshared, same, change = [], [], [], []
    for ids, done in (own for text in texts for own in toys.windows(WORDS(text).input_ids, window)):
        full_p, full_q = (toy.log_probs(ids)[done:] for toy in (base, other))
        mass_p, mass_q = (np.logaddexp.reduce(full[:, :shared], axis=1, keepdims=True) for full in (full_p, full_q))
        p, q = full_p[:, :shared] - mass_p, full_q[:, :shared] - mass_q
        kl += list((np.exp(p) * (p - q)).sum(1))
        unshared += list(-mass_p[:, 0] - mass_q[:, 0])
        same += list(full_p.argmax(1) == full_q.argmax(1))
        change += list((other.losses(ids) - base.losses(ids))[done:])
    return {
        "kl_mean": np.mean(kl),
        "kl_unshared": np.mean(unshared),
        "top1_agreement": np.mean(same),
        "perplexity_ratio": math.exp(np.mean(change)),
        "tokens": len(kl),
        "window": window,
    }


@settings(max_examples=40)
@given(
    base=kinds,
    others=st.lists(kinds, min_size=1, max_size=3),
    seed=st.integers(0, 99),
    max_kl=st.sampled_from([None, 0.001, 0.02, 0.3]),
    max_rise=st.sampled_from([None, 0.5, 20]),
)
@example(base="heavy extra ids", others=["damaged head"], seed=0, max_kl=0.02, max_rise=None)
@example(base="heavy extra ids", others=["sound"], seed=0, max_kl=0.02, max_rise=None)
@example(base="sound", others=["wrong late", "short"], seed=0, max_kl=0.02, max_rise=None)
def test_each_models_figures_and_verdict_are_its_own(made, base, others, seed, max_kl, max_rise):
    """The truth knows of one pair at a time, so neither the other models nor their order can matter."""
    texts = corpora.texts(3, seed)
    first, *also = (made(kind).model for kind in others)
    result = onnxloss.compare(made(base).model, first, texts, also=also, max_kl=max_kl, max_ppl_increase=max_rise)
    verdicts = []
    for kind, found in zip(others, result.each_model, strict=True):
        expected = true_figures(made(base).toy, made(kind).toy, texts)
        kl, rise = expected["kl_mean"] + expected["kl_unshared"], 100 * (expected["perplexity_ratio"] - 1)
        verdicts.append(kl <= (max_kl or math.inf) and rise <= (max_rise or math.inf))
        assert found.passed == verdicts[-1]
        assert {name: getattr(found, name) for name in expected} == pytest.approx(expected, rel=1e-4, abs=2e-6)
    assert result.passed == all(verdicts)


def test_a_head_that_quantises_its_input_is_judged_as_it_is_alone(made, gpt2, tmp_path):
    bare = Toy().write(tmp_path / "bare")
    quantize_dynamic(bare, bare.with_name("int8.onnx"), op_types_to_quantize=["MatMul"])
    arguments = (made("sound").model, onnxloss.load(bare.with_name("int8.onnx")), corpora.texts(40))
    beside = onnxloss.load(Toy().write(tmp_path / "beside"), batch_tokens=64)
    alone, (among_others, *_) = onnxloss.compare(*arguments), onnxloss.compare(*arguments, also=[beside]).variants
    assert 0 < among_others.kl_mean == alone.kl_mean


def test_a_narrower_window_is_shown_with_the_bases_figures_in_it(made, cli, tmp_path):
    base, wrong, short = (made(kind).model.folder for kind in ("wrong late", "sound", "short"))
    text, page = " ".join(corpora.texts(3)), tmp_path / "a.html"
    out = cli("compare", base, wrong, "-", "--also", short, "--html", page, input=text).out
    ids, toy = WORDS(text).input_ids, made("wrong late").toy
    expected = [np.concatenate([toy.losses(own)[done:] for own, done in toys.windows(ids, size)]) for size in (64, 16)]
    (line,) = (line for line in out.splitlines() if line.startswith("Perplexity of the base"))
    assert list(map(float, line.split()[4:])) == pytest.approx([math.exp(own.mean()) for own in expected], rel=1e-5)
    assert all("short: Its context length is 16" in shown for shown in (out, page.read_text()))


@given(kind=kinds, seed=st.integers(0, 99))
def test_check_fails_every_model_that_is_past_its_tolerance(made, kind, seed):
    toy = made(kind).toy
    reference = Toy(context=toy.context, extra_ids=KINDS[kind].get("extra_ids", 0))
    ids = np.random.default_rng(seed).integers(0, tiny.VOCABULARY, toy.context).tolist()
    is_sound = np.abs(toy.losses(ids) - reference.losses(ids)).max() < 1e-4
    assert is_sound == (kind in ("sound", "short", "padded"))
    assert checked(made(kind).model.folder, toy.context, len(toy.bias) - tiny.VOCABULARY) == is_sound


@functools.cache
def checked(folder, context, extra_ids):
    return onnxloss.check(folder, Toy(context, extra_ids)).passed


def letters(add_bos):
    """One token for each ASCII character."""
    names = {"<unk>": 0, "<s>": 1, "</s>": 2} | {chr(code): code for code in range(3, 128)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(names, [], unk_token="<unk>"))
    if add_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def test_the_same_weights_have_the_same_bits_per_byte_whoever_adds_bos(made, tmp_path):
    words, texts = tiny.tokenizer(add_bos=True), corpora.texts(20)
    words.add_tokens(["another vocabulary"])
    result = onnxloss.compare(made("padded").model, Toy(extra_ids=5).attached(tmp_path / "bos", words), texts)
    nll = sum(made("padded").toy.losses(words(text).input_ids).sum() for text in texts)
    expected = nll / math.log(2) / len("".join(texts))
    assert (result.base_bits_per_byte, result.other_bits_per_byte) == pytest.approx((expected, expected), rel=1e-5)


@pytest.fixture(scope="module")
def by_letters(tmp_path_factory):
    return Toy().attached(tmp_path_factory.mktemp("toy") / "letters", letters(add_bos=False))


@given(seed=st.integers(0, 99), unreadable=st.sampled_from(["", "é"]))
def test_two_vocabularies_are_judged_on_the_same_text(made, by_letters, seed, unreadable):
    """The base leaves its first token unscored, so the other must not count the letters of that either."""
    texts, toy = [text[:40] + unreadable for text in corpora.texts(4, seed)], made("sound").toy
    base_nll = other_nll = size = 0
    for text in texts:
        ids = WORDS(text).input_ids
        skipped = len(WORDS.decode(ids[:1]))
        base_nll += toy.losses(ids).sum()
        other_nll += toy.losses(letters(False)(text).input_ids)[skipped - 1 :].sum()
        other_nll += len(unreadable.encode()) * math.log(256)
        size += len(text.encode()) - skipped
    result = onnxloss.compare(made("sound").model, by_letters, texts)
    found = (result.base_bits_per_byte, result.other_bits_per_byte)
    assert found == pytest.approx(np.array([base_nll, other_nll]) / math.log(2) / size, rel=1e-5)


@given(seed=st.integers(0, 99))
def test_bytes_and_words_are_those_that_were_scored(made, seed):
    texts, toy = [text[:60] for text in corpora.texts(5, seed)], made("sound").toy
    rows = [WORDS(text).input_ids for text in texts]
    nll, scored = sum(toy.losses(ids).sum() for ids in rows), [WORDS.decode(ids[1:]) for ids in rows]
    result = made("sound").model.perplexity(texts)
    assert result.bits_per_byte == pytest.approx(nll / math.log(2) / len("".join(scored)), rel=1e-5)
    assert math.log(result.word_perplexity) == pytest.approx(nll / len(" ".join(scored).split()), rel=1e-5)


def bootstrap(groups):
    """The standard deviation of exp(mean), over draws of whole groups."""
    sums, sizes = np.array([(own.sum(), len(own)) for own in groups]).T
    drawn = np.random.default_rng(0).integers(0, len(groups), (4000, len(groups)))
    return np.exp(sums[drawn].sum(1) / sizes[drawn].sum(1)).std()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("unit", ["document", "window"])
def test_standard_errors_agree_with_a_bootstrap(made, unit, seed):
    """Each text repeats a few words of its own, so its tokens are far from independent."""
    texts = [" ".join(text.split()[:2] * (20 + number)) for number, text in enumerate(corpora.texts(60, seed))]
    texts = texts if unit == "document" else [" ".join(texts)]
    base, other = made("sound"), made("slightly off")

    def groups(toy):
        by_text = [[toy.losses(ids)[done:] for ids, done in toys.windows(WORDS(t).input_ids, 64)] for t in texts]
        return list(map(np.concatenate, by_text)) if unit == "document" else by_text[0]

    alone, compared = base.model.perplexity(texts), onnxloss.compare(base.model, other.model, texts)
    changes = [theirs - ours for ours, theirs in zip(groups(base.toy), groups(other.toy), strict=True)]
    assert alone.perplexity_stderr == pytest.approx(bootstrap(groups(base.toy)), rel=0.08)
    assert compared.perplexity_ratio_stderr == pytest.approx(bootstrap(changes), rel=0.08)
    assert alone.stderr_unit == compared.stderr_unit == unit


def four_bits(toy, folder):
    file = toy.write(folder)
    quantiser = MatMulNBitsQuantizer(onnx.load(file), block_size=16)
    quantiser.process()
    quantiser.model.save_model_to_file(str(file))
    return file


def knowing(**damage):
    """As in a trained model, ids that text does not hold are unlikely, and four bits cost more on those."""
    toy, in_text = Toy(**damage), {token_id for text in cases.PROSE for token_id in WORDS(text).input_ids}
    rare = sorted(set(range(tiny.VOCABULARY)) - in_text)
    toy.head.data *= 5.5
    toy.head.data[:, rare] *= 4
    toy.bias.data[rare] = -150
    return toy


def test_check_tells_a_lossy_file_from_a_broken_one(tmp_path):
    report = onnxloss.check(four_bits(knowing(), tmp_path / "lossy"), knowing())
    assert (report.precision, report.passed) == ("int4", True)
    for damage in ({"head_noise": 0.3}, {"late_noise": 0.5}, {"late_noise": 1.0, "sound_tokens": 56}):
        assert not onnxloss.check(four_bits(knowing(**damage), tmp_path / str(damage)), knowing()).passed


def test_no_mean_error_past_the_users_tolerance_passes(tmp_path):
    toy, file = Toy(), four_bits(Toy(), tmp_path / "lossy")
    report = onnxloss.check(file, toy, tolerance=1)
    on_text = max(case.error for case in report.cases if "real text" in case.name)
    (long_row,) = (case.error for case in report.cases if case.name.startswith("runner") and "full" in case.name)
    assert report.passed and not onnxloss.check(file, toy, tolerance=0.9 * min(on_text, long_row)).passed


def test_one_long_document_among_short_ones_keeps_the_error_of_its_windows(made):
    long, toy = " ".join(corpora.texts(40)), made("sound").toy
    texts = [long, *corpora.texts(12, seed=1)]
    groups = [toy.losses(ids)[done:] for text in texts for ids, done in toys.windows(WORDS(text).input_ids, 64)]
    assert made("sound").model.perplexity(texts).perplexity_stderr >= 0.92 * bootstrap(groups)


def test_two_chat_templates_are_judged_on_the_contents_that_both_write(tmp_path):
    """The other's template leaves out the first reply, and its tokenizer cannot read all of the second."""
    template = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content WHEN }}</s>{% endfor %}"
    template += "{{ '[a]' if add_generation_prompt }}"
    words, others, toy = tiny.tokenizer(), letters(add_bos=False), Toy()
    words.chat_template = template.replace("WHEN", "")
    others.chat_template = template.replace("WHEN", ".split('!')[-1]")
    talk = chats.conversation("1", "23!4", "5", "67é")
    base, other = toy.attached(tmp_path / "base", words), toy.attached(tmp_path / "other", others)
    result = onnxloss.compare(base, other, talk, chat=True)
    base_ids, other_ids = (own.apply_chat_template(talk).input_ids for own in (words, others))
    nlls = [toy.losses(base_ids)[-5:-1].sum(), toy.losses(other_ids)[-4:-1].sum() + 2 * math.log(256)]
    found = (result.base_bits_per_byte, result.other_bits_per_byte)
    assert found == pytest.approx(np.array(nlls) / math.log(2) / 4, rel=1e-5)
    assert other.perplexity(talk, chat=True).notices[-1].kind == "unreadable"
