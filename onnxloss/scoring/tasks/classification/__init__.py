"""Models that give a whole text a class, several classes, or numbers. token_classification builds on this package."""

import functools

from onnxloss.scoring.tasks.classification import batches, cases, predictions, tensors, texts
from onnxloss.scoring.tasks.task import CHAT, LABELS, Task

TASK = Task(
    name="classification",
    takes=frozenset({CHAT, LABELS, "--max-changed", "--token-type-ids", "--for-training", "`train`"}),
    read_texts=texts.as_examples,
    refuse_bad_row=texts.refuse_bad_row,
    prepare_texts=texts.prepare,
    results=predictions.RESULTS,
    tensors_type=tensors.TextLabels,
    read_tensors=tensors.read,
    plan=batches.plan,
    batch_keys=tensors.KEYS,
    as_training_rows=texts.as_training_rows,
    model_onnx=f"{__name__}.graph:for_texts",
    recast=functools.partial(cases.recast, cases.with_text_labels),
    title="a classifier",
    about="A classifier: scoring will give each row its prediction, and with --label-field its loss",
    example='score {folder} --text "Some text to classify."',
    example_labels=", labels=LABELS",
)
