"""Encoder-decoder models, which predict a target from its source."""

from onnxloss.scoring.tasks.seq2seq import batches, cases, pairs, pieces, tensors
from onnxloss.scoring.tasks.seq2seq.requests import Seq2SeqRequest
from onnxloss.scoring.tasks.task import FOR_LANGUAGE_MODELS, SOURCES, Task

TASK = Task(
    name="seq2seq",
    takes=FOR_LANGUAGE_MODELS | frozenset({SOURCES, "--src-lang", "--tgt-lang", "lm-eval"}),
    needs_contexts=True,
    open_tokenizer=pieces.open_tokenizer,
    refuse_bad_row=pairs.refuse_bad_pair,
    prepare_texts=pairs.prepare,
    protocol=lambda method: pairs.PROTOCOL,
    request_type=Seq2SeqRequest,
    tensors_type=tensors.Seq2SeqTensors,
    read_tensors=tensors.read,
    plan=batches.plan,
    model_onnx=f"{__name__}.graph:build",
    recast=cases.recast,
    title="an encoder-decoder model",
    about="An encoder-decoder model: scoring will give the loss of each target, given its source",
    example="score {folder} pairs.csv --context-field source --field target",
    method="{protocol}, each target given its source",
)
