"""A quantised source, such as a GGUF file, keeps its own codes and scales. Arithmetic is in fp32."""

import dataclasses

from onnxloss.graph.precision import fp32
from onnxloss.store.manifest import QUANTISED

FORMAT = dataclasses.replace(
    fp32.FORMAT,
    name=QUANTISED,
    is_an_option=False,
    convert=f"{__name__}.products:convert",
    bytes_on_disk=lambda parameters, multiplied, embedded: parameters + embedded,  # about; tables often stay in 16 bits
    bytes_in_memory=1,
    widens_weights=True,
)
