"""What an export of a large model relies on. benchmarks/large.py measures a real one."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import onnxloss
from onnxloss.exporters.load import lazy_weights
from onnxloss.exporters.load.outline import Outline
from onnxloss.jobs.export import room
from support import tiny, truth

LLAMA_8B = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8, "dtype": "bfloat16"}


@pytest.mark.parametrize(("model_type", "dtype"), [("gpt2", torch.float16), ("qwen2_moe", torch.bfloat16)])
def test_half_weights_are_read_in_parts_and_give_pytorchs_float32_losses(model_type, dtype, monkeypatch, tmp_path):
    monkeypatch.setattr(lazy_weights, "_NUMBERS_AT_A_TIME", 3000)
    monkeypatch.setattr(lazy_weights, "_MOST_BYTES_IN_MEMORY", 0)
    (model := tiny.model(model_type).to(dtype)).save_pretrained(tmp_path / "source", max_shard_size="50KB")
    stored = {path: path.read_bytes() for path in (tmp_path / "source").iterdir()}
    loaded = onnxloss.load(onnxloss.export(tmp_path / "source", tmp_path / "out"))
    theirs = type(model).from_pretrained(tmp_path / "source", dtype=torch.float32)
    assert truth.worst_error(theirs, loaded) < 1e-4
    assert all(path.read_bytes() == content for path, content in stored.items())


def test_the_disk_that_is_predicted_is_near_what_is_written(exported):
    for precision in ("fp32", "fp16", "int8"):
        made = exported("gpt2", **({} if precision == "fp32" else {"precision": precision}))
        predicted = room.Needs.of(Outline.of(made.torch), made.model.manifest.options).output
        assert predicted == pytest.approx((made.folder / "model.onnx.data").stat().st_size, rel=0.15)


@pytest.fixture
def only_a_config(hub, tmp_path):
    """Put a config on the Hub with no weights, so that any attempt to load them fails."""

    def push(config):
        config.save_pretrained(tmp_path / "source")
        hub.push("team/large", tmp_path / "source")
        return ("export", "team/large", "-o", tmp_path / "out")

    return push


def test_too_little_disk_or_memory_is_said_before_a_weight_is_fetched(only_a_config, cli, monkeypatch):
    export = (*only_a_config(transformers.LlamaConfig(**LLAMA_8B)), "--precision", "int8")
    monkeypatch.setattr(room, "memory_of_this_machine", lambda: (4e9, 3e9))
    assert re.search(r"8 billion .* at least 8\.6 GB of memory, and this machine has 4\.0", cli(*export, status=2).err)
    monkeypatch.setattr(room, "memory_of_this_machine", lambda: (24e9, 20e9))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=30e9))
    message = cli(*export, status=2).err
    assert np.array(re.findall(r"([\d.]+) GB", message), float).tolist() == [56.7, 8.6, 32.1, 16.1, 30.0]


def test_a_system_that_will_not_tell_of_its_swap_is_judged_by_its_memory(only_a_config, cli, monkeypatch):
    def refuse():
        raise RuntimeError("Performance counters may be disabled.")

    monkeypatch.setattr("psutil.swap_memory", refuse)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1e9, available=1e9))
    assert "this machine has 1.0 GB" in cli(*only_a_config(transformers.LlamaConfig(**LLAMA_8B)), status=2).err


def test_the_disk_for_stacked_experts_is_counted(only_a_config, cli, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=30e9))
    export = only_a_config(transformers.MixtralConfig(dtype="bfloat16"))
    assert f"{32 * 8 * 3 * 4096 * 14_336 * 2 / 1e9:.1f} GB for rearranged weights" in cli(*export, status=2).err


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (lambda: transformers.WhisperConfig(), [], "turns speech into text"),
        (lambda: transformers.LlamaConfig(architectures=["LlamaForQuestionAnswering"]), [], "export-loss"),
        (lambda: transformers.BertConfig(architectures=["BertLMHeadModel"]), [], "sees ahead"),
        (lambda: transformers.XLNetConfig(), [], "sees ahead"),
        (lambda: transformers.LlamaConfig(quantization_config={"quant_method": "hqq"}), [], "quantised checkpoint"),
        (lambda: transformers.MambaConfig(), ["--with-past"], "leave out --with-past"),
        (lambda: transformers.LlamaConfig(), ["--single-file"], "Leave out --single-file"),
    ],
)
def test_a_kind_that_cannot_be_exported_is_refused_from_its_config(config, flags, message, only_a_config, cli):
    assert message in cli(*only_a_config(config()), *flags, status=2).err
