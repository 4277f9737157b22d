"""Rows of token ids, and arrays for each token."""

import csv
import json

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

import onnxloss
from onnxloss import OnnxLossError
from onnxloss.corpus.run import chunk_scoring
from support import corpora, tiny, truth

RANDOM = np.random.default_rng(0)
ROWS = [RANDOM.integers(3, tiny.VOCABULARY, length).tolist() for length in (12, 30, 2, 7)]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def nlls(model, rows=ROWS):
    return pytest.approx([truth.losses(model, row).sum() for row in rows], abs=1e-4)


@pytest.mark.parametrize("form", ["jsonl", "bare", "batch", "csv", "printed", "text", "parquet"])
def test_every_form_of_file(mistral, tmp_path, cli, form):
    path = tmp_path / {"batch": "a.json", "csv": "a.csv", "printed": "a.csv", "text": "a.txt"}.get(form, "a.jsonl")
    if form == "parquet":
        path = tmp_path / "a.parquet"
        pyarrow.parquet.write_table(pyarrow.table({"input_ids": ROWS}), path)
    elif form in ("csv", "printed"):
        with path.open("w", newline="") as file:
            cells = [[number, np.array(row) if form == "printed" else row] for number, row in enumerate(ROWS)]
            csv.writer(file).writerows([["number", "input_ids"], *cells])
    elif form == "text":
        path.write_text("\n".join(" ".join(map(str, row)) for row in ROWS))
    else:
        forms = {"jsonl": [{"input_ids": row} for row in ROWS], "bare": ROWS, "batch": [{"input_ids": ROWS}]}
        write_lines(path, forms[form])
    assert [row["nll"] for row in cli("score", mistral.folder, path, "--ids").rows()] == nlls(mistral.torch)


def test_labels_masks_and_contexts_say_what_counts(gpt2, tmp_path):
    ids = ROWS[0]
    losses, other_labels = truth.losses(gpt2.torch, ids), ids[::-1]
    rows_and_nlls = [
        ({"input_ids": ids, "labels": [-100] * 5 + ids[5:]}, losses[4:].sum()),
        ({"input_ids": ids, "labels": other_labels}, truth.losses(gpt2.torch, ids, other_labels).sum()),
        ({"input_ids": ids, "completion_mask": [0] * 5 + [1] * 7}, losses[4:].sum()),
        ({"input_ids": [0, -1, *ids, 0], "attention_mask": [0, 0, *[1] * 12, 0]}, losses.sum()),
        ({"input_ids": [ids], "position_ids": list(range(12))}, losses.sum()),
    ]
    rows, wanted = zip(*rows_and_nlls, strict=True)
    path = write_lines(tmp_path / "a.jsonl", rows)
    assert [row["nll"] for row in onnxloss.score(gpt2.model, path, ids=True).results] == pytest.approx(wanted, abs=1e-4)
    assert [score.nll for score in gpt2.model.score(rows, ids=True)] == pytest.approx(wanted, abs=1e-4)
    assert gpt2.model.perplexity(rows, ids=True).nll == pytest.approx(sum(wanted), abs=1e-3)

    pair = {"prompt": ids[:5], "chosen": ids[5:], "rejected": ROWS[3], "both": [ids[5:], ROWS[3]]}
    wanted = pytest.approx([losses[4:].sum(), truth.losses(gpt2.torch, ids[:5] + ROWS[3])[4:].sum()], abs=1e-4)
    for choices in ("chosen,rejected", "both"):
        (found,) = onnxloss.score(gpt2.model, [pair], ids=True, context_field="prompt", choices=choices).results
        assert found["choice_nll"] == wanted
    assert gpt2.model.choose([pair["both"]], contexts=[ids[:5]], ids=True)[0].choice_nll == wanted


PROMPT, REPLY = ROWS[3][:5], ROWS[0][:8]
PADDED, IS_REAL, IN_REPLY = [2, *PROMPT, *REPLY, 2], [0, *[1] * 13, 0], [*[0] * 6, *[1] * 8, 0]
LABELS = np.where(IN_REPLY, PADDED, -100).tolist()


@pytest.mark.parametrize(
    ("row", "keywords"),
    [
        (
            {"input_ids_a": PADDED, "attention_mask_a": IS_REAL, "labels_a": LABELS},
            {"choices": "input_ids_a,input_ids_a"},
        ),
        (
            {"input_ids": [PADDED] * 2, "attention_mask": [IS_REAL] * 2, "labels": [LABELS] * 2},
            {"choices": "input_ids"},
        ),
        (
            {"a_ids": PADDED, "a_attention_mask": IS_REAL, "a_labels": LABELS, "b_ids": PADDED, "b_mask": IS_REAL},
            {"field": "a_ids"},
        ),
        (
            {
                "prompt_ids": [2, *PROMPT],
                "prompt_mask": IS_REAL[:6],
                "completion_ids": [*REPLY, 2],
                "completion_mask": IS_REAL[6:],
            },
            {"field": "completion_ids", "context_field": "prompt_ids"},
        ),
        (
            {"input_ids": [2, 2, 2, *PROMPT], "attention_mask": [0, 0, *IS_REAL[:6]], "answer": REPLY},
            {"field": "answer", "context_field": "input_ids"},
        ),
        (
            {
                "input_ids": PADDED,
                "attention_mask": str(list(map(bool, IS_REAL))),
                "completion_mask": IN_REPLY,
                "labels": 1,
            },
            {},
        ),
    ],
)
def test_each_field_finds_its_own_masks(gpt2, row, keywords):
    (found,) = onnxloss.score(gpt2.model, [row], ids=True, **keywords).results
    wanted = truth.losses(gpt2.torch, PROMPT + REPLY)[4:].sum()
    np.testing.assert_allclose(found.get("choice_nll") or found["nll"], wanted, atol=1e-4)


def test_only_what_comes_before_a_target_is_a_prompt(gpt2):
    padded = {"input_ids": [*REPLY, 2], "labels": [*REPLY, -100]}
    assert onnxloss.score(gpt2.model, [padded], ids=True, window=4, max_perplexity=1e9).written == 1
    for rows, contexts in (([padded], None), ([REPLY], [[]])):
        with pytest.raises(OnnxLossError, match="ifd needs a prompt"):
            gpt2.model.score(rows, contexts=contexts, ids=True, measure="ifd")
    (score,) = gpt2.model.score([{"input_ids": [9, *REPLY], "labels": [-100, *REPLY]}], ids=True, measure="ifd")
    with_it, without = (truth.losses(gpt2.torch, [first, *REPLY]).sum() for first in (9, 1))
    assert score.ifd == pytest.approx(with_it / without, abs=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_the_ids_of_a_long_text_get_its_windows_bytes_and_words(name, request, tmp_path, cli):
    made = request.getfixturevalue(name)
    texts = [" ".join(corpora.texts(40)) + " é猫", "the cat sat"]
    path = write_lines(tmp_path / "a.jsonl", [{"text": text, **made.words(text)} for text in texts])
    of_text, of_ids = (cli("perplexity", made.folder, path, *flags, "--json").json() for flags in ([], ["--ids"]))
    assert of_text["tokens"] > 2 * tiny.CONTEXT
    for figure in ("nll", "tokens", "bytes", "words", "bits_per_byte"):
        assert of_ids[figure] == pytest.approx(of_text[figure])
    compared = cli("compare", made.folder, made.folder, path, "--ids", "--json").json()
    assert (compared["base_perplexity"], compared["kl_max"]) == (pytest.approx(of_text["perplexity"]), 0)


def test_a_folder_without_a_tokenizer(gpt2, tmp_path, cli):
    folder = onnxloss.export(tiny.model("gpt2"), tmp_path / "bare")
    path = write_lines(tmp_path / "a.jsonl", ROWS)
    found = cli("score", folder, path, "--ids", "--top-k", 2, "--measure", "bits-per-byte").rows()
    assert [row["nll"] for row in found] == nlls(gpt2.torch)
    assert (
        cli("perplexity", folder, path, "--ids", "--json").json()["bits_per_byte"] is found[0]["bits_per_byte"] is None
    )
    assert cli("compare", gpt2.folder, folder, path, "--ids", "--json").json()["kl_max"] < 1e-6
    for command in (["score", folder, "--text", "a b"], ["perplexity", folder, "--text", "a b"]):
        assert "no tokenizer.json" in cli(*command, status=2).err


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 320]}, "the id at index 1 is 320"),
        ({"input_ids": [5, -1]}, "the id at index 1 is -1"),
        ({"input_ids": [5, 2**32 + 5]}, "the id at index 1 is 4294967301"),
        ({"input_ids": [5, 6], "labels": [5, 320]}, "the label at index 1 is 320"),
        ({"input_ids": [5, 6], "labels": [6]}, "'labels' has 1 numbers"),
        ({"input_ids": [5, 6.5]}, "not a list of whole numbers"),
        ({"input_ids": [5, None]}, "not a list of whole numbers"),
        ({"input_ids": "[5 6 ... 7]"}, "not a list of whole numbers"),
        ({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}, "several texts"),
        ({"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}, "several texts"),
        ({"input_ids": [5, 6, 7, 8, 9], "labels": [6, 7, 8, 9, -100]}, "not shifted, or none"),
        ({"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}, "'loss_mask' may say which ids"),
        ({"input_ids": [5, 6, 7], "Labels": [-100, -100, 7]}, "'Labels' may say which ids"),
        ({"text": "a"}, "no field 'input_ids'"),
    ],
    ids=str,
)
def test_a_bad_row_is_named_and_can_be_skipped(gpt2, tmp_path, row, message):
    path = write_lines(tmp_path / "a.jsonl", [{"input_ids": ROWS[0]}, row])
    with pytest.raises(OnnxLossError, match=f"line 2: .*{message}"):
        onnxloss.score(gpt2.model, path, ids=True)
    with pytest.warns(onnxloss.OnnxLossWarning, match="Skipped 1"):
        assert onnxloss.score(gpt2.model, path, ids=True, skip_bad_rows=True).rows == 1
    with pytest.raises(OnnxLossError, match="At index 1"):
        gpt2.model.score([ROWS[0], row], ids=True)


def test_the_other_tasks_refuse_ids(bert):
    with pytest.raises(OnnxLossError, match="--ids does not apply to a masked model"):
        bert.model.score(ROWS, ids=True)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_arrays_equal_pytorchs(mistral, tmp_path, suffix):
    rows = [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in ROWS]
    output = tmp_path / f"out.{suffix}"
    onnxloss.score(mistral.model, rows, output, ids=True, arrays=True, top_k=4, rank=True, entropy=True)
    if suffix == "parquet":
        written = datasets.Dataset.from_parquet(str(output), cache_dir=str(tmp_path)).with_format("numpy")
        assert (written[0]["top_logprobs"].shape, written[0]["top_logprobs"].dtype) == ((12, 4), np.float32)
    elif suffix == "jsonl":
        written = map(json.loads, output.read_text().splitlines())
    else:
        written = [
            {key: json.loads(cell or "null") for key, cell in row.items()} for row in csv.DictReader(output.open())
        ]
    for ids, found in zip(ROWS, written, strict=True):
        log_probs = truth.logits(mistral.torch, ids)[1:-1].log_softmax(-1)
        own = log_probs.gather(-1, torch.tensor(ids[2:], dtype=torch.int64)[:, None])
        wanted = dict(zip(("entropy", "variance"), truth.entropy_and_variance(log_probs), strict=True))
        wanted |= dict(zip(("top_logprobs", "top_ids"), log_probs.topk(4), strict=True))
        wanted |= {"logprob": own[:, 0], "rank": (log_probs >= own).sum(-1), "counted": np.ones(len(own))}
        assert list(found["token_ids"]) == ids
        for name, values in wanted.items():
            np.testing.assert_allclose(np.array(found[name])[2:], values, atol=2e-5)
            assert not np.any(found[name][:2])


def test_the_arrays_of_a_text_have_its_offsets(gpt2):
    text = "the cat sat on é"
    (score,) = gpt2.model.score([text], arrays=True)
    encoded = gpt2.words(text, return_offsets_mapping=True)
    assert score.arrays["token_ids"].tolist() == encoded.input_ids
    assert list(zip(score.arrays["token_starts"], score.arrays["token_ends"], strict=True)) == encoded.offset_mapping
    np.testing.assert_allclose(-score.arrays["logprob"][1:], truth.losses(gpt2.torch, encoded.input_ids), atol=2e-5)


def test_a_run_with_arrays_resumes(gpt2, tmp_path, monkeypatch):
    rows = [RANDOM.integers(3, tiny.VOCABULARY, 100).tolist() for _ in range(30)]
    path, output = write_lines(tmp_path / "a.jsonl", rows), tmp_path / "out.parquet"
    score, calls = chunk_scoring.score, iter([True, False])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(chunk_scoring, "score", lambda *arguments: score(*arguments) if next(calls) else 1 / 0)
        onnxloss.score(gpt2.model, path, output, ids=True, arrays=True, top_k=3)
    assert onnxloss.score(gpt2.model, path, output, ids=True, arrays=True, top_k=3).reused_tokens > 0
    assert [-sum(row) for row in pyarrow.parquet.read_table(output)["logprob"].to_pylist()] == nlls(gpt2.torch, rows)
