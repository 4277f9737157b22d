"""Windows' own Python and wheels, under Wine. `make test-windows` installs them.

Wine, like Windows, will not rename, replace or remove a file that is open or mapped. stricter/ adds the rules that
Wine lacks. Pipes have the code page 1252.
"""

import csv
import json
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import torch

from platforms import set_up
from support import corpora, signatures, tiny, truth

pytestmark = pytest.mark.windows
TEXT = "the cat sat on the mat"
SCRIPTS = "the café 港 кот 🚢"
SOURCE, FOLDER = "модель 1", "出力 é"
IN_USE = "is open in"


def nll(model, text):
    return pytest.approx(truth.losses(model, tiny.tokenizer(add_bos=True)(text).input_ids).sum(), abs=1e-3)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def save(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer(add_bos=True).save_pretrained(folder)
    return model


def holding(statement):
    """Arguments for Python: run the statement, and then the command that follows."""
    return "-c", f"import os, sys, onnxloss\n{statement}\nfrom onnxloss.cli.main import main; main()"


def with_loaded(folder):
    return holding(f"model = onnxloss.load({str(folder)!r}); model.perplexity({TEXT!r})")


@pytest.mark.parametrize(
    ("options", "limit"),
    [([], 1e-4), (["--precision", "int8"], 0.1), (["--precision", "fp16", "--long"], 0.02)],
    ids=str,
)
def test_an_export_over_an_older_one(windows, stored, options, limit):
    model = save(tiny.model("mistral").bfloat16(), windows.folder / SOURCE)
    model = type(model).from_pretrained(windows.folder / SOURCE, dtype=torch.float32)
    (shutil.copytree(stored.fp32, windows.folder / FOLDER) / "notes.txt").write_text("mine")
    said = windows.onnxloss("export", SOURCE, "-o", FOLDER, *options).out
    assert names(windows.folder) == sorted([SOURCE, FOLDER]) and (windows.folder / FOLDER / "notes.txt").exists()
    assert 'Next: onnxloss perplexity "' in said  # cmd.exe knows no other quotes

    expected = truth.losses(model, tiny.tokenizer(add_bos=True)(SCRIPTS).input_ids)
    (row,) = windows.onnxloss("score", FOLDER, "--text", SCRIPTS, "--per-token").rows()
    worst = np.abs([token["loss"] for token in row["per_token"]] - expected).max()
    print(f"The worst error is {worst:.1e}")
    assert row["text"] == SCRIPTS and worst < limit


def test_a_model_from_the_hub_goes_through_the_cache_and_check(windows, hub):
    model = save(tiny.model("gpt2"), windows.folder / SOURCE)
    hub.push("team/tiny", windows.folder / SOURCE)
    windows.variables |= {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url, "HF_HOME": "загрузки 1"}
    assert windows.onnxloss("perplexity", "team/tiny", "--text", TEXT, "--json").json()["nll"] == nll(model, TEXT)
    assert windows.onnxloss("check", "team/tiny", "--junit", "отчёт 1.xml", "--json").json()["passed"]
    assert 'failures="0"' in (windows.folder / "отчёт 1.xml").read_text()
    assert len(windows.onnxloss("cache", "clear", "--json").json()["entries"]) == 1
    assert windows.onnxloss("cache", "list", "--json").json()["entries"] == []


FAILING_PROOFS = """
from onnxloss.checks.parity import judge
from onnxloss.runtime.runner import Runner
run = Runner.run
def fail(self, *arguments):
    values = run(self, *arguments)
    if {when}:
        raise {error}
    return values
Runner.run = fail
"""


def test_experts_that_are_stacked_in_a_mapped_temporary_file(windows):
    model = save(tiny.model("qwen2_moe").bfloat16(), windows.folder / SOURCE)
    model = type(model).from_pretrained(windows.folder / SOURCE, dtype=torch.float32)
    on_disk = holding("from onnxloss.exporters.load import lazy_weights; lazy_weights._MOST_BYTES_IN_MEMORY = 0")
    assert windows.python(*on_disk, "perplexity", SOURCE, "--text", TEXT, "--json").json()["nll"] == nll(model, TEXT)
    assert names(windows.folder.with_name("кэш é")) == ["exports", "lowered"]


def test_the_second_try_writes_over_the_weights_that_the_first_one_mapped(windows):
    model = save(tiny.model("mistral"), windows.folder / SOURCE)
    failing = FAILING_PROOFS.format(when="self.manifest.capabilities.fused", error="onnxloss.OnnxLossError('wrong')")
    assert windows.python(*holding(failing), "export", SOURCE, "-o", FOLDER, "--json").json()["path"] == "plain"
    assert windows.onnxloss("perplexity", FOLDER, "--text", TEXT, "--json").json()["nll"] == nll(model, TEXT)


def test_ctrl_c_in_the_self_check_leaves_no_weights_behind(windows):
    file = signatures.write("plain", windows.folder / SOURCE)
    interrupted = holding(FAILING_PROOFS.format(when=True, error="KeyboardInterrupt"))
    windows.python(*interrupted, "attach", file, "-o", FOLDER, status=130)
    assert names(windows.folder) == [SOURCE]


def test_a_loaded_folder_is_refused_before_the_work_and_stays_whole(windows, stored):
    save(tiny.model("gpt2"), windows.folder / SOURCE)
    folder = shutil.copytree(stored.fp32, windows.folder / FOLDER)
    said = windows.python(*with_loaded(FOLDER), "export", SOURCE, "-o", FOLDER, status=2).err
    assert IN_USE in said and "PyTorch" not in said
    assert contents(folder) == contents(stored.fp32) and names(windows.folder) == sorted([SOURCE, FOLDER])


LOADED_MEANWHILE = """
import sys, onnxloss
from onnxloss.jobs.export import attach
file, folder, text = sys.argv[1:]
write, models = attach.write, []
attach.write = lambda *arguments: (write(*arguments), models.append(onnxloss.load(folder).open()))
try:
    onnxloss.attach(file, folder)
except onnxloss.OnnxLossError as error:
    print(error, file=sys.stderr)
print(models[0].perplexity(text).nll)
attach.write = write
del models[0]
print(onnxloss.load(onnxloss.attach(file, folder)).perplexity(text).nll)
"""


def test_a_folder_that_is_loaded_during_the_work_can_be_replaced_once_its_model_is_deleted(windows, stored):
    shutil.copytree(stored.fp32, windows.folder / FOLDER)
    result = windows.python("-c", LOADED_MEANWHILE, signatures.write("plain", windows.folder / SOURCE), FOLDER, TEXT)
    new = pytest.approx(signatures.losses(tiny.tokenizer()(TEXT).input_ids).sum(), abs=1e-3)
    assert IN_USE in result.err and result.rows() == [nll(stored.torch, TEXT), new]
    assert names(windows.folder) == sorted([SOURCE, FOLDER])


def test_a_loaded_model_stays_whole_in_the_cache(windows):
    file = signatures.write("plain", windows.folder / SOURCE)
    expected = pytest.approx(signatures.losses(tiny.tokenizer()(TEXT).input_ids).sum(), abs=1e-3)
    scoring = ("perplexity", file, "--text", TEXT, "--json")
    assert IN_USE in windows.python(*with_loaded(file), "cache", "clear", status=2).err
    assert windows.onnxloss(*scoring).json()["nll"] == expected

    changed_while_loaded = holding(f"model = onnxloss.load({str(file)!r}).open(); os.utime({str(file)!r}, (1, 1))")
    assert windows.python(*changed_while_loaded, *scoring).json()["nll"] == expected
    assert len(windows.onnxloss("cache", "clear", "--json").json()["entries"]) == 2


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-4), ("int8", 0.03)])
def test_a_stored_folder_matches_its_reference_file(windows, stored, precision, limit):
    shutil.copytree(stored.folder / precision, windows.folder / FOLDER)
    report = windows.onnxloss("check", FOLDER, "--reference-file", stored.folder / "reference.json", "--json").json()
    worst = max(case["error"] for case in report["cases"])
    print(f"The worst error is {worst:.1e}")
    assert report["passed"] and len(report["cases"]) > 20 and worst < limit


def test_compare_with_a_page(windows, stored):
    (windows.folder / "книга 1.txt").write_bytes(f"{SCRIPTS}\r\n{TEXT}".encode("utf-8-sig"))
    result = windows.onnxloss(
        "compare", stored.fp32, stored.int8, "книга 1.txt", "--html", "頁 1.html", "--json"
    ).json()
    losses = truth.losses(stored.torch, tiny.tokenizer(add_bos=True)(f"{SCRIPTS}\n{TEXT}").input_ids)
    assert result["base_perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-5)
    assert 0 < result["kl_mean"] < 0.01 and "港" in (windows.folder / "頁 1.html").read_text()


KILLED = """
from onnxloss.runtime.runner import Runner
run, calls = Runner.run, iter(range(3))
Runner.run = lambda *arguments: os.kill(os.getpid(), 9) if next(calls, None) is None else run(*arguments)
"""


def test_a_killed_run_resumes_and_another_output_takes_its_scores(windows, stored):
    texts = [f"{text} {SCRIPTS}"[-60:] for text in corpora.texts(100)]
    corpora.write_rows(windows.folder / "корпус 1.jsonl", [{"text": text} for text in texts])
    arguments = ("score", stored.fp32, "корпус 1.jsonl", "--batch-tokens", 256, "--threads", 2, "--json", "-o")
    windows.python(*holding(KILLED), *arguments, "点 1.jsonl", status=9)
    assert not (windows.folder / "点 1.jsonl").exists()

    resumed = windows.onnxloss(*arguments, "点 1.jsonl")
    rows = corpora.read_rows(windows.folder / "点 1.jsonl")
    assert "Resuming" in resumed.err and [row["text"] for row in rows] == texts
    assert [row["nll"] for row in rows] == [nll(stored.torch, text) for text in texts]
    again = windows.onnxloss(*arguments, "点 2.csv").json()
    with (windows.folder / "点 2.csv").open(newline="") as file:
        _, *table = csv.reader(file)
    assert again["reused_tokens"] == again["tokens"] and [cells[0] for cells in table] == texts


def test_a_pattern_gives_shards_of_each_format(windows, stored):
    rows = [{"text": TEXT}, {"text": SCRIPTS}]
    corpora.write_rows(windows.folder / "данные 1" / "甲" / "a.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), windows.folder / "данные 1" / "b.parquet")
    for _ in range(2):
        windows.onnxloss("score", stored.fp32, "данные 1\\**\\*.*", "-o", f"{FOLDER}\\", "--overwrite")
    written = corpora.read_rows(windows.folder / FOLDER / "甲" / "a.jsonl")
    written += pyarrow.parquet.read_table(windows.folder / FOLDER / "b.parquet").to_pylist()
    assert [row["nll"] for row in written] == [nll(stored.torch, row["text"]) for row in rows * 2]


def test_shards_from_two_drives_are_refused(windows, stored):
    corpora.write(windows.folder / "a.jsonl", 2)
    corpora.write(set_up.ROOT / "build" / "windows" / "wine" / "drive_c" / "b.jsonl", 2)
    assert "drives" in windows.onnxloss("score", stored.fp32, "a.jsonl", "C:\\b.jsonl", "-o", "out\\", status=2).err


def test_an_output_that_is_open_elsewhere_is_refused_and_kept(windows, stored):
    (windows.folder / "out.csv").write_text("mine")
    arguments = ("score", stored.fp32, "--text", TEXT, "-o", "out.csv", "--overwrite")
    assert IN_USE in windows.python(*holding("spreadsheet = open('out.csv')"), *arguments, status=2).err
    assert contents(windows.folder) == {"out.csv": b"mine"}


READ_ONLY = """
def refuse(event, arguments, tries=iter(range(100))):
    if event == "open" and os.path.dirname(str(arguments[0])).endswith("Program Files"):
        raise PermissionError(13, "Permission denied") if next(tries, None) is not None else SystemExit("It hangs")
sys.addaudithook(refuse)
"""


def test_a_folder_that_may_not_be_written_is_refused_at_the_first_try(windows, stored):
    """Wine has no access lists, so a hook refuses instead."""
    (windows.folder / "Program Files").mkdir()
    arguments = ("score", stored.fp32, "--text", TEXT, "-o", "Program Files\\out.csv")
    assert "Cannot write" in windows.python(*holding(READ_ONLY), *arguments, status=2).err


def test_a_text_is_never_taken_for_a_pattern_or_a_variable(windows, stored):
    (windows.folder / "Whom").touch()
    texts = ["Who?", "the %OS% cat", "it's $OS", "~/the cat"]
    rows = windows.onnxloss("score", stored.fp32, *(word for text in texts for word in ("--text", text))).rows()
    assert [(row["text"], row["nll"]) for row in rows] == [(text, nll(stored.torch, text)) for text in texts]


@pytest.mark.parametrize("options", [[], ["--keep-fraction", 1]], ids=str)
def test_pipes_carry_utf_8_whatever_the_code_page(windows, stored, options):
    text = f"{SCRIPTS}\r\n\x1a{TEXT}"
    line = json.dumps({"text": text}, ensure_ascii=False) + "\r\n"
    result = windows.onnxloss("score", stored.fp32, "-", *options, input=line.encode())
    assert [(row["text"], row["nll"]) for row in result.rows()] == [(text, nll(stored.torch, text))]
    assert "\r" not in result.out


def test_what_the_code_page_lacks_is_escaped_in_tables_errors_and_help(windows, stored):
    assert "\\u6e2f" in windows.onnxloss("perplexity", stored.fp32, "--text", SCRIPTS, "--per-token").out
    assert "\\u6e2f.txt matches no file" in windows.onnxloss("perplexity", stored.fp32, "港.txt", status=2).err
    assert "--keep-fraction" in windows.onnxloss("score", "--help").out


HEAD = """
import subprocess, sys
process = subprocess.Popen([sys.executable, "-m", "onnxloss", *sys.argv[1:]], stdout=subprocess.PIPE)
process.stdout.close()
sys.exit(process.wait())
"""


@pytest.mark.parametrize("command", [["perplexity"], ["score"], ["score", "--keep-fraction", 1]], ids=str)
def test_a_closed_pipe_ends_it_quietly(windows, stored, command):
    assert "Error" not in windows.python("-c", HEAD, *command, stored.fp32, "--text", TEXT, status=141).err


def test_our_kernels_run(windows, stored):
    found = windows.onnxloss("perplexity", stored.fp32, "--text", TEXT, "--json", "--threads", 2).json()
    losses = truth.losses(stored.torch, tiny.tokenizer(add_bos=True)(TEXT).input_ids)
    assert found["kernels"] in ["avx512", "avx2"] and found["loss"] == pytest.approx(losses.mean(), abs=1e-5)
