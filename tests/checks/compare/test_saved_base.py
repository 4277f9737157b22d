"""`compare --save-base`, and how little of the models a comparison holds."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import torch

import onnxloss
from onnxloss import OnnxLossError
from onnxloss.runtime.runner import Runner
from support import corpora, tiny, truth

TEXTS = corpora.texts(50)
CHATS = [[{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}] for text in TEXTS[:3]]
FIGURES = ("base_perplexity", "base_bits_per_byte", "kl_mean", "kl_mean_stderr", "kl_p999", "tokens")


def pytorchs_kl(base, other, rows):
    pairs = ([truth.logits(model, ids)[:-1].log_softmax(-1) for model in (base, other)] for ids in rows)
    return torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).numpy()


@pytest.fixture
def saved(gpt2, tmp_path):
    onnxloss.compare(gpt2.folder, gpt2.folder, TEXTS[:4], save_base=tmp_path / "gpt2.base")
    return tmp_path / "gpt2.base"


def test_a_saved_base_gives_pytorchs_kl_once_the_base_is_gone(gpt2, exported, cli, tmp_path):
    other, base = exported("mistral"), shutil.copytree(gpt2.folder, tmp_path / "base")
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    cli("compare", base, base, tmp_path / "texts.jsonl", "--save-base", tmp_path / "saved")
    shutil.rmtree(base)

    flags = ("--also", gpt2.folder, "--max-kl", 1e-6, "--html", tmp_path / "page.html", "--json")
    differing, same = cli("compare", tmp_path / "saved", other.folder, *flags, status=1).json()["variants"]
    rows = [gpt2.words(text).input_ids for text in TEXTS]
    assert max(map(len, rows)) <= tiny.CONTEXT and sum(map(len, rows)) > 1024
    expected = pytorchs_kl(gpt2.torch, other.torch, rows)
    assert (differing["kl_mean"], differing["kl_p999"]) == pytest.approx(
        (expected.mean(), np.quantile(expected, 0.999)), rel=1e-4
    )
    losses = np.concatenate([truth.losses(gpt2.torch, ids) for ids in rows])
    assert differing["base_perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-5)
    assert (differing["passed"], same["passed"], same["kl_max"]) == (False, True, 0)
    assert (same["base_name"], same["base_tokens_per_second"]) == ("base", None)


@pytest.mark.parametrize(
    ("made", "text", "options"),
    [
        ({"precision": "int8"}, " ".join(TEXTS), {"window": 32, "stride": 8, "max_windows": 9}),
        ({"precision": "fp16"}, " ".join(TEXTS), {"protocol": "llama.cpp", "window": 32}),
        ({"model_type": "llama", "chat": True}, CHATS, {"chat": True}),
        ({"model_type": "bert", "task": "masked"}, TEXTS[:3], {}),
        ({"model_type": "t5", "task": "seq2seq"}, TEXTS[:3], {"contexts": TEXTS[3:6]}),
    ],
    ids=["int8", "fp16", "chat", "masked", "seq2seq"],
)
@pytest.mark.long
def test_it_stands_for_any_base_and_protocol(exported, made, text, options, tmp_path):
    folder = exported(**made).folder
    direct = onnxloss.compare(folder, folder, text, save_base=tmp_path / "saved", **options)
    later = onnxloss.compare(tmp_path / "saved", folder)
    assert [getattr(later, name) for name in FIGURES] == pytest.approx(
        [getattr(direct, name) for name in FIGURES], rel=1e-6, abs=1e-6
    )
    assert later.passed and later.kl_max < 1e-6 and later.method == direct.method


def test_it_grows_by_the_width_of_the_model_and_not_by_its_vocabulary(gpt2, saved, tmp_path):
    result = onnxloss.compare(gpt2.folder, gpt2.folder, TEXTS, save_base=tmp_path / "longer")
    more_tokens = result.tokens - onnxloss.compare(saved, gpt2.folder).tokens
    growth = (tmp_path / "longer").stat().st_size - saved.stat().st_size
    assert 4 * gpt2.torch.config.n_embd <= growth / more_tokens < 4 * gpt2.torch.config.n_embd + 64


def test_no_damage_gives_another_figure(gpt2, saved, tmp_path):
    whole, random = saved.read_bytes(), np.random.default_rng(0)
    expected, refused = onnxloss.compare(saved, gpt2.folder).base_perplexity, 0
    places = [*random.integers(48, len(whole), 12), *random.integers(len(whole) - 600, len(whole), 12)]
    changed = [whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :] for place in places]
    for content in [whole[:-1], whole[: len(whole) // 2], *changed]:
        (tmp_path / "damaged").write_bytes(content)
        try:
            assert onnxloss.compare(tmp_path / "damaged", gpt2.folder).base_perplexity == expected
        except OnnxLossError as error:
            assert "is damaged" in str(error)
            refused += 1
    assert refused >= 14


def test_what_does_not_fit_it_is_refused(gpt2, bert, saved, cli, tmp_path):
    with pytest.raises(OnnxLossError, match="Leave out the text and --window"):
        onnxloss.compare(saved, gpt2.folder, "text", window=8)
    with pytest.raises(OnnxLossError, match="Give models of one task"):
        onnxloss.compare(saved, bert.folder)
    with pytest.raises(OnnxLossError, match="Give a text"):
        onnxloss.compare(gpt2.folder, gpt2.folder)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(OnnxLossError, match="is no saved base, so it was left alone"):
        onnxloss.compare(gpt2.folder, gpt2.folder, "some text", save_base=tmp_path / "notes.txt")
    with zipfile.ZipFile(tmp_path / "later", "w") as archive:
        archive.writestr("onnxloss-base.json", '{"format_version": 2}')
    with pytest.raises(OnnxLossError, match="has format version 2"):
        onnxloss.compare(tmp_path / "later", gpt2.folder)


def test_only_one_body_is_in_memory_at_a_time(gpt2, mistral, longrope, monkeypatch):
    runners, most_open, run_bodies = set(), [], Runner.run_bodies

    def watched(runner, batches):
        runners.add(runner)
        states = run_bodies(runner, batches)
        most_open.append(sum(own.is_open for own in runners))
        return states

    monkeypatch.setattr(Runner, "run_bodies", watched)
    onnxloss.compare(gpt2.folder, mistral.folder, TEXTS[:3], also=longrope.folder)
    assert (len(runners), max(most_open)) == (3, 1)
