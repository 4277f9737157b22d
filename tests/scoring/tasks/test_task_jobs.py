"""Every job on masked and encoder-decoder models: it works, or it is refused by name."""

import csv
import json

import numpy as np
import pyarrow.parquet
import pytest
import torch

import onnxloss
from onnxloss import OnnxLossError
from onnxloss.graph.precision.int8.activations import ChannelStatistics
from support import truth

ROWS = [
    {"from": "the cat sat", "text": " on the mat", "other": " in"},
    {"from": "it was", "text": " raining", "other": " one"},
]


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return path


def log_probs(made, row):
    """PyTorch's, for each scored token of a row: [targets, vocabulary], and the targets."""
    with torch.no_grad():
        if made.model.task == "seq2seq":
            batch = made.words(row["from"], text_target=row["text"], return_tensors="pt")
            return made.torch(**batch).logits[0].log_softmax(-1), batch.labels[0]
        ids = made.words(row["text"], return_tensors="pt").input_ids[0]
        is_masked = torch.eye(len(ids), dtype=torch.bool)[1:-1]
        logits = made.torch(input_ids=torch.where(is_masked, made.words.mask_token_id, ids)).logits
        return logits[is_masked].log_softmax(-1), ids[1:-1]


def nll(made, row):
    return torch.nn.functional.nll_loss(*log_probs(made, row), reduction="sum").item()


@pytest.fixture(params=["bert", "t5"])
def made(request):
    return request.getfixturevalue(request.param)


def sources(made):
    return ["--context-field", "from"] if made.model.task == "seq2seq" else []


def test_corpora_name_the_task_in_every_format(made, rows, cli, tmp_path):
    task, expected = made.model.task, pytest.approx([nll(made, row) for row in ROWS], abs=1e-4)
    command = ("score", made.folder, rows, *sources(made))
    for name in ("out.csv", "out.parquet"):
        assert cli(*command, "-o", tmp_path / name, "--json").json()["task"] == task
    printed = cli(*command, "--html", tmp_path / "page.html")
    with (tmp_path / "out.csv").open() as file:
        tables = [list(csv.DictReader(file)), pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()]
    for table in [*tables, printed.rows()]:
        assert ([float(row["nll"]) for row in table], {row["task"] for row in table}) == (expected, {task})
    assert ("Pseudo-perplexity: lowest" in printed.err) == (task == "masked")
    assert {row["task"] for row in cli(*command, "--rows", "word").rows()} == {task}
    chosen = cli(*command, "--choices", "text,other").rows()
    assert ([row["choice_nll"][0] for row in chosen], chosen[0]["task"]) == (expected, task)


def test_perplexity_says_what_it_is(made, rows, cli, tmp_path):
    result = cli("perplexity", made.folder, rows, *sources(made), "--per-token", "--json").json()
    losses = [token["loss"] for token in result["per_token"] if token["loss"] is not None]
    expected = torch.cat([torch.nn.functional.nll_loss(*log_probs(made, row), reduction="none") for row in ROWS])
    np.testing.assert_allclose(losses, expected, atol=1e-5)
    assert result["task"] == made.model.task
    printed = cli("perplexity", made.folder, rows, *sources(made), "--html", tmp_path / "page.html").out
    for text in (printed, (tmp_path / "page.html").read_text()):
        assert ("Perplexity" in text, "Pseudo-perplexity" in text) == (
            result["task"] != "masked",
            result["task"] == "masked",
        )


@pytest.mark.long
def test_int8_and_compare(made, exported, rows, cli, tmp_path):
    task = made.model.task
    int8 = exported(made.torch.config.model_type, task=task, precision="int8")
    assert 1e-4 < truth.worst_error(made.torch, int8.model) < 0.25
    result = cli(
        "compare", made.folder, int8.folder, rows, *sources(made), "--json", "--html", tmp_path / "p.html"
    ).json()
    expected = np.exp(sum(nll(made, row) for row in ROWS) / result["tokens"])
    assert (result["task"], result["base_perplexity"]) == (task, pytest.approx(expected, rel=1e-5))
    assert 0 < result["kl_mean"] < 0.01


def test_channels_that_never_fired_keep_a_size():
    """Most of those after a ReLU, in t5-small's last layer."""
    activation = np.zeros((100, 64), np.float32)
    activation[::3, :10] = 5
    spread = ChannelStatistics.of(activation).spread
    assert spread.min() > spread.max() / 10


@pytest.mark.long
def test_check_passes_and_can_fail(made, tmp_path, python):
    saved = tmp_path / "reference.json"
    report = onnxloss.check(made.folder, save_reference=saved, texts=["the cat sat"])
    assert (report.passed, report.task) == (True, made.model.task)
    code = "import onnxloss; print(onnxloss.check(sys.argv[1], reference_file=sys.argv[2]).passed)"
    assert python(code, made.folder, saved, without=["torch", "transformers"]).stdout == "True\n"
    other = type(made.torch).from_pretrained(made.source)
    with torch.no_grad():
        next(weight for name, weight in other.named_parameters() if ".1." in name and weight.ndim == 2).mul_(1.1)
    failed = onnxloss.check(made.folder, other, max_length=20)
    assert not failed.passed
    assert "Worst token" in str(failed) and "First layer that diverges" in str(failed)


def test_tasks_do_not_mix(bert, t5, gpt2, tmp_path):
    with pytest.raises(OnnxLossError, match=r"a causal model and .* a masked model.*do not compare"):
        onnxloss.compare(gpt2.folder, gpt2.folder, "the cat", also=bert.folder)
    with pytest.raises(OnnxLossError, match="task is seq2seq, and cannot be masked"):
        onnxloss.check(bert.folder, t5.source)
    for model in (bert.folder, bert.source):
        with pytest.raises(OnnxLossError, match="task is masked, and cannot be causal"):
            onnxloss.load(model, task="causal")
    onnxloss.check(gpt2.folder, save_reference=tmp_path / "causal.json", max_length=8)
    with pytest.raises(OnnxLossError, match="reference of a causal model"):
        onnxloss.check(bert.folder, reference_file=tmp_path / "causal.json")


def test_only_causal_folders_have_the_format_that_earlier_releases_open(bert, t5, gpt2):
    stored = [json.loads((made.folder / "onnxloss.json").read_text()) for made in (gpt2, bert, t5)]
    assert [manifest["format_version"] for manifest in stored] == [1, 2, 2]


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("perplexity", ["--protocol", "gptq"]),
        ("perplexity", ["--bos"]),
        ("perplexity", ["--no-bos"]),
        ("perplexity", ["--wikitext"]),
        ("perplexity", ["--chat"]),
        ("score", ["--chat"]),
        ("score", ["--bos"]),
        ("score", ["--word-boundary"]),
        ("export", ["--with-past"]),
        ("export", ["--position-ids"]),
        ("export", ["--no-shift"]),
    ],
)
def test_what_does_not_apply_is_refused_by_name(made, rows, cli, tmp_path, command, flags):
    inputs = [made.source, "-o", tmp_path / "out"] if command == "export" else [made.folder, rows]
    message = " ".join(cli(command, *inputs, *flags, status=2).err.split())
    assert flags[0] in message and "does not apply to" in message


def test_other_refusals(bert, t5, gpt2, rows, cli):
    from onnxloss.lm_eval import OnnxLossLM

    refusals = {
        "--masking does not apply to a causal": lambda: gpt2.model.score("a b", masking="word"),
        "--masking does not apply to an enc": lambda: t5.model.score(["a"], contexts=["b"], masking="word"),
        "--stride does not apply": lambda: t5.model.perplexity(["a"], contexts=["b"], stride=3),
        "given its source": lambda: t5.model.score("a"),
        "with --context-field does not apply": lambda: gpt2.model.perplexity(["a b"], contexts=["c"]),
        "Unknown masking": lambda: bert.model.score("a", masking="span"),
        "--token-type-ids does not apply": lambda: onnxloss.export(t5.source, rows.parent / "o", token_type_ids=True),
        "--group-by does not apply": lambda: onnxloss.score(t5.model, rows, group_by="from"),
        "lm-eval does not apply": lambda: OnnxLossLM(bert.model),
    }
    for message, call in refusals.items():
        with pytest.raises(OnnxLossError, match=message):
            call()
