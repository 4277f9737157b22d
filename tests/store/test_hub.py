"""A failure to find out is not an answer, and is never cached. HUB_SWEEP=all tries each fault at each request."""

import itertools
import os
import re
import shutil
import time

import huggingface_hub
import peft
import pytest
import torch
import transformers

import onnxloss
from onnxloss.exporters.load import hf_tokenizer, loading
from onnxloss.exporters.load.origin import Origin
from onnxloss.exporters.quiet import quiet
from support import chats, damage, tiny, truth
from support.local_hub import DROP

pytestmark = pytest.mark.slow
TEXT = "the cat sat on the mat"
TALK = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]
FAULTS = list(itertools.product([429, 503, DROP], [1, float("inf")]))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch, tmp_path):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setenv("ONNXLOSS_CACHE", str(tmp_path / "cache"))


def push(kind, hub, folder):
    """Put a model on the Hub as team/model. Returns PyTorch's model and transformers' tokenizer."""
    model, words = tiny.model("gpt2", n_layer=1, n_positions=256), tiny.tokenizer()
    model.generation_config.eos_token_id = [2, 5]
    if kind == "chat":
        template = chats.unmarked(chats.HEADERS)
        words.chat_template = {"default": template, "tool_use": f"tools {template}"}
    model.save_pretrained(folder / "base", max_shard_size="200KB" if kind == "chat" else "1GB")
    words.save_pretrained(folder / "base")
    hub.push("team/base" if "adapter" in kind else "team/model", folder / "base")
    if "adapter" in kind:
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, fan_in_fan_out=True)).eval()
        model.peft_config["default"].base_model_name_or_path = "team/base"
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        if "tokenizer" in kind:
            (words := tiny.tokenizer(add_bos=True)).save_pretrained(folder / "adapter")
        hub.push("team/model", folder / "adapter")
    return model, words


def loss_of(model, words):
    return pytest.approx(truth.losses(model, words(TEXT).input_ids).mean(), abs=1e-5)


def facts(model, words):
    ids = words(TEXT).input_ids
    loss = round(float(truth.losses(model, ids).mean()), 4)
    return loss, ids, words.bos_token, words.chat_template, model.generation_config.eos_token_id


def loaded():
    """All that an export reads from the Hub, or None if it stops with an error."""
    origin = Origin("team/model")
    try:
        with quiet():
            return facts(loading.load(origin), hf_tokenizer.load(origin).tokenizer)
    except onnxloss.OnnxLossError as error:
        assert "try again later" in str(error)
        return None


@pytest.mark.parametrize("kind", ["plain", "chat", "adapter", "adapter with a tokenizer"])
def test_no_failure_of_any_request_changes_what_is_loaded(kind, hub, tmp_path, monkeypatch):
    right = facts(*push(kind, hub, tmp_path))
    assert loaded() == right
    requests, every = sorted(set(hub.requests)), os.environ.get("HUB_SWEEP") == "all"
    assert len(requests) >= 12
    trials = itertools.product(requests, FAULTS) if every else zip(requests, itertools.cycle(FAULTS[1:]))
    for number, (request, (fault, times)) in enumerate(trials):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / f"downloads {number}"))
        hub.fail(fault, f"^{re.escape(request)}$", times)
        if (found := loaded()) is None:
            hub.fail(fault)  # what was downloaded so far must not pass for the whole
            assert loaded() in (None, right), (request, fault, times)
            hub.recover()
            found = loaded()
        assert found == right, (request, fault, times)


@pytest.mark.parametrize(("fault", "file"), [(429, "tokenizer.json"), (503, "chat_template.jinja")])
def test_a_file_that_was_not_served_is_an_error_that_passes(fault, file, hub, tmp_path):
    model, words = push("chat", hub, tmp_path)
    hub.fail(fault, f"/{file}")
    with pytest.raises(onnxloss.OnnxLossError, match="did not serve"):
        onnxloss.load("team/model")
    hub.recover()
    ids = words.apply_chat_template(TALK, return_dict=False)
    (score,) = onnxloss.load("team/model").score([TALK], chat=True, turns="all")
    last = truth.losses(model, ids)[-score.tokens :]
    assert score.nll == pytest.approx(last.sum(), abs=1e-3)


def test_an_adapter_keeps_its_tokenizer_when_connections_drop(hub, tmp_path):
    model, words = push("adapter with a tokenizer", hub, tmp_path)
    for file in tmp_path.glob("adapter/adapter_*"):  # as peft leaves them
        huggingface_hub.hf_hub_download("team/model", file.name)
    hub.fail(DROP, "team/model/resolve/[^/]+/(config|tokenizer)")
    with pytest.raises(onnxloss.OnnxLossError, match="did not serve"):
        onnxloss.load("team/model")
    hub.recover()
    assert onnxloss.load("team/model").perplexity(TEXT).loss == loss_of(model, words)


def test_a_429_with_every_file_downloaded_by_transformers(hub, tmp_path):
    model, words = push("plain", hub, tmp_path)
    for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        kind.from_pretrained("team/model")
    for folder in tmp_path.glob("hub-cache/*/.no_exist"):  # a mirror's 404 leaves no such record
        shutil.rmtree(folder)
    hub.fail(429)
    first = onnxloss.load("team/model")
    assert first.perplexity(TEXT).loss == loss_of(model, words)
    hub.recover()
    assert onnxloss.load("team/model").folder == first.folder
    hub.fail(429)
    assert onnxloss.load("team/model").folder == first.folder


def test_what_another_program_left_half_downloaded_is_no_answer(hub, tmp_path):
    right = facts(*push("adapter with a tokenizer", hub, tmp_path))
    for name, files in (("base", "base/*"), ("model", "adapter/adapter_*")):
        for file in tmp_path.glob(files):
            huggingface_hub.hf_hub_download(f"team/{name}", file.name)
    hub.fail(503)
    assert loaded() is None
    hub.recover()
    assert loaded() == right


def test_a_live_model_is_not_cached_without_the_tokenizer_that_was_not_served(hub, tmp_path):
    model, words = push("plain", hub, tmp_path)
    model.name_or_path = model.config.name_or_path = "team/model"
    hub.fail(503)
    with pytest.raises(onnxloss.OnnxLossError, match="did not serve"):
        onnxloss.load(model)
    hub.recover()
    assert onnxloss.load(model).perplexity(TEXT).loss == loss_of(model, words)


def test_a_repositorys_own_code_is_downloaded_only_when_it_is_trusted(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (model := tiny.model("gpt2", n_layer=1)).save_pretrained(source := tmp_path / "source")
    (source / "factor.py").write_text("FACTOR = 3\n")
    (source / "unrelated.py").write_text("")
    (source / "scaled.py").write_text(
        "import transformers\nfrom .factor import FACTOR\n"
        "class ScaledLMHeadModel(transformers.GPT2LMHeadModel):\n"
        "    def forward(self, input_ids, **keywords):\n"
        "        return {'logits': super().forward(input_ids, **keywords).logits * FACTOR}\n"
    )
    code = {"AutoModelForCausalLM": "scaled.ScaledLMHeadModel"}
    damage.edit_json(source / "config.json", lambda config: config.update(auto_map=code))
    hub.push("team/model", source)
    ids = torch.tensor([[3, 4, 5]])
    for trusted, factor, downloaded in ((False, 1, set()), (True, 3, {"scaled.py", "factor.py"})):
        found = loading.load(Origin("team/model", trust_remote_code=trusted))(ids)["logits"]
        torch.testing.assert_close(found, model(ids).logits * factor, atol=1e-4, rtol=0)
        assert {file.name for file in (tmp_path / "hub-cache").rglob("*.py")} == downloaded


def test_a_tokenizer_that_transformers_corrects_by_its_name(hub, gpt2, tmp_path):
    source = shutil.copytree(gpt2.source, tmp_path / "source")
    damage.edit_json(source / "tokenizer_config.json", lambda config: config.update(tokenizer_class="T5Tokenizer"))
    hub.push(name := "deepseek-ai/deepseek-coder-tiny", source)
    found = hf_tokenizer.load(Origin(name)).tokenizer
    assert found(TEXT).input_ids == transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids


def test_offline_a_partial_download_serves_as_it_does_in_transformers(hub, tmp_path, monkeypatch):
    model, words = push("plain", hub, tmp_path)
    torch.save(model.state_dict(), tmp_path / "base" / "pytorch_model.bin")
    hub.push("team/model", tmp_path / "base")
    huggingface_hub.snapshot_download("team/model", ignore_patterns=["*.safetensors", "generation_config.json"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert truth.losses(loading.load(Origin("team/model")), words(TEXT).input_ids).mean() == loss_of(model, words)
