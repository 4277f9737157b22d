"""`score` and `compare` on a classifier, from the command line."""

import copy
import csv
import json

import numpy as np
import pandas
import pyarrow.parquet
import pytest
import torch

import onnxloss
from support import classes, corpora, tiny

ROWS = [{"text": text, "first": text[::-1], "label": index % 3} for index, text in enumerate(corpora.texts(12))]
LABELS = torch.tensor([row["label"] for row in ROWS])


def log_probs(made, model=None, pairs=False):
    columns = [[row[name] for row in ROWS] for name in (["first", "text"] if pairs else ["text"])]
    batch = made.words(*columns, padding=True, truncation=True, max_length=tiny.CONTEXT)
    return classes.logits(model or made.torch, **batch).log_softmax(-1)


def losses(log_probs):
    return torch.nn.functional.nll_loss(log_probs, LABELS, reduction="none")


@pytest.fixture
def rows(tmp_path):
    return corpora.write_rows(tmp_path / "rows.jsonl", ROWS)


def test_each_format_has_the_losses_and_the_summary_their_mean(classifier, rows, cli, tmp_path):
    expected, command = log_probs(classifier), ("score", classifier.folder, rows, "--label-field", "label")
    for name in ("out.csv", "out.parquet"):
        summary = cli(*command, "-o", tmp_path / name, "--json").json()
        assert summary["loss"] == pytest.approx(losses(expected).mean().item(), abs=1e-5)
        assert summary["accuracy"] == pytest.approx((expected.argmax(-1) == LABELS).double().mean().item())
        assert "perplex" not in json.dumps(summary)
    printed = cli(*command)
    with (tmp_path / "out.csv").open() as file:
        tables = [list(csv.DictReader(file)), pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()]
    for table in [*tables, printed.rows()]:
        assert [float(row["loss"]) for row in table] == pytest.approx(losses(expected).tolist(), abs=1e-5)
        assert [row["prediction"] for row in table] == [tiny.CLASSES[index] for index in expected.argmax(-1)]
    assert "accuracy" in printed.err and "perplex" not in (printed.out + printed.err).lower()


def test_pairs_with_labels_by_name_in_a_table(classifier, cli, tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerows(
            [["first", "text", "label"], *([r["first"], r["text"], tiny.CLASSES[r["label"]].upper()] for r in ROWS)]
        )
    found = cli("score", classifier.folder, tmp_path / "rows.csv", "--context-field", "first", "--label-field", "label")
    assert [row["loss"] for row in found.rows()] == pytest.approx(losses(log_probs(classifier, pairs=True)), abs=1e-5)


@pytest.mark.parametrize("worst", [True, False])
def test_the_worst_labelled_rows_are_listed_or_dropped(classifier, rows, cli, tmp_path, worst):
    keep = ["--keep-fraction", 0.25, "--keep-highest"] if worst else ["--keep-fraction", 0.75]
    cli("score", classifier.folder, rows, "--label-field", "label", *keep, "-o", tmp_path / "out.jsonl")
    order = losses(log_probs(classifier)).argsort().tolist()
    kept = [json.loads(line)["text"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert kept == [ROWS[index]["text"] for index in sorted(order[9:] if worst else order[:9])]


def test_an_unknown_label_is_a_bad_row_and_a_missing_one_has_no_loss(classifier, cli, tmp_path):
    path = corpora.write_rows(tmp_path / "rows.jsonl", [*ROWS, ROWS[0] | {"label": None}, ROWS[0] | {"label": "ok"}])
    command = ("score", classifier.folder, path, "--label-field", "label")
    assert (
        "line 14: the label 'ok' is unknown. The model's are 0 (bad), 1 (fair), 2 (good)" in cli(*command, status=2).err
    )
    summary = cli(*command, "--skip-bad-rows", "-o", tmp_path / "out.jsonl", "--json").json()
    assert (summary["labels"], summary["written"]) == (12, 13)
    assert summary["loss"] == pytest.approx(losses(log_probs(classifier)).mean().item(), abs=1e-5)


def test_a_token_classifiers_mean_is_over_all_labelled_words(tagger, cli, tmp_path):
    given = [{"tokens": ["the", "zebra", "sat"], "tags": [0, 2, 1]}, {"tokens": ["quietly"], "tags": [2]}]
    path = corpora.write_rows(tmp_path / "rows.jsonl", given)
    options = ("--field", "tokens", "--label-field", "tags", "-o", tmp_path / "out.parquet", "--json")
    summary = cli("score", tagger.folder, path, *options).json()
    batch = tagger.words([row["tokens"] for row in given], is_split_into_words=True, padding=True, return_tensors="pt")
    labels = torch.full_like(batch.input_ids, -100)
    for row, word, label in [(0, 0, 0), (0, 1, 2), (0, 2, 1), (1, 0, 2)]:
        labels[row, batch.word_ids(row).index(word)] = label
    loss = tagger.torch(batch.input_ids, batch.attention_mask, labels=labels).loss.item()
    assert (summary["labels"], summary["loss"]) == (4, pytest.approx(loss, abs=1e-5))
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet")["words"].to_pylist() == [row["tokens"] for row in given]
    pandas.DataFrame(given).map(np.array).to_csv(tmp_path / "rows.csv", index=False)  # lists with no commas
    summary = cli("score", tagger.folder, tmp_path / "rows.csv", *options, "--overwrite").json()
    assert summary["loss"] == pytest.approx(loss, abs=1e-5)


def test_compare_gives_kl_and_the_share_that_changed(classifier, rows, cli, tmp_path):
    other, base = copy.deepcopy(classifier.torch), log_probs(classifier)
    first, second = base.mean(0).argsort(descending=True)[:2]
    with torch.no_grad():
        other.classifier.bias[second] += (base[:, first] - base[:, second]).quantile(0.5)
    folder = onnxloss.export(other, tmp_path / "other", tokenizer=classifier.words)
    after, command = (
        log_probs(classifier, other),
        ("compare", classifier.folder, folder, rows, "--label-field", "label"),
    )
    changed = (after.argmax(-1) != base.argmax(-1)).double().mean().item()
    found = cli(*command, "--json").json()
    kl = (base.exp() * (base - after)).sum(-1)
    assert [found[name] for name in ("kl_mean", "kl_max", "changed", "other_loss")] == pytest.approx(
        [kl.mean().item(), kl.max().item(), changed, losses(after).mean().item()], abs=1e-5
    )
    failed = cli(*command, "--max-changed", 100 * changed - 1, status=1)
    assert "predictions changed" in failed.out + failed.err and "perplex" not in (failed.out + failed.err).lower()
    cli(*command, "--max-changed", 100 * changed + 1)
    assert onnxloss.compare(classifier.folder, folder, ROWS, label_field="label").other_loss == found["other_loss"]


@pytest.mark.parametrize("flag", ["--per-word", "--measure min-k", "--max-perplexity 5", "--html page.html", "--ids"])
def test_flags_for_language_models_are_refused_by_name(classifier, rows, cli, flag):
    assert (
        f"{flag.split()[0]} does not apply to a classifier"
        in cli("score", classifier.folder, rows, *flag.split(), status=2).err
    )


def test_rows_are_kept_by_a_class_or_by_a_reward(classifier, reward, rows, cli):
    rewards = classes.logits(
        reward.torch, input_ids=reward.words([row["text"] for row in ROWS], padding=True).input_ids
    )
    for made, name, figures in [
        (classifier, "probabilities.good", log_probs(classifier)[:, 2]),
        (reward, "prediction", rewards[:, 0]),
    ]:
        kept = cli("score", made.folder, rows, "--keep-by", name, "--keep-fraction", 0.25, "--keep-highest").rows()
        assert [row["text"] for row in kept] == [ROWS[index]["text"] for index in sorted(figures.argsort()[9:])]
    refused = cli("score", classifier.folder, rows, "--keep-by", "prediction", "--keep-above", 0, status=2)
    assert "--keep-by takes probabilities.bad, " in refused.err
