"""Models that predict each token from those before it."""

from onnxloss.scoring import tensors
from onnxloss.scoring.tasks.causal import batches, ids, texts
from onnxloss.scoring.tasks.task import CHAT, FOR_LANGUAGE_MODELS, GENERATION, IFD, Task
from onnxloss.store.manifest import CAUSAL

TASK = Task(
    name=CAUSAL,
    takes=FOR_LANGUAGE_MODELS
    | frozenset(
        {CHAT, "--bos", "--no-bos", "--word-boundary", "--wikitext", "--protocol", "--stride", "--group-by"}
        | {"--with-past", "--position-ids", "--no-shift", "--for-training", "`train`", "lm-eval", GENERATION}
        | {"--ids", IFD}
    ),
    refuse_bad_row=texts.refuse_bad_row,
    prepare_texts=texts.prepare,
    tensors_type=tensors.Tensors,
    read_tensors=tensors.read,
    read_in_windows=ids.read_in_windows,
    plan=batches.plan,
    model_onnx="onnxloss.graph.public.model_onnx:build",
    recast=lambda cases, facts: list(cases),
    title="a causal model",
    example_labels="",
    position_label="tokens of context",
)
