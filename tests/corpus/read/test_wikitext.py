"""The name `wikitext2`, against a stand-in in a local Hub cache. The real download has not been run."""

import math

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest

from onnxloss.corpus.read import wikitext
from onnxloss.scoring.perplexity import protocols
from support import data, truth

ROWS = ["", " = Cats = \n", "", " The cat @-@ sat . \n", "", " = = Mats = = \n", "", " = Dogs = \n", "", " It ran . \n"]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    def serve(rows):
        repository = tmp_path / "datasets--Salesforce--wikitext"
        (file := repository / "snapshots" / ("a" * 40) / wikitext.FILE).parent.mkdir(parents=True)
        pyarrow.parquet.write_table(pyarrow.table({"text": rows}), file)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("a" * 40)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return serve


def test_each_protocol_gets_its_form(stand_in, gpt2, cli):
    assert "not cached" in cli("perplexity", gpt2.folder, "wikitext2", status=2).err
    stand_in(ROWS)
    expected = truth.losses(gpt2.torch, gpt2.words("\n\n".join(ROWS)).input_ids).sum()
    assert cli("perplexity", gpt2.folder, "wikitext2", "--json").json()["nll"] == pytest.approx(expected, abs=1e-3)
    expected = [truth.losses(gpt2.torch, gpt2.words(row).input_ids).sum() if row else None for row in ROWS]
    assert [row["nll"] for row in cli("score", gpt2.folder, "wikitext2").rows()] == pytest.approx(expected, abs=1e-3)
    articles = [" = Cats =\n\nThe cat-sat.\n\n== Mats ==\n", " = Dogs =\n\nIt ran.\n"]
    expected = sum(truth.losses(gpt2.torch, [1, *gpt2.words(text).input_ids]).sum() for text in articles)
    found = cli("perplexity", gpt2.folder, "wikitext2", "--protocol", "lm-eval", "--json").json()
    assert found["nll"] == pytest.approx(expected, abs=1e-3)
    compared = cli("compare", gpt2.folder, gpt2.folder, "wikitext2", "--protocol", "lm-eval", "--json").json()
    assert compared["base_perplexity"] == pytest.approx(math.exp(expected / found["tokens"]), rel=1e-4)


def test_the_forms_of_a_few_rows_are_laid_out_as_the_published_files(stand_in):
    stand_in(ROWS)
    cats, dogs = " = Cats = \n \n The cat @-@ sat . \n \n = = Mats = = \n ", " = Dogs = \n \n It ran . \n"
    assert wikitext.documents(protocols.LLAMA_CPP.wikitext_form) == [f" \n{cats}\n{dogs}"]
    assert wikitext.documents(protocols.HF.wikitext_form) == ["\n\n".join(ROWS)]
    assert wikitext.documents(protocols.LM_EVAL.wikitext_form) == [cats, dogs]


@pytest.mark.skipif(data.folder() is None, reason=data.MISSING)
def test_the_forms_equal_the_published_files(stand_in):
    raw, joined = ((data.folder() / f"wiki.test.{name}").read_text(encoding="utf-8") for name in ("raw", "joined.txt"))
    stand_in([f"{line}\n" if line.strip() else "" for line in raw.split("\n")[:-1]])
    assert wikitext.documents(protocols.LLAMA_CPP.wikitext_form) == [raw]
    assert wikitext.documents(protocols.HF.wikitext_form) == [joined]
    assert wikitext.documents(protocols.LM_EVAL.wikitext_form) == [
        row["page"] for row in data.rows("wiki.test.documents.jsonl")
    ]
