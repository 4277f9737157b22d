"""A device proves itself on a model before it gives a figure. Start with proof.py."""
