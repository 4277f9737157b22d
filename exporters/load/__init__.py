"""Find a model's files, load it and its tokenizer, and learn what it is."""
