"""The `onnxloss` backend of lm-evaluation-harness. Importing this registers it."""

from onnxloss.jobs.harness.backend import OnnxLossLM

__all__ = ["OnnxLossLM"]
