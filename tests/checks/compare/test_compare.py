import shutil

import numpy as np
import pytest
import tokenizers
import torch

import onnxloss
from onnxloss.runtime.runner import Runner
from support import corpora, signatures, tiny, truth

TEXTS = corpora.texts(30)


def test_every_figure_matches_pytorch(gpt2, exported):
    other = exported("gpt2", precision="int8")
    mistral = exported("mistral", add_bos=True)  # another model with the same vocabulary
    rows = [gpt2.words(text).input_ids for text in TEXTS]
    p, q = (torch.cat([truth.logits(m.torch, row)[:-1] for row in rows]).log_softmax(-1) for m in (gpt2, mistral))
    a, b = (np.concatenate([truth.losses(m.torch, row) for row in rows]) for m in (gpt2, mistral))
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1).numpy()
    ratio, ends = np.exp((b - a).mean()), np.cumsum([len(row) - 1 for row in rows])
    expected = {
        "base_perplexity": np.exp(a.mean()),
        "other_perplexity": np.exp(b.mean()),
        "perplexity_ratio": ratio,
        "perplexity_ratio_stderr": ratio * truth.clustered_stderr(np.split(b - a, ends[:-1])),
        "kl_mean": kl.mean(),
        "kl_median": np.median(kl),
        "kl_p99": np.quantile(kl, 0.99),
        "kl_p999": np.quantile(kl, 0.999),
        "kl_mean_stderr": truth.clustered_stderr(np.split(kl, ends[:-1])),
        "other_bits_per_weight": 8
        * sum(file.stat().st_size for file in mistral.folder.glob("model.onnx*"))
        / mistral.torch.num_parameters(),
        "kl_max": kl.max(),
        "top1_agreement": (p.argmax(-1) == q.argmax(-1)).double().mean().item(),
        "probability_change_mean": (np.exp(-b) - np.exp(-a)).mean(),
    }
    found = vars(onnxloss.compare(gpt2.folder, mistral.folder, TEXTS))
    assert "the other's ['<s>'" in found["failures"][0]  # its own tokenizer would add BOS
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    quantised = onnxloss.compare(gpt2.folder, other.folder, TEXTS)
    assert 0 < quantised.kl_mean < 0.01 and quantised.other_bytes < quantised.base_bytes


def test_thresholds_set_the_exit_status(gpt2, exported, cli):
    arguments = ("compare", gpt2.folder, exported("gpt2", precision="int8").folder, "-")
    text = "\n".join(TEXTS)
    assert cli(*arguments, "--max-kl", 0.1, "--max-ppl-increase", 5, "--json", input=text).json()["passed"]
    assert "KL divergence" in cli(*arguments, "--max-kl", 1e-9, input=text, status=1).err
    assert "Perplexity rose" in cli(*arguments, "--max-ppl-increase", -50, input=text, status=1).err


def test_a_fine_tune_that_adds_a_pad_token_still_compares_by_the_token(gpt2, tmp_path):
    words, wider = tiny.tokenizer(), tiny.model("gpt2", vocab_size=tiny.VOCABULARY + 1)
    words.add_special_tokens({"pad_token": "[PAD]"})
    folder, ids = onnxloss.export(wider, tmp_path / "wider", tokenizer=words), gpt2.words(TEXTS[0]).input_ids
    p, q = (truth.logits(model, ids)[:-1, : tiny.VOCABULARY].log_softmax(-1) for model in (gpt2.torch, wider))
    expected = (p.exp() * (p - q)).sum(-1).mean().item()
    assert onnxloss.compare(gpt2.folder, folder, TEXTS[0]).kl_mean == pytest.approx(expected, rel=1e-4)
    assert "1 id(s) that it lacks" in onnxloss.compare(folder, gpt2.folder, TEXTS[0]).notes[0]


def test_different_tokenizers_compare_by_the_byte(gpt2, copy):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    letters.save(str(copy / "tokenizer.json"))
    result = onnxloss.compare(gpt2.folder, copy, "the cat sat")
    expected = (
        truth.losses(gpt2.torch, list(b"the cat sat"))[2:].sum() / np.log(2) / 8
    )  # "the" is one token of the base
    assert (result.other_bits_per_byte, result.kl_mean) == (pytest.approx(expected, abs=1e-4), None)
    assert "tokenizers differ" in result.notes[0]
    with pytest.raises(onnxloss.OnnxLossError, match="--max-kl"):
        onnxloss.compare(gpt2.folder, copy, "the cat sat", max_kl=1)


def pytorch_kl(base, other, text):
    ids = tiny.tokenizer()(text).input_ids
    p, q = (truth.logits(model, ids)[:-1].log_softmax(-1) for model in (base, other))
    return torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean").item()


def test_several_variants_share_one_run_of_the_base(gpt2, longrope, copy, cli, tmp_path, monkeypatch):
    runs, run = [], Runner.run_bodies
    monkeypatch.setattr(Runner, "run_bodies", lambda self, wave: runs.append(self.folder) or run(self, wave))
    cli("compare", gpt2.folder, copy, "-", input=TEXTS[0])
    base_runs_for_one = runs.count(gpt2.folder)
    runs.clear()

    odd_name = shutil.copytree(longrope.folder, tmp_path / "a|<b>")
    (summary := tmp_path / "summary.md").write_text("An earlier step.\n")
    arguments = ("compare", gpt2.folder, copy, "-", "--also", odd_name, "--max-kl", 0.01)
    result = cli(*arguments, "--markdown", summary, "--json", input=TEXTS[0], status=1).json()
    assert runs.count(gpt2.folder) == base_runs_for_one > 0
    expected = [0, pytorch_kl(gpt2.torch, longrope.torch, TEXTS[0])]
    assert [variant["kl_mean"] for variant in result["variants"]] == pytest.approx(expected, abs=1e-5)
    assert [variant["passed"] for variant in result["variants"]] == [True, False] and not result["passed"]

    earlier, verdict, _, header, *rest = summary.read_text().splitlines()
    assert (earlier, verdict[:11]) == ("An earlier step.", "### FAILED:")
    assert header.endswith(r"| copy | a\|&lt;b&gt; |") and "| Result |  | passed | FAILED |" in rest
    assert "copy" in cli(*arguments, input=TEXTS[0], status=1).out.splitlines()[0]
    assert "variants" not in cli("compare", gpt2.folder, copy, "-", "--json", input=TEXTS[0]).json()


def test_a_bare_file_borrows_the_bases_tokenizer_and_says_so(gpt2, cli, tmp_path):
    bare = signatures.write("plain", tmp_path / "bare")
    for file in (tmp_path / "bare").glob("tokenizer*"):
        file.unlink()
    result = cli("compare", gpt2.folder, bare, "-", "--window", 64, "--json", input=TEXTS[0]).json()
    expected = signatures.losses(gpt2.words(TEXTS[0]).input_ids).mean()
    assert result["other_perplexity"] == pytest.approx(np.exp(expected), rel=1e-4)
    assert "no tokenizer beside it" in result["notes"][0]
