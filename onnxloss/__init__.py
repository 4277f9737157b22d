"""Export language models to ONNX with their loss, score text, and prove parity with PyTorch."""

import lazy_loader

from onnxloss.version import VERSION

__version__ = VERSION
# The names in __init__.pyi are imported on first use, so that `--help` and scoring do not wait for the ONNX libraries.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["__version__"]
