"""int8: products of 8-bit weights with 8-bit activations. Embedding tables are in fp16."""

from onnxloss.graph.precision.weight_format import Tolerance, WeightFormat

FORMAT = WeightFormat(
    name="int8",
    convert=f"{__name__}.products:convert",
    bytes_on_disk=lambda parameters, multiplied, embedded: multiplied + 2 * embedded,
    bytes_in_memory=1,
    proof_bytes=500_000_000,  # as benchmarks/large.py finds at both of its sizes
    against_pytorch=Tolerance(0.25, "mean"),
    against_itself=Tolerance(0.05, "mean"),
    diverged_layer=0.1,
    multiplies_int8=True,
    to_standard_operators=f"{__name__}.portable:convert",
)
