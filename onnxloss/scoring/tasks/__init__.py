"""What a model predicts. Each task is a package here, and has a recipe for export in exporters/recipes."""

from onnxloss.errors import check_choice
from onnxloss.scoring.tasks import causal, masked, seq2seq
from onnxloss.scoring.tasks.task import Task

_BY_NAME = {package.TASK.name: package.TASK for package in (causal, masked, seq2seq)}


def named(name: str) -> Task:
    check_choice("task", name, _BY_NAME)
    return _BY_NAME[name]
