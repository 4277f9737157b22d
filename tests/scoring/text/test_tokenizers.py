"""Properties that hold for any tokenizer, against AutoTokenizer and PyTorch. `make test-tokenizers` tries more text."""

import contextlib
import functools
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from hypothesis import assume, example, given
from hypothesis import strategies as st
from transformers.convert_slow_tokenizer import bytes_to_unicode

import onnxloss
from support import tokenizer_family as family

pytestmark = pytest.mark.filterwarnings("ignore::onnxloss.OnnxLossWarning")

REAL = [
    "gpt2",
    "EleutherAI/pythia-70m",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
]
KNOWN = ["the", " cat", " sat", " Par", "is", "at", " ", "  ", "\n", ".", "12", "T", "here"]  # to every tokenizer
ODD = ["é", "e\u0301", "ř", "下", "雨", "🙂", "ﬁ", "\t", "\u00a0", "</s>", "<x>", "<|endoftext|>", "\r\n"]
ODD_TEXT = "Dvořák 下雨  1 a</s>b "


def texts(pieces=(*KNOWN, *ODD), fewest=0, most=5):
    return st.lists(st.sampled_from(pieces), min_size=fewest, max_size=most).map("".join)


class Made(SimpleNamespace):
    def __repr__(self):
        return self.name


@pytest.fixture(scope="module", params=[*family.MEMBERS, *REAL])
def made(request, tmp_path_factory):
    return make(request.param, tmp_path_factory.getbasetemp())


@functools.cache
def make(name, parent):
    folder = Path(tempfile.mkdtemp(dir=parent))
    source = name if name in REAL else family.write(name, folder / "tokenizer")
    words = transformers.AutoTokenizer.from_pretrained(source)
    if "dropout" in name:
        words.backend_tokenizer.model.dropout = None
    torch_model = family.Model(len(words))
    file = torch_model.write(folder / "theirs")
    model = onnxloss.load(onnxloss.attach(file, folder / "ours", tokenizer=source), threads=1)
    with_a = words("a", return_special_tokens_mask=True)
    front = with_a.input_ids[: with_a.special_tokens_mask.index(0)]
    return Made(name=name, source=source, file=file, words=words, torch=torch_model, model=model, front=front)


def own_ids(made, text):
    return made.words(text, add_special_tokens=False).input_ids


def prefix_ids(made):
    """As lm-eval chooses. A tokenizer that names neither gets the BOS of the model's config."""
    return [next(token for token in (made.words.bos_token_id, made.words.eos_token_id, 7) if token is not None)]


@given(text=texts())
@example(text=ODD_TEXT)
def test_the_ids_and_their_losses_are_those_of_transformers_on_every_run(made, text):
    assume(not made.front or own_ids(made, text)[:1] != made.front[:1])  # that gets no second BOS, on purpose
    ids = made.words(text).input_ids
    for score in made.model.score([text, text], per_token=True):
        assert [token.id for token in score.per_token] == ids[1 if made.front else 0 :]
        assert (score.nll or 0) == pytest.approx(made.torch.losses(ids).sum() if ids else 0, abs=1e-3)


@given(text=texts())
@example(text=ODD_TEXT)
def test_tokens_join_to_the_text_and_words_share_out_their_losses(made, text):
    own = own_ids(made, text)
    assume(own and own[:1] != (made.front or prefix_ids(made))[:1])
    (score,) = made.model.score(text, bos=True, per_token=True, per_word=True)
    tokens = score.per_token[max(len(made.front) - 1, 0) :][: len(own)]
    assert ([token.id for token in tokens], "".join(token.token for token in tokens)) == (own, text)
    assert [word.word for word in score.per_word] == text.split()
    if text.strip():
        losses = made.torch.losses((made.front or prefix_ids(made)) + own)[-len(own) :]
        assert sum(word.loss or 0 for word in score.per_word) == pytest.approx(losses.sum(), abs=1e-3)
        assert all(word.loss != 0 for word in score.per_word)


@given(context=texts(KNOWN), continuation=texts(KNOWN, fewest=1, most=3))
@example(context="the Par", continuation="is")
@example(context="the cat", continuation=" sat")
@example(context="the c", continuation="at sat")
def test_the_scored_tokens_spell_the_whole_continuation(made, context, continuation):
    assume(continuation.strip())
    (score,) = made.model.score([continuation], contexts=[context], per_token=True)
    scored, whole = [token.id for token in score.per_token], own_ids(made, context + continuation)
    # A line break stays context, unless a token spans its end.
    kept = [own_ids(made, context.rstrip(" ")), own_ids(made, context.rstrip())]
    kept = [whole[: -len(scored)]] * (whole[-len(scored) :] == scored) + kept
    context_ids = next(ids for ids in kept if made.words.decode(ids + scored) == made.words.decode(whole))
    assert made.words.decode(context_ids).rstrip() == made.words.decode(kept[-1]).rstrip()
    assert "".join(token.token for token in score.per_token) == continuation
    lead_in = made.front + context_ids or prefix_ids(made)
    (result,) = made.model.loglikelihood([(context, continuation)])
    expected = made.torch.losses(lead_in + scored)[len(lead_in) - 1 :]
    assert (result.logprob, result.tokens) == (pytest.approx(-expected.sum(), abs=1e-3), len(scored))


@given(context=texts(), continuation=texts(fewest=1, most=3))
@example(context="ř", continuation="\t")
def test_no_continuation_is_free(made, context, continuation):
    with contextlib.suppress(onnxloss.OnnxLossError):  # for one that the tokenizer drops whole
        (result,) = made.model.loglikelihood([(context, continuation)])
        assert result.tokens > 0 > result.logprob
        return
    assert own_ids(made, continuation) in ([], made.front, prefix_ids(made))


def byte_counts(made, ids):
    """From the vocabulary, for a tokenizer that neither normalises nor adds a space."""
    names = made.words.convert_ids_to_tokens(ids)
    if "fallback" not in made.name:
        return [sum(character in bytes_to_unicode().values() for character in name) for name in names]
    return [1 if name.startswith("<0x") else len(name.replace("▁", " ").encode()) for name in names]


@given(text=texts((*KNOWN, "é", "ř", "下", "雨", "🙂"), fewest=12, most=30), window=st.integers(3, 8))
def test_bytes_are_those_of_the_scored_tokens(made, text, window):
    text = "The" + text + "."
    ids = made.words(text).input_ids
    assume(len(ids) > 2 * window)
    scored = text[0 if made.front else made.words(text, return_offsets_mapping=True).offset_mapping[0][1] :]
    by_windows = [made.model.perplexity(text, window=window, stride=window, max_windows=count) for count in (1, 2, 99)]
    assert by_windows[0].bytes <= by_windows[1].bytes <= by_windows[2].bytes == len(scored.encode())
    assert by_windows[0].words <= by_windows[1].words <= by_windows[2].words == len(scored.split())
    if made.name not in ("bytes", "fallback", "gpt2", "FacebookAI/roberta-base"):
        return
    counts = np.where(np.isin(ids, made.words.all_special_ids), 0, byte_counts(made, ids))
    counts[1] -= made.name == "fallback"  # its first token has a space that the text lacks
    windows = counts[: len(ids) // window * window].reshape(-1, window)
    assert by_windows[1].bytes == counts[1 : 2 * window - 1].sum()
    for protocol, first in (("gptq", 1), ("run-clm", 1), ("llama.cpp", window // 2 + 1)):
        assert made.model.perplexity(text, protocol=protocol, window=window).bytes == windows[:, first:].sum()


def test_bos_and_no_bos_are_obeyed(made):
    text, ids = "the cat sat on the mat", made.words("the cat sat on the mat").input_ids
    bare = ids[len(made.front) :]
    for bos, expected in ((None, ids), (False, bare), (True, (made.front or prefix_ids(made)) + bare)):
        assert made.model.perplexity(text, bos=bos).nll == pytest.approx(made.torch.losses(expected).sum(), abs=1e-3)
    in_windows = sum(made.torch.losses(bare[start : start + 3]).sum() for start in range(0, len(bare) - 1, 2))
    assert made.model.perplexity(text, bos=False, window=3, stride=3).nll == pytest.approx(in_windows, abs=1e-3)


def assert_same_tokens(made, model):
    ids = made.words(ODD_TEXT).input_ids
    assert model.perplexity(ODD_TEXT).nll == pytest.approx(made.torch.losses(ids).sum(), abs=1e-3)
    expected = made.torch.losses(prefix_ids(made) + ids).sum()
    assert model.perplexity(ODD_TEXT, protocol="lm-eval").nll == pytest.approx(expected, abs=1e-3)


def test_attach_reads_the_same_files_alike_however_they_are_given(made, tmp_path, monkeypatch):
    assert_same_tokens(made, made.model)
    if made.name in REAL:
        return
    together = shutil.copytree(made.source, shutil.copytree(made.file.parent, tmp_path / "all"), dirs_exist_ok=True)
    for hidden in ([], ["transformers"]):
        for name in hidden:
            monkeypatch.setitem(sys.modules, name, None)
        by_file = onnxloss.attach(made.file, tmp_path / "by file", tokenizer=made.source / "tokenizer.json")
        assert_same_tokens(made, onnxloss.load(by_file))
        assert_same_tokens(made, onnxloss.load(onnxloss.attach(together, tmp_path / "beside")))


@pytest.mark.parametrize("made", ["bytes, dropout", "fallback, legacy"], indirect=True)
def test_export_reads_them_alike_too(made, tmp_path):
    folder = onnxloss.export(made.torch, tmp_path / "out", tokenizer=made.source / "tokenizer.json", context=64)
    assert_same_tokens(made, onnxloss.load(folder))


@given(runs=st.lists(st.tuples(st.sampled_from([*KNOWN, *ODD]), st.integers(1, 60)), max_size=40))
def test_long_text_is_tokenised_in_sections_with_the_same_result(made, runs):
    text = "a" + "".join(piece * count for piece, count in runs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onnxloss.scoring.text.sections._SECTION_CHARACTERS", 400)
        patch.setattr("onnxloss.scoring.text.sections._OVERLAP_CHARACTERS", 200)
        found = made.model.tokenizer.split(text)
    expected = made.words(text, add_special_tokens=False, return_offsets_mapping=True)
    assert found.ids.tolist() == expected.input_ids
    assert list(map(tuple, found.offsets.tolist())) == expected.offset_mapping
