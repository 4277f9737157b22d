"""PyTorch's own answers, which every graph is held to."""
