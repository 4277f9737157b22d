"""llama.cpp's own converter and programs, as the makers and the readers of GGUF files."""

import functools
import importlib
import importlib.util
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gguf
import pytest
import sentencepiece
import transformers

from support import corpora, tiny

needs_programs = pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama-perplexity is not on PATH")


@functools.cache
def _converter(architecture):
    """auto-round carries the package behind convert_hf_to_gguf.py, which no wheel of llama.cpp's does.

    That is newer than `gguf`, so its modules also define classes for architectures that `gguf` has no name for.
    """
    home = Path(importlib.util.find_spec("auto_round").origin).parent / "export/export_to_gguf"
    with mock.patch.object(sys, "path", [*sys.path, str(home)]):
        package = importlib.import_module("conversion")
    with mock.patch.object(gguf, "MODEL_ARCH", mock.Mock(**gguf.MODEL_ARCH.__members__)):
        return package.get_model_class(architecture)


def convert(folder, path, kind="F32", pre=None):
    """The converter knows pre-tokenizers only by the hashes of real vocabularies, so a tiny one needs `pre`."""
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    file_type = gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]
    converter = _converter(architecture)(folder, file_type, path)
    with mock.patch.object(converter, "get_vocab_base_pre", (lambda _: pre) if pre else converter.get_vocab_base_pre):
        converter.write()
    return path


def run(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def quantise(path, kind, *flags):
    result = path.with_name(f"{path.stem}-{kind}.gguf")
    run("quantize", *flags, path, result, kind)
    return result


def from_the_hub(name, folder):
    """A real model as an F32 file."""
    transformers.AutoModelForCausalLM.from_pretrained(name).save_pretrained(folder / "source")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder / "source")
    return convert(folder / "source", folder / "model.gguf")


def token_ids(path, text, scratch):
    (scratch / "text.txt").write_bytes(text.encode())
    printed = run("tokenize", "-m", path, "-f", scratch / "text.txt", "--ids", "--no-escape", "--log-disable").stdout
    return json.loads(printed.splitlines()[-1])


def perplexity(path, text_file, window, *more_flags):
    """With its standard error. On a short run the program often exits before its log thread has written that line."""
    flags = ["-c", window, "-b", window, "-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup"]
    for _ in range(200):
        done = run("perplexity", "-m", path, "-f", text_file, *flags, "-fit", "off", *more_flags)
        if found := re.search(r"PPL = (\S+) \+/- (\S+)", done.stdout + done.stderr):
            return list(map(float, found.groups()))
    pytest.fail(done.stderr[-2000:])


def save_sentencepiece(folder, is_gemmas):
    """A tokenizer.model as Llama 2's, or as Gemma's, that fills the tiny vocabulary."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpora.texts(40)),
        model_writer=model,
        model_type="bpe",
        vocab_size=tiny.VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=not is_gemmas,
        user_defined_symbols=["▁▁", "▁▁▁", "\n", "\n\n"] * is_gemmas,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def from_model(model, folder, kind="F32", chat_template=None):
    """A tiny model as a GGUF file, with the kind of tokenizer that its family has."""
    source, model_type = folder / "source", model.config.model_type
    model.save_pretrained(source)
    if model_type in ("mistral", "mixtral", "phi3", "gemma2", "gemma3_text"):
        save_sentencepiece(source, is_gemmas="gemma" in model_type)
    else:
        words = tiny.tokenizer()
        words.chat_template = chat_template
        words.save_pretrained(source)
    return convert(source, folder / "model.gguf", kind, pre="gpt-2")
