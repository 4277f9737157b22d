"""The llama.cpp protocol against llama-perplexity itself, on a tiny GPT-2 that is written as GGUF here."""

import json

import pytest

from support import corpora, ggufs, llama_cpp, tiny

pytestmark = llama_cpp.needs_programs


def write_gguf(made, path, add_bos):
    bpe = json.loads(made.words.backend_tokenizer.to_str())["model"]
    writer = ggufs.start(made.torch, path)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    writer.add_token_list(tokens + [f"<unused {n}>" for n in range(len(tokens), tiny.VOCABULARY)])
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(made.words.bos_token_id)
    writer.add_eos_token_id(made.words.eos_token_id)
    writer.add_add_bos_token(add_bos)
    ggufs.finish(writer, made.torch)


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize("last_chunk", ["short", "whole", "ends with the file's newline"])
def test_the_figure_and_its_error_equal_the_programs(exported, cli, tmp_path, add_bos, last_chunk):
    made = exported("gpt2", add_bos=True) if add_bos else exported("gpt2")
    write_gguf(made, tmp_path / "model.gguf", add_bos)
    text = "\n\n".join(corpora.texts(6)) + " é</s>"
    wanted = {"short": 9, "whole": 0, "ends with the file's newline": 31}[last_chunk]
    text += "x" * ((wanted - len(made.words(text, split_special_tokens=True).input_ids)) % 32)
    (file := tmp_path / "text.txt").write_text(text + "\n", encoding="utf-8")

    theirs = llama_cpp.perplexity(tmp_path / "model.gguf", file, 32)
    ours = cli("perplexity", made.folder, file, "--protocol", "llama.cpp", "--window", 32, "--json").json()
    assert [ours["perplexity"], ours["perplexity_stderr"]] == pytest.approx(theirs, rel=5e-4)
