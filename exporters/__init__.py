"""PyTorch model to ONNX graph. The only code that imports torch or transformers."""
