"""Run lm-evaluation-harness on a loaded model."""

import contextlib
import io
import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from onnxloss import progress
from onnxloss.errors import OnnxLossError, first_line
from onnxloss.scoring.model import Model

_KEPT = ("results", "groups", "versions", "n-shot", "n-samples", "higher_is_better")


def evaluate(
    model: Model, tasks: list[str], include_path: Path | None, num_fewshot: int | None, limit: int | None
) -> tuple[dict[str, Any], str]:
    """The harness's results, as JSON would hold them, and its table."""
    if include_path is not None and not include_path.is_dir():
        raise OnnxLossError(f"{include_path} is not a folder. Check --include-path.")
    with progress.bar("Loading lm-eval", None):
        import lm_eval.evaluator
        from lm_eval import utils
        from lm_eval.tasks import TaskManager

        from onnxloss.jobs.harness import OnnxLossLM

    verbose = progress.is_verbose()
    noise = sys.stderr if verbose else io.StringIO()
    # The harness asks git for a commit that we do not report, and outside a repository git complains.
    no_git = mock.patch("lm_eval.evaluator.get_git_commit_hash", return_value=None, create=True)
    with progress.to_current_stderr(), contextlib.redirect_stdout(noise), contextlib.redirect_stderr(noise), no_git:
        with progress.bar("Finding tasks", None):
            manager = TaskManager(include_path=include_path and str(include_path))
        names: list[Any] = []
        for task in tasks:
            if not (found := [task] if Path(task).is_file() else manager.match_tasks([task])):
                raise OnnxLossError(f"There is no task {task!r}. See `lm-eval ls tasks`, or pass --include-path.")
            names += found
        try:
            results = lm_eval.simple_evaluate(
                OnnxLossLM(model),
                tasks=names,
                task_manager=manager,
                num_fewshot=num_fewshot,
                limit=limit,
                log_samples=False,
            )
        except OnnxLossError:
            raise
        except Exception as error:  # a task file, or the data that it names
            raise OnnxLossError(
                f"lm-eval could not run the tasks ({type(error).__name__}: {first_line(error)}). "
                "Check the task files and their data; --verbose shows more."
            ) from error
    kept = {name: results[name] for name in _KEPT if name in results}
    return json.loads(json.dumps(kept, default=utils.handle_non_serializable)), utils.make_table(results)
