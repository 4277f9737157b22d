"""The graphs that users take away: model.onnx, the stand-alone loss graph, and those for training."""
