"""Measure how a model differs from a base."""
