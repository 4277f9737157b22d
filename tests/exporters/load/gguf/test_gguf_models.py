"""Each architecture, from llama.cpp's converter, against the PyTorch model behind it and against llama-perplexity."""

import numpy as np
import pytest

from onnxloss.exporters.load import hf_tokenizer, loading
from onnxloss.exporters.load.origin import Origin
from support import corpora, llama_cpp, tiny, truth

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 40}
GEMMA_3 = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
WIDE_HEADS = {"head_dim": 64, "max_position_embeddings": 16_384}
GEMMA = {"query_pre_attn_scalar": 8, "head_dim": 8, "layer_types": None}
MODELS = {
    "gpt2": ("gpt2", {"n_ctx": tiny.CONTEXT, "n_inner": None}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {**WIDE_HEADS, "rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 8192}}),
    "llama 3, other bounds": (
        "llama",
        {**WIDE_HEADS, "rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 64}},
    ),
    "llama, linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2_moe": ("qwen2_moe", {}),
    "qwen3, yarn": ("qwen3", {"rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA_3}),
    "phi3": ("phi3", tiny.LONGROPE | {"sliding_window": None}),
    "phi4-mini": ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": None}),
    "gpt_oss": ("gpt_oss", {"rope_parameters": YARN}),
}
QUICK = ("gpt2", "llama 3", "qwen3_moe", "gemma3")
WINDOW = 64


@llama_cpp.needs_programs
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in MODELS]
)
def test_an_f32_file_gives_the_losses_of_its_source_and_of_llama_cpp(name, tmp_path):
    model_type, changes = MODELS[name]
    source = tiny.model(model_type, **changes)
    file = llama_cpp.from_model(source, tmp_path)
    loaded, words = loading.load(Origin(str(file))), hf_tokenizer.load(Origin(str(file))).tokenizer

    text = " ".join(corpora.texts(30))
    ids = words(text).input_ids
    assert truth.losses(loaded, ids[:150]) == pytest.approx(truth.losses(source, ids[:150]), abs=2e-5)

    (tmp_path / "text.txt").write_text(text)
    opening = [words.bos_token_id] if ids[0] == words.bos_token_id else []
    chunks = [opening + ids[start + len(opening) : start + WINDOW] for start in range(0, len(ids) - WINDOW + 1, WINDOW)]
    ours = np.mean([truth.losses(loaded, chunk)[WINDOW // 2 :] for chunk in chunks])
    theirs, _ = llama_cpp.perplexity(file, tmp_path / "text.txt", WINDOW)
    assert np.exp(ours) == pytest.approx(theirs, rel=2e-4)
