"""Every option, declared once. A field of a group here is a keyword in Python, and a flag on the command line.

Nothing here imports NumPy or ONNX, so that `--help` is quick. A name that a registry must know, such as a provider's,
is checked by that registry.
"""
