"""ONNX in, ONNX out: the loss head, the lowerings and the precisions."""
