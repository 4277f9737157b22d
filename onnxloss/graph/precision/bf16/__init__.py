"""bf16: a bf16 checkpoint's matrices stay as they are, and each is widened only for its product. Nothing is rounded."""

import dataclasses

from onnxloss.graph.precision import fp32

FORMAT = dataclasses.replace(
    fp32.FORMAT,
    name="bf16",
    convert=f"{__name__}.narrow:convert",
    bytes_on_disk=lambda parameters, multiplied, embedded: 2 * parameters,
    bytes_in_memory=2,
    widens_weights=True,
)
