"""ONNX in, ONNX out: from a core graph to model.onnx, to the runner's body and head, and to lower precisions."""
