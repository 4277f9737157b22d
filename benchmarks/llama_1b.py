"""A random model with the shape of Llama 3.2 1B."""

import torch
import transformers

VOCABULARY = 128_256
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}


def save(folder, **changes):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES | changes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)
    return folder
