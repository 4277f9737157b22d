"""Text to tokens, and which of the text each token stands for."""
