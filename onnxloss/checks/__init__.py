"""Parity with PyTorch, comparison of two models, and their reports."""
