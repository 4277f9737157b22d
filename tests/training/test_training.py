"""On the real onnxruntime-training: `make test-train`."""

import copy
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
import transformers

import onnxloss
from onnxloss.checks.parity.cases import PROSE
from support import chats, corpora, tiny, truth

pytestmark = pytest.mark.train
MODELS = ["gpt2", "llama", "gpt_neox"]


def batch(seed, lengths=(12, 7)):
    ids, mask = truth.padded(lengths, tiny.VOCABULARY, seed=seed)
    return {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask, ids, -100)}


def pytorch_loss(model, batches):
    """The mean over all their targets."""
    counts = [(b["labels"][:, 1:] != -100).sum() for b in batches]
    losses = [model(**{name: torch.tensor(x) for name, x in b.items()}).loss for b in batches]
    return sum(loss * int(count) for loss, count in zip(losses, counts, strict=True)) / int(sum(counts))


@pytest.mark.parametrize("model_type", MODELS)
def test_each_gradient_equals_pytorchs(model_type, tmp_path):
    from onnxruntime.training import api

    model = tiny.model(model_type)
    folder = onnxloss.export(model, tmp_path / "out", for_training=True)
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
    api.Optimizer(folder / "optimizer_model.onnx", module)
    (expected := pytorch_loss(model, [batch(0)])).backward()
    assert module(*batch(0).values()) == pytest.approx(expected.item(), abs=1e-5)
    ours = {name: parameter.grad for name, parameter in state.parameters if parameter.requires_grad}
    assert set(ours) == set(dict(model.named_parameters()))  # so tied weights are one
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(ours[name], parameter.grad, atol=1e-5, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("model_type", MODELS)
def test_ten_steps_equal_pytorchs_adamw(model_type, tmp_path):
    model = tiny.model(model_type)
    batches = [batch(seed % 4, (12, 3 + seed % 4 * 3)) for seed in range(20)]
    given = [{**b, "extra": "kept out", "past": None} for b in batches]
    given.insert(3, {"input_ids": [[4, 5]], "labels": [[-100, -100]]})
    settings = {"steps": 10, "lr": 1e-3, "accumulate": 2, "warmup": 2, "clip": 0.5, "weight_decay": 0.1}
    result = onnxloss.train(model, iter(given), tmp_path / "out", **settings)

    optimizer, expected = torch.optim.AdamW(model.parameters(), weight_decay=0.1), []
    for step in range(10):
        optimizer.param_groups[0]["lr"] = 1e-3 * min((step + 1) / 2, (10 - step) / 8)
        optimizer.zero_grad()
        (loss := pytorch_loss(model, batches[2 * step : 2 * step + 2])).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        expected.append(loss.item())
    assert (result.losses, result.skipped_batches) == (pytest.approx(expected, abs=1e-4), 1)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    final = pytorch_loss(model, batches[:1]).item()
    found = [pytorch_loss(saved, batches[:1]).item(), onnxloss.load(tmp_path / "out").loss(**batches[0]).loss]
    assert found == pytest.approx([final] * 2, abs=1e-4)
    assert onnxloss.check(tmp_path / "out").passed


def test_conversations_teach_the_tokens_that_are_scored(chat, cli, tmp_path):
    conversations = [chats.conversation("the cat?", "it sat", "and?", "it ran"), chats.conversation("a", "the park")]
    corpus = corpora.write_rows(tmp_path / "in.jsonl", [{"messages": messages} for messages in conversations])
    options = ("--steps", 3, "--lr", 1e-3, "--held-out", 0, "--warmup", 0, "--schedule", "constant", "--clip", 0)
    result = cli("train", chat.folder, corpus, "--chat", "-o", tmp_path / "out", *options, "--json").json()

    encoded = [chats.ids_and_mask(chat.words, messages) for messages in conversations]
    batches = [{"input_ids": ids[None], "labels": np.where(mask, ids, -100)[None]} for ids, mask in encoded]
    model = copy.deepcopy(chat.torch)
    optimizer, expected = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := pytorch_loss(model, batches)).backward()
        optimizer.step()
        expected.append(loss.item())
    assert result["losses"] == pytest.approx(expected, abs=1e-4)
    after = onnxloss.load(tmp_path / "out").perplexity(conversations, chat=True)  # the template came along
    assert after.loss == pytest.approx(pytorch_loss(model, batches).item(), abs=1e-4)
    in_python = onnxloss.train(chat.source, conversations, tmp_path / "last", chat=True, turns="last", held_out=0)
    last_turns = np.concatenate([chats.turn_losses(chat, messages)[-1] for messages in conversations])
    assert in_python.losses == pytest.approx([last_turns.mean()], abs=1e-4)


def test_a_turn_of_weight_0_is_not_learnt(chat, tmp_path):
    messages = chats.conversation("the cat?", "it sat", "and?", "it ran")
    weighted = [messages[0], messages[1] | {"weight": 0}, *messages[2:]]
    result = onnxloss.train(chat.source, [weighted, weighted[:2]], tmp_path / "out", chat=True, held_out=0)
    assert result.losses == pytest.approx([chats.turn_losses(chat, messages)[-1].mean()], abs=1e-4)
    assert "no-turn" in [notice.kind for notice in result.notices]


def test_a_conversation_that_is_cut_is_among_the_notices(chat, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus = corpora.write_rows(tmp_path / "in.jsonl", [{"messages": chats.conversation(*corpora.texts(8))}])
    found = cli("train", chat.folder, corpus, "--chat", "--block", 16, "--find-lr", "--steps", 4, "--json").json()
    assert "cut-context" in [notice["kind"] for notice in found["notices"]]


def test_kill_9_then_resume_with_only_some_parameters(gpt2, cli, tmp_path):
    corpus = corpora.write(tmp_path / "in.jsonl", 200)
    options = [
        "--steps",
        "300",
        "--lr",
        "1e-3",
        "--block",
        "32",
        "--trainable",
        "*.mlp.*",
        "--save-every",
        "10",
        "--json",
    ]
    process = subprocess.Popen(
        [sys.executable, "-m", "onnxloss", "train", gpt2.folder, corpus, "-o", tmp_path / "a", *options]
    )
    while process.poll() is None and not (tmp_path / "a.checkpoints" / "last.checkpoint").exists():
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -9
    assert "another lr" in cli("train", gpt2.folder, corpus, "-o", tmp_path / "a", *options, "--lr", 1, status=2).err
    resumed, straight = (cli("train", gpt2.folder, corpus, "-o", tmp_path / name, *options).json() for name in "ab")
    assert 0 < resumed["resumed_from"] < 300
    assert resumed["losses"] == pytest.approx(straight["losses"], abs=1e-4)
    assert resumed["held_out_after"] < resumed["held_out_before"] / 2
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a").state_dict()
    changed = {name for name, x in gpt2.torch.state_dict().items() if not torch.equal(x, trained[name])}
    assert changed == {name for name in trained if ".mlp." in name}


def test_distilgpt2_learns_a_small_text(shared, cli, tmp_path):
    output = shared / "tuned"
    result = cli("train", "distilgpt2", "-", "-o", output, "--steps", 20, "--batch-size", 1, "--json", input=PROSE[0])
    assert len(result.json()["losses"]) == 20
    ids = transformers.AutoTokenizer.from_pretrained("distilgpt2")(PROSE[0]).input_ids
    before, after = (
        truth.losses(transformers.AutoModelForCausalLM.from_pretrained(n), ids).mean() for n in ("distilgpt2", output)
    )
    assert np.exp(after) < np.exp(before) / 2

    # The current runtime, from the ordinary environment, scores it on the tuned path.
    command = [os.environ["ONNXLOSS_PYTHON"], "-m", "onnxloss", "perplexity", output, "--text", PROSE[0], "--json"]
    scored = json.loads(subprocess.check_output(command))
    assert (scored["loss"], scored["path"]) == (pytest.approx(after, abs=1e-4), "fused, packed")


def test_the_range_test_suggests_a_rate_and_changes_nothing(tmp_path):
    before = copy.deepcopy(model := tiny.model("gpt2")).state_dict()
    result = onnxloss.find_lr(model, corpora.texts(200), tokenizer=tiny.tokenizer(), plot=tmp_path / "lr.png", block=32)
    assert 1e-4 < result.suggested_lr < 1e-1 and min(result.losses) < result.losses[0] - 1
    assert (tmp_path / "lr.png").read_bytes().startswith(b"\x89PNG")
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())


@pytest.mark.parametrize(
    ("model_type", "corpus", "settings", "message"),
    [
        ("gpt2", ["", " "], {}, "corpus is empty"),
        ("gpt2", ["a b"], {"block": tiny.CONTEXT + 1}, "past the model's context"),
        ("gpt2", ["a b"], {"trainable": "*.nothing"}, "matches no parameter"),
        ("gpt2", [chats.conversation("a", "b")], {"chat": True}, "no chat template"),
        ("gpt2", ["a b"], {"lr": -1}, "lr must be"),
        ("gpt2", ["a b"], {"provider": "cuda"}, "CPU only"),
        ("gpt2", [{"input_ids": [[1, tiny.VOCABULARY]]}], {}, "column 1 is 320"),
        ("gpt2", [{"input_ids": [[1, 2]], "labels": [[1, -1]]}], {}, "column 1 is -1"),
        ("gpt2", [{"input_ids": [[1] * (tiny.CONTEXT + 1)]}], {}, "160 positions"),
        ("gpt2", [{"input_ids": [[1, 2]], "labels": [[-100, -100]]}], {}, "No batch has a target"),
        ("mixtral", ["a b"], {}, "mixtral model .* no gradients"),
        ("mamba", ["a b"], {}, "no gradient for this mamba"),
    ],
)
def test_bad_input_is_named_before_any_training(model_type, corpus, settings, message, tmp_path):
    with pytest.raises(onnxloss.OnnxLossError, match=message):
        onnxloss.train(tiny.model(model_type), corpus, tmp_path / "out", tokenizer=tiny.tokenizer(), **settings)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("task", "model_type"), [("masked", "bert"), ("seq2seq", "t5")])
def test_only_causal_models_are_trained(task, model_type, tmp_path):
    model = tiny.of_task(task, model_type)
    with pytest.raises(onnxloss.OnnxLossError, match="`train` does not apply to"):
        onnxloss.train(model, ["a b"], tmp_path / "out", tokenizer=tiny.tokenizer())
    with pytest.raises(onnxloss.OnnxLossError, match="--for-training does not apply to"):
        onnxloss.export(model, tmp_path / "out", for_training=True)


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(gpt2, tmp_path):
    from onnxruntime.training import api

    with pytest.raises(onnxloss.OnnxLossError, match=r"not finite.*last\.checkpoint"):
        onnxloss.train(gpt2.torch, [batch(0)], tmp_path / "out", steps=60, lr=1e3, weight_decay=1, save_every=1)
    state = api.CheckpointState.load_checkpoint(tmp_path / "out.checkpoints" / "last.checkpoint")
    assert all(np.isfinite(parameter.data).all() for _, parameter in state.parameters)
    assert not (tmp_path / "out").exists()
