"""A result for each text, and for its tokens, words and regions."""
