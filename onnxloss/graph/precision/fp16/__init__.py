"""fp16: weights and their products in half precision; the residual stream, norms, logits and the loss in float32."""

from onnxloss.graph.precision.weight_format import Tolerance, WeightFormat

# fp16 ends at 65,504. A product stays in fp32 if a few texts take it past an eighth of that, to leave room for others.
LARGEST_SAFE = 65504 / 8

FORMAT = WeightFormat(
    name="fp16",
    convert=f"{__name__}.halves:convert",
    bytes_on_disk=lambda parameters, multiplied, embedded: 2 * parameters,
    against_pytorch=Tolerance(2e-3, rounded_as="fp16"),
    against_itself=Tolerance(0.02, "mean"),
    share_for_a_device=0.5,  # so that one which also sums in fp16 goes on to a lowering that does not
    diverged_layer=1e-2,
    multiplies_fp16=True,
)
