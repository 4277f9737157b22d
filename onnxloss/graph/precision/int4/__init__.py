"""int4: four bits a weight, with activations and arithmetic in fp32. Other people's such graphs can be attached."""

from onnxloss.graph.precision.weight_format import Tolerance, WeightFormat

FORMAT = WeightFormat(
    name="int4",
    convert=f"{__name__}.products:convert",
    bytes_on_disk=lambda parameters, multiplied, embedded: 3 * parameters // 4,  # with scales and spiky channels
    bytes_in_memory=1,
    proof_bytes=500_000_000,
    against_pytorch=Tolerance(0.75, "mean"),
    share_of_knowledge=0.125,
    against_itself=Tolerance(0.05, "mean"),
    is_proved_on_pytorch=False,
    diverged_layer=0.1,
)
