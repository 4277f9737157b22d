"""GGUF, the format of llama.cpp, as a transformers config, weights and tokenizer."""
