"""Four bits a weight, as other people's quantisers write it. Such a graph can be attached."""

from onnxloss.graph.precision.weight_format import Tolerance, WeightFormat

FORMAT = WeightFormat(
    name="int4",
    against_pytorch=Tolerance(0.75, "mean"),
    share_of_knowledge=0.125,
    against_itself=Tolerance(0.05, "mean"),
    diverged_layer=0.1,
)
