"""`onnxloss serve`. A request passes through web/, then routes/, then work/. Start with service.py."""
