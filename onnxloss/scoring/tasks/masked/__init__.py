"""Models that predict masked tokens from both sides."""

from onnxloss.scoring.tasks.masked import batches, cases, pseudo_likelihood, tensors
from onnxloss.scoring.tasks.masked.requests import MaskedWindow
from onnxloss.scoring.tasks.task import FOR_LANGUAGE_MODELS, Task

TASK = Task(
    name="masked",
    takes=FOR_LANGUAGE_MODELS | frozenset({"--masking", "--stride", "--group-by", "--token-type-ids"}),
    prepare_texts=pseudo_likelihood.prepare,
    protocol=lambda method: pseudo_likelihood.protocol(method.masking),
    request_type=MaskedWindow,
    tensors_type=tensors.MaskedTensors,
    read_tensors=tensors.read,
    plan=batches.plan,
    model_onnx=f"{__name__}.graph:build",
    recast=cases.recast,
    as_scored=cases.as_scored,
    title="a masked model",
    about="A masked model: scoring will give pseudo-perplexities, which do not compare with a causal model's",
    method="{protocol} (masked model, {masking} masking), window {window:,}, stride {stride:,}",
    figure_names={
        "perplexity": "pseudo-perplexity",
        "Perplexity": "Pseudo-perplexity",
        "Perplexity ratio": "Pseudo-perplexity ratio",
        "Word perplexity": "Word pseudo-perplexity",
        "Bits per byte": "Pseudo-bits per byte",
    },
    caution="This is a masked model. Its figures are pseudo-perplexities, and do not compare with a causal model's.",
)
