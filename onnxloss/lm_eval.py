"""The `onnxloss` backend of lm-evaluation-harness. Importing this registers it."""

from onnxloss.jobs.harness import OnnxLossLM

__all__ = ["OnnxLossLM"]
