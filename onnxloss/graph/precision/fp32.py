"""fp32: the weights as PyTorch has them. A format that rounds them is proved in this one first."""

from onnxloss.graph.precision.weight_format import Tolerance, WeightFormat

FORMAT = WeightFormat(
    name="fp32",
    is_exact=True,
    bytes_on_disk=lambda parameters, multiplied, embedded: 4 * parameters,
    against_pytorch=Tolerance(5e-5, rounded_as="fp32"),
    against_itself=Tolerance(0.02),  # where a node or the provider rounds the activations
    diverged_layer=1e-4,
    causal_within=1e-3,
)
