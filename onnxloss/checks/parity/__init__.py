"""Hold a graph to PyTorch's answers."""
