"""What a model predicts. Each task is a package here, and has a recipe for export in exporters/recipes."""

from onnxloss.errors import check_choice
from onnxloss.scoring.tasks import causal, classification, masked, seq2seq, token_classification
from onnxloss.scoring.tasks.task import Task

_PACKAGES = (causal, masked, seq2seq, classification, token_classification)
_BY_NAME = {package.TASK.name: package.TASK for package in _PACKAGES}


def named(name: str) -> Task:
    check_choice("task", name, _BY_NAME)
    return _BY_NAME[name]
