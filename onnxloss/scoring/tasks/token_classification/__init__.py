"""Models that give each token a class, such as the kind of name that it is part of."""

import dataclasses
import functools

from onnxloss.scoring.tasks import classification
from onnxloss.scoring.tasks.classification import cases
from onnxloss.scoring.tasks.task import CHAT, WORDS
from onnxloss.scoring.tasks.token_classification import tensors, words

TASK = dataclasses.replace(
    classification.TASK,
    name="token-classification",
    takes=classification.TASK.takes - {CHAT} | {WORDS},
    read_texts=words.as_examples,
    refuse_bad_row=words.refuse_bad_row,
    prepare_texts=words.prepare,
    results=words.RESULTS,
    tensors_type=tensors.TokenLabels,
    read_tensors=tensors.read,
    as_training_rows=words.as_training_rows,
    model_onnx=f"{classification.__name__}.graph:for_tokens",
    recast=functools.partial(cases.recast, tensors.with_token_labels),
    title="a token classifier",
    about="A token classifier: scoring will give each word its prediction, and with --label-field each row its loss",
    example_labels=", labels=[[0, 1, 0]]",
)
