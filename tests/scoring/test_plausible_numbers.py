"""Models and texts that give a plausible number which is wrong."""

import re

import numpy as np
import onnx
import pandas
import pytest
import tokenizers
import torch

import onnxloss
from support import signatures, truth
from support import tokenizer_family as family

TEXT = "the cat sat on the mat"


def test_packed_documents_are_scored_apart_unless_there_is_a_mask(mistral):
    ids, positions = torch.tensor([[5, 6, 7, 8, 9, 10]]), torch.tensor([[0, 1, 2, 0, 1, 2]])
    for more in ({}, {"attention_mask": torch.ones_like(ids)}, {"labels": torch.tensor([[-100, 6, 7, -100, 9, 10]])}):
        batch = {"input_ids": ids, "labels": ids, "position_ids": positions, **more}
        expected = mistral.torch(**batch, use_cache=False).loss.item()
        assert mistral.model.loss(**batch).loss == pytest.approx(expected, abs=1e-5)


def test_a_packed_row_may_be_longer_than_the_context(gpt2):
    ids = np.random.default_rng(0).integers(3, 300, (2, 100))
    labels = np.where(np.arange(100) == 0, -100, ids)
    found = gpt2.model.loss(ids.ravel(), labels=labels.ravel(), position_ids=np.tile(np.arange(100), 2))
    assert found.loss == pytest.approx(np.mean([truth.losses(gpt2.torch, row) for row in ids]), abs=1e-5)


@pytest.mark.parametrize(
    "is_odd",
    [lambda length: 300 < length < 500, lambda length: length > 100 and length == 333],
    ids=["a range", "behind another test"],
)
def test_a_branch_on_any_length_is_refused(is_odd, tmp_path):
    class Branching(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * (2 if is_odd(ids.shape[1]) else 1)

    with pytest.raises(onnxloss.OnnxLossError, match=r"length 3\d\d, off the traced path"):
        onnxloss.export(Branching(50, 50), tmp_path / "out", context=1024)


def test_the_context_that_such_a_refusal_advises_works(tmp_path):
    class Branching(family.Model):
        def forward(self, ids):
            logits = super().forward(ids)  # only the positions past the threshold change
            return logits * (1 + (torch.arange(ids.shape[1]) >= 40))[:, None] if ids.shape[1] > 40 else logits

    with pytest.raises(onnxloss.OnnxLossError, match="pass --context 40"):
        onnxloss.export(model := Branching(50), tmp_path / "out")
    found = onnxloss.load(onnxloss.export(model, tmp_path / "out", context=40)).loss(range(40))
    assert found.loss == pytest.approx(model.losses(range(40)).mean(), abs=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16])
def test_a_narrow_mask_does_not_make_a_graph_quantised(dtype, tmp_path):
    model = onnx.load(file := signatures.write("plain", tmp_path / "theirs"))
    (mask,) = (weight for weight in model.graph.initializer if weight.name == "triangle")
    mask.CopyFrom(onnx.numpy_helper.from_array(np.tril(np.ones((64, 64), dtype)), "narrow"))
    model.graph.node.insert(0, onnx.helper.make_node("Cast", ["narrow"], ["triangle"], to=onnx.TensorProto.FLOAT))
    buckets = onnx.numpy_helper.from_array(np.arange(1024).reshape(32, 32).astype(np.uint8), "buckets")
    model.graph.initializer.append(buckets)
    model.graph.node.append(onnx.helper.make_node("Cast", ["buckets"], ["indices"], to=onnx.TensorProto.INT64))
    onnx.save(model, file)
    report = onnxloss.check(file, signatures.Model())
    assert (report.precision, report.passed) == ("fp32", True)
    assert max(case.tolerance for case in report.cases) < 0.01


def test_compare_fails_on_a_tokenizer_that_drops_spaces(gpt2, copy, cli):
    stored = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    stored.normalizer = tokenizers.normalizers.Replace(" ", "")
    stored.save(str(copy / "tokenizer.json"))
    result = cli("compare", gpt2.folder, copy, "-", "--max-ppl-increase", 1, "--json", input=TEXT, status=1)
    assert not result.json()["passed"] and "The tokenizers differ: at token 1 of" in result.err
    assert cli("compare", gpt2.folder, copy, "-", "--json", input="0123").json()["passed"]  # the same tokens
    stored.normalizer = tokenizers.normalizers.Replace("\n", "")
    stored.save(str(copy / "tokenizer.json"))
    assert not onnxloss.compare(gpt2.folder, copy, [TEXT] * 3, protocol="gptq", window=8).passed  # it joins by "\n\n"


def test_bytes_and_words_where_windows_and_rows_meet(gpt2):
    assert gpt2.model.perplexity("0123456789" * 4, protocol="hf", window=4, stride=4).bytes == 30
    assert gpt2.model.perplexity(["1 2"] * 4, protocol="run-clm", window=12).words == 7


def test_a_special_token_that_swallows_the_space_after_it(gpt2, copy):
    stored = tokenizers.Tokenizer.from_file(str(copy / "tokenizer.json"))
    stored.add_special_tokens([tokenizers.AddedToken("</s>", rstrip=True)])
    stored.save(str(copy / "tokenizer.json"))
    expected = truth.losses(gpt2.torch, stored.encode("a</s>\n1").ids)[-1]
    (result,) = onnxloss.load(copy).loglikelihood([("a</s>\n", "1")])
    assert (result.logprob, result.tokens) == (pytest.approx(-expected, abs=1e-4), 1)


@pytest.mark.parametrize("call", ["score", "perplexity", "loglikelihood"])
def test_a_whole_table_is_refused(gpt2, call):
    with pytest.raises(onnxloss.OnnxLossError, match=r"whole table. Pass \w+ column"):
        getattr(gpt2.model, call)(pandas.DataFrame({"context": ["a b"], "the text": [TEXT]}))


def test_a_column_is_scored_and_a_missing_text_gives_its_index(gpt2):
    column = pandas.Series([TEXT, "a b", None])
    expected = truth.losses(gpt2.torch, gpt2.words(TEXT).input_ids).sum()
    assert gpt2.model.score(column.dropna())[0].nll == pytest.approx(expected, abs=1e-4)
    for call in (gpt2.model.score, gpt2.model.perplexity, lambda given: gpt2.model.score(["a"] * 3, contexts=given)):
        with pytest.raises(onnxloss.OnnxLossError, match="index 2"):
            call(column)


@pytest.mark.parametrize("command", ["perplexity", "score", "compare"])
def test_unknown_tokens_and_dropped_characters_are_counted(command, copy, cli):
    def said(text):
        return cli(command, copy, *[copy] * (command == "compare"), "-", input=text).err

    family.word_piece().save(str(copy / "tokenizer.json"))
    assert "9 byte(s) of the scored text" in said("the 下雨了 cat")
    assert "lacks" not in said("the cat")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    letters.save(str(copy / "tokenizer.json"))
    assert "9 byte(s) of the scored text" in said("the 下雨了 cat")


@pytest.mark.parametrize("flags", [[], ["--window", 4, "--stride", 4], ["--protocol", "hf", "--window", 4]])
def test_perplexity_and_its_page_list_each_token_once(gpt2, cli, tmp_path, flags):
    text = "Dvořák 下雨 the cat" if not flags else "0123456789"
    found = cli(
        "perplexity", gpt2.folder, "--text", text, "--per-token", "--json", "--html", tmp_path / "a.html", *flags
    )
    tokens = found.json()["per_token"]
    assert ("".join(token["token"] for token in tokens), len(tokens)) == (text, len(gpt2.words(text).input_ids))
    assert sum(token["loss"] or 0 for token in tokens) == pytest.approx(found.json()["nll"])
    shown = re.sub(r"<[^>]*>|\s", "", (tmp_path / "a.html").read_text().rpartition("<h2")[2])
    assert text.replace(" ", "") in shown


def test_a_word_with_no_token_of_its_own_has_no_loss(copy, cli):
    phrases = tokenizers.Tokenizer(
        tokenizers.models.Unigram([("<unk>", 0), ("of the", -1), (" cat", -1), ("a ", -1)], 0)
    )
    phrases.save(str(copy / "tokenizer.json"))
    (row,) = cli("score", copy, "-", "--per-word", "--bos", input="a of the cat").rows()
    assert [word["loss"] is None for word in row["per_word"]] == [False, False, True, False]
