"""What earlier releases stored. Never make tests/fixtures again: they stand for the files that users have.

format-1 is from release 0.1.1, journal-2 from release 0.4, format-2 and journal-3 from release 0.6, and
saved-base-1 from release 0.8.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import onnxloss
from onnxloss.exporters.load import parameters
from onnxloss.runtime.runner import Runner
from onnxloss.store.manifest import read_manifest
from support import corpora, signatures, tiny, truth

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
JOURNAL_2 = FORMAT_1.with_name("journal-2")
JOURNAL_3 = FORMAT_1.with_name("journal-3")
TEXT = "the cat sat on the mat"


@pytest.fixture(scope="module")
def source():
    """The PyTorch model of the fp32 folder. Its weights are checked against the fingerprint that was stored."""
    model = parameters.rebuild(FORMAT_1 / "fp32", read_manifest(FORMAT_1 / "fp32"))
    model.set_attn_implementation("eager")
    return model


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_a_folder_matches_its_reference_file(precision):
    report = onnxloss.check(FORMAT_1 / precision, reference_file=FORMAT_1 / "reference.json")
    assert report.passed and len(report.cases) > 20
    assert onnxloss.load(FORMAT_1 / precision).path == "fused, packed"


def test_a_saved_base_of_the_fp32_folder_still_stands_for_it(source):
    result = onnxloss.compare(FORMAT_1.with_name("saved-base-1"), FORMAT_1 / "fp32")
    ids = tiny.tokenizer(add_bos=True)(TEXT).input_ids
    assert result.base_perplexity == pytest.approx(np.exp(truth.losses(source, ids).mean()), rel=1e-5)
    assert result.passed and result.kl_max < 1e-6


def test_folders_give_ranks_and_compare(source):
    ids = tiny.tokenizer(add_bos=True)(TEXT).input_ids
    logits = truth.logits(source, ids)
    (score,) = onnxloss.load(FORMAT_1 / "fp32").score(TEXT, rank=True)
    ranks = [1 + (logits[index] > logits[index, target]).sum() for index, target in enumerate(ids[1:])]
    assert [token.rank for token in score.per_token] == ranks
    result = onnxloss.compare(FORMAT_1 / "fp32", FORMAT_1 / "int8", TEXT)
    assert result.base_perplexity == pytest.approx(np.exp(truth.losses(source, ids).mean()), rel=1e-5)
    assert 0 < result.kl_mean < 0.01


def test_an_attached_folder():
    expected = signatures.losses(tiny.tokenizer()(TEXT).input_ids).mean()
    assert onnxloss.load(FORMAT_1 / "attached").perplexity(TEXT).loss == pytest.approx(expected, abs=1e-5)
    assert onnxloss.check(FORMAT_1 / "attached", signatures.Model()).passed


def test_a_folder_of_a_masked_model():
    folder = FORMAT_1.with_name("format-2") / "masked"
    model = transformers.BertForMaskedLM(transformers.BertConfig.from_pretrained(folder)).eval()
    model.load_state_dict(parameters.rebuild(folder, read_manifest(folder)).state_dict())  # which is a causal one
    words = tiny.tokenizer_for("masked")
    ids = torch.tensor(words(TEXT).input_ids)
    is_masked = torch.eye(len(ids), dtype=torch.bool)[1:-1]
    expected = model(torch.where(is_masked, words.mask_token_id, ids), labels=torch.where(is_masked, ids, -100)).loss
    assert onnxloss.load(folder).perplexity(TEXT).loss == pytest.approx(expected.item(), abs=1e-5)
    assert onnxloss.check(folder, model).passed


def test_an_unfinished_score_run_starts_again(source, cli, tmp_path, monkeypatch):
    """It was stopped after six of its eight batches: one whole chunk, and two batches of the next."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1 / "score-run", tmp_path / "run"))
    options = ["-o", "scores.jsonl", "--batch-tokens", 256, "--html", "page.html"]
    assert cli("score", FORMAT_1 / "fp32", "corpus.jsonl", *options, "--json").json()["reused_tokens"] == 0

    rows = [json.loads(line) for line in Path("scores.jsonl").read_text().splitlines()]
    losses = [truth.losses(source, tiny.tokenizer(add_bos=True)(row["text"]).input_ids) for row in rows]
    assert [row["id"] for row in rows] == list(range(90))
    assert [row["nll"] for row in rows] == pytest.approx([own.sum() for own in losses], abs=1e-3)
    page = Path("page.html").read_text()
    assert rows[0]["text"].split()[1] in page and f'title="loss {losses[0][0]:.2f},' in page


def test_an_unfinished_run_of_continuations_scores_its_wrong_rows_again(source, cli, tmp_path, monkeypatch):
    """It was stopped after its first chunk, in which "t" had merged with "the ca" and got no token."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1 / "continuation-run", tmp_path / "run"))
    result = cli("score", FORMAT_1 / "fp32", "corpus.jsonl", "--context-field", "q", "-o", "scores.jsonl")
    assert "Scoring those rows again" in result.err
    rows, words = [json.loads(line) for line in Path("scores.jsonl").read_text().splitlines()], tiny.tokenizer()
    expected = [truth.losses(source, [1, *words(row["q"]).input_ids, *words("t").input_ids])[-1] for row in rows]
    assert len(rows) == 60 and [row["nll"] for row in rows] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("output", ["filtered.jsonl", "finished.jsonl"])
def test_a_filtered_run_goes_on_and_then_takes_another_bound(source, cli, tmp_path, monkeypatch, output):
    """The unfinished one was stopped after its first chunk."""
    monkeypatch.chdir(shutil.copytree(JOURNAL_2, tmp_path / "run"))
    rows, words = corpora.read_rows(Path("corpus.jsonl")), tiny.tokenizer(add_bos=True)
    perplexities = np.exp([truth.losses(source, words(row["text"]).input_ids).mean() for row in rows])
    arguments = ("score", FORMAT_1 / "fp32", "corpus.jsonl", "-o", output, "--max-perplexity")
    for bound in (520, 300):
        result = cli(*arguments, bound)
        assert ("Scoring those rows again" in result.err) == (bound == 520)
        kept = [row["id"] for row in corpora.read_rows(Path(output))]
        assert kept == np.flatnonzero(perplexities <= bound).tolist() and 0 < len(kept) < len(rows)


AFTER_A_LINE_BREAK = ("score", FORMAT_1 / "fp32", "corpus.jsonl", "--context-field", "q", "--separator", "\n", "-o")


@pytest.mark.parametrize("output", ["begun.jsonl", "finished.jsonl", "new.jsonl"])
def test_no_stored_row_that_scored_its_separator_is_used_again(source, cli, tmp_path, monkeypatch, output):
    """The begun run was stopped after its first chunk. A new one must not take the finished run's scores."""
    monkeypatch.chdir(shutil.copytree(JOURNAL_3, tmp_path / "run"))
    cli(*AFTER_A_LINE_BREAK, output)
    rows, words = corpora.read_rows(Path(output)), tiny.tokenizer(add_bos=True)
    count = len(tiny.tokenizer()("the cat").input_ids)
    expected = [truth.losses(source, words(f"{row['q']}\nthe cat").input_ids[-49:])[-count:].sum() for row in rows]
    assert len(rows) == 60 and [row["nll"] for row in rows] == pytest.approx(expected, abs=1e-4)
    assert "Already finished" in cli(*AFTER_A_LINE_BREAK, output).err


def test_a_finished_output_stays_until_the_same_command_has_replaced_it(cli, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.chdir(shutil.copytree(JOURNAL_3, tmp_path / "run"))
    output = Path("finished.jsonl")
    before = output.read_bytes()
    assert "the options changed" in cli(*AFTER_A_LINE_BREAK, output, "--top-k", 1, status=2).err
    assert "the model changed" in cli("score", FORMAT_1 / "int8", *AFTER_A_LINE_BREAK[2:], output, status=2).err
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", interrupt)
        cli(*AFTER_A_LINE_BREAK, output, status=130)
    assert output.read_bytes() == before
    output.write_bytes(before + b"mine")
    assert "did not write it" in cli(*AFTER_A_LINE_BREAK, output, status=2).err
    output.write_bytes(before)
    assert "Resuming" in cli(*AFTER_A_LINE_BREAK, output).err and output.read_bytes() != before


def test_an_unfinished_run_of_words_gives_every_word_its_rank(source, cli, tmp_path, monkeypatch):
    """It was stopped after its first chunk, whose words have no rank."""
    monkeypatch.chdir(shutil.copytree(JOURNAL_2, tmp_path / "run"))
    cli("score", FORMAT_1 / "fp32", "corpus.jsonl", "-o", "words.jsonl", "--per-word", "--rank")
    for row in corpora.read_rows(Path("words.jsonl")):
        ids = tiny.tokenizer(add_bos=True)(row["text"]).input_ids
        logits = truth.logits(source, ids)[0]
        assert row["per_word"][0]["rank"] == 1 + (logits > logits[ids[1]]).sum()


@pytest.mark.train
def test_an_unfinished_train_run_resumes(cli, tmp_path, monkeypatch):
    """It was stopped after four of its eight steps."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1 / "train-run", tmp_path / "run"))
    options = ["--steps", 8, "--lr", 1e-3, "--block", 32, "--trainable", "*.mlp.*", "--save-every", 4, "--json"]
    tiny.tokenizer().save_pretrained("no-bos")
    arguments = ("train", FORMAT_1 / "fp32", "corpus.jsonl", "-o", "tuned", "--tokenizer", "no-bos", *options)
    assert "another tokenizer" in cli(*arguments, status=2).err
    resumed, straight = (
        cli("train", FORMAT_1 / "fp32", "corpus.jsonl", "-o", name, *options).json() for name in ("tuned", "straight")
    )
    assert (resumed["resumed_from"], straight["resumed_from"]) == (4, 0)
    for name in ("losses", "held_out_before", "held_out_after"):
        assert resumed[name] == pytest.approx(straight[name], rel=1e-5)
    first, second = (transformers.AutoModelForCausalLM.from_pretrained(name) for name in ("tuned", "straight"))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=1e-5, rtol=0)
    assert onnxloss.check("tuned").passed
    assert onnxloss.check(onnxloss.export("tuned", "again"), first).passed  # a fine-tuned folder is its own source
