"""Inputs that broke other tools, on each command that can meet them."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import tokenizers
import transformers

from support import corpora, tiny, truth

TEXT = "the cat sat on the mat"
SCORERS = ["perplexity", "score", "compare"]
READERS = [*SCORERS, "check"]


@pytest.fixture
def run(cli, tmp_path):
    """Any command on a model and some texts."""

    def run(command, model, texts=(TEXT,), *flags, file=None, status=0):
        (data := tmp_path / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        rest = {
            "compare": [model, file or data],
            "check": ["--text-file", file or data],
            "export": ["-o", tmp_path / "out"],
            "eval": ["--tasks", corpora.rolling_task(data)],
        }
        return cli(command, model, *rest.get(command, [file or data]), *flags, "--json", status=status)

    return run


@pytest.fixture(params=SCORERS)
def assert_losses(request, run):
    """That the command scores as many tokens as there are `losses`, and finds their mean."""

    def check(model, texts, losses, *flags):
        found, losses = run(request.param, model, texts, *flags).json(), np.concatenate(losses)
        assert (mean_loss(found), found["tokens"]) == (pytest.approx(losses.mean(), abs=1e-5), len(losses))

    return check


def mean_loss(found):
    return found["nll"] / found["tokens"] if "nll" in found else math.log(found["other_perplexity"])


def alone(made, *texts):
    return [truth.losses(made.torch, made.words(text).input_ids) for text in texts]


def truncate_and_pad(saved):
    saved.enable_truncation(3)
    saved.enable_padding(length=50, pad_id=2, pad_token="</s>")


def add_words(saved):
    saved.add_tokens([f"extra{number}" for number in range(100)])


def edit_tokenizer(folder, change):
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    change(saved)
    saved.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("batch_tokens", [8, 4096])
def test_a_final_eos_counts_and_tokens_weigh_alike_in_any_batch(assert_losses, gpt2, batch_tokens):
    texts = ["the cat</s>", "x" * 10, "yz" * 50]
    assert_losses(gpt2.folder, texts, alone(gpt2, *texts), "--batch-tokens", batch_tokens)


def test_empty_and_one_token_texts_leave_the_total_alone(assert_losses, gpt2):
    assert_losses(gpt2.folder, ["", TEXT, "a"], alone(gpt2, TEXT))


@pytest.mark.parametrize("command", SCORERS)
def test_a_corpus_of_only_those_is_an_error(run, gpt2, command):
    assert "Nothing to score" in run(command, gpt2.folder, ["", "a"], status=2).err


def test_one_token_past_the_context_and_past_the_attention_window(assert_losses, mistral):
    ids = mistral.words(text := "xyzq" * (tiny.CONTEXT // 4)).input_ids
    last = truth.losses(mistral.torch, [ids[0], *ids[tiny.CONTEXT // 2 + 1 :]])[-1:]
    assert_losses(mistral.folder, [text], [truth.losses(mistral.torch, ids[:-1]), last])


def test_ten_tokens_in_a_window_of_four_give_nine_targets(assert_losses, gpt2):
    ids = gpt2.words("0123456789").input_ids
    losses = [truth.losses(gpt2.torch, ids[start : start + 4])[1 if start else 0 :] for start in (0, 2, 4, 6)]
    assert_losses(gpt2.folder, ["0123456789"], losses, "--window", 4)


def test_one_bos(assert_losses, mistral):
    assert_losses(mistral.folder, [f"<s>{TEXT}"], alone(mistral, TEXT))


def test_saved_truncation_and_padding(assert_losses, gpt2, copy):
    edit_tokenizer(copy, truncate_and_pad)
    assert_losses(copy, [TEXT], alone(gpt2, TEXT))


def test_saved_truncation_reaches_neither_an_export_nor_its_check(run, gpt2, tmp_path):
    source = shutil.copytree(gpt2.source, tmp_path / "source")
    edit_tokenizer(source, truncate_and_pad)
    run("export", source)
    saved = tokenizers.Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
    assert (saved.encode(TEXT).ids, saved.get_vocab()) == (gpt2.words(TEXT).input_ids, gpt2.words.get_vocab())
    assert run("check", tmp_path / "out").json()["passed"]


@pytest.mark.parametrize("text", ["x" * (tiny.CONTEXT + 1), f"<s>{TEXT}</s>"])
def test_check_takes_long_text_and_special_tokens(run, mistral, text):
    report = run("check", mistral.folder, [text, "", "a"]).json()
    assert report["passed"] and any("your text 1" in case["name"] for case in report["cases"])


def test_check_says_when_the_text_has_nothing_to_check(run, gpt2):
    assert "Nothing to check" in run("check", gpt2.folder, ["", "a"], status=2).err


@pytest.mark.parametrize("command", [*SCORERS, "eval"])
def test_ids_past_the_vocabulary(run, copy, command):
    edit_tokenizer(copy, add_words)
    assert re.search(r"gave id \d+ at token \d, .* 320 entries", run(command, copy, ["aextra99"], status=2).err)


def test_check_names_a_reference_tokenizer_past_the_vocabulary(run, gpt2, tmp_path):
    source = shutil.copytree(gpt2.source, tmp_path / "source")
    edit_tokenizer(source, add_words)
    assert "320 entries" in run("check", gpt2.folder, ["aextra99"], "--reference", source, status=2).err


@pytest.mark.parametrize("command", [*SCORERS, "eval"])
def test_a_loss_near_a_uniform_guess_draws_a_warning(run, gpt2, command):
    assert "uniform guess" in run(command, gpt2.folder, [TEXT * 3]).err


@pytest.mark.parametrize("command", [*READERS, "export", "eval"])
def test_a_model_with_no_head(run, command, tmp_path):
    transformers.BertForQuestionAnswering(tiny.config("bert", is_decoder=False)).save_pretrained(tmp_path / "encoder")
    assert "BertForQuestionAnswering, a model that finds" in run(command, tmp_path / "encoder", status=2).err


@pytest.mark.parametrize("command", [*READERS, "train"])
@pytest.mark.parametrize("name", ["nothing/*.txt", "empty"])
def test_a_pattern_or_folder_that_matches_no_file(run, gpt2, command, name, tmp_path):
    (tmp_path / "empty").mkdir()
    assert f"{name} matches no file" in run(command, gpt2.folder, file=tmp_path / name, status=2).err


def test_a_moved_folder(assert_losses, gpt2, copy):
    assert_losses(copy.rename(copy.with_name("moved é 1")), [TEXT], alone(gpt2, TEXT))


@pytest.mark.parametrize("command", SCORERS)
def test_fp16_at_the_full_context_beside_a_short_text(run, exported, command):
    made, texts = exported("gpt2", precision="fp16"), ["xyzq" * (tiny.CONTEXT // 4), TEXT]
    expected = np.concatenate(alone(made, *texts)).mean()
    assert mean_loss(run(command, made.folder, texts).json()) == pytest.approx(expected, abs=2e-3)
