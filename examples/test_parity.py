"""Parity as one test of your own suite.    MODEL=gpt2-onnx pytest test_parity.py"""

import os

from onnxloss.testing import assert_parity


def test_the_export_matches_pytorch():
    assert_parity(os.environ.get("MODEL", "gpt2-onnx"), texts=["A sentence like those that you serve."])
