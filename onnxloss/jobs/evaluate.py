"""Run lm-evaluation-harness tasks on a model."""

import contextlib
import io
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss import patching, progress
from onnxloss.errors import OnnxLossError, check_count, first_line, require, warn
from onnxloss.jobs.load import LoadOptions, load_model

_REPORTED_KEYS = ("results", "groups", "versions", "n-shot", "n-samples", "higher_is_better")


@dataclass(frozen=True)
class EvalJob:
    tasks: Sequence[str]  # names, patterns or YAML files
    include_path: Path | None = None
    num_fewshot: int | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        check_count("--limit", self.limit)
        check_count("--num-fewshot", self.num_fewshot, least=0)
        if self.include_path is not None and not self.include_path.is_dir():
            raise OnnxLossError(f"{self.include_path} is not a folder. Check --include-path.")


@dataclass(frozen=True)
class Evaluation:
    results: dict[str, Any]  # the harness's, as JSON would hold them
    table: str


def run(model: Any, job: EvalJob, loading: LoadOptions) -> Evaluation:
    require("eval", "`onnxloss eval`", "lm_eval")
    loaded = load_model(model, loading)
    with progress.bar("Loading lm-eval", None):
        import lm_eval.evaluator
        from lm_eval import utils
        from lm_eval.tasks import TaskManager

        from onnxloss.jobs.harness import OnnxLossLM

    # The harness asks git for a commit that we do not report, and outside a repository git complains.
    with _harness_silenced(), patching.replaced(lm_eval.evaluator, "get_git_commit_hash", lambda: None):
        with progress.bar("Finding tasks", None):
            include_path = job.include_path and str(job.include_path)
            manager = TaskManager(include_path=include_path, include_defaults=not all(map(_stands_alone, job.tasks)))
        tasks = [found for task in job.tasks for found in _matching_tasks(manager, task)]
        try:
            results = lm_eval.simple_evaluate(
                OnnxLossLM(loaded),
                tasks=tasks,
                task_manager=manager,
                num_fewshot=job.num_fewshot,
                limit=job.limit,
                log_samples=False,
            )
        except OnnxLossError:
            raise
        except Exception as error:  # a task file, or the data that it names
            raise OnnxLossError(
                f"lm-eval could not run the tasks ({type(error).__name__}: {first_line(error)}). "
                "Check the task files and their data; --verbose shows more."
            ) from error
    for task, shots in results["n-shot"].items():
        if job.num_fewshot not in (None, shots):
            warn(f"--num-fewshot has no effect on {task}, whose definition fixes it at {shots}.")
    reported = {key: results[key] for key in _REPORTED_KEYS if key in results}
    as_json = json.dumps(reported, default=utils.handle_non_serializable)
    return Evaluation(json.loads(as_json), utils.make_table(results))


def _stands_alone(task: str) -> bool:
    """Whether this is a file that names no other task. Then the slow search for the harness's own can be left out."""
    return Path(task).is_file() and b"group" not in Path(task).read_bytes()


def _matching_tasks(manager: Any, task: str) -> list[str]:
    found = [task] if Path(task).is_file() else manager.match_tasks([task])
    if not found:
        raise OnnxLossError(f"There is no task {task!r}. See `lm-eval ls tasks`, or pass --include-path.")
    return found


@contextlib.contextmanager
def _harness_silenced() -> Iterator[None]:
    """Drop what it prints, unless --verbose. Our own progress still shows."""
    destination = sys.stderr if progress.is_verbose() else io.StringIO()
    with progress.to_current_stderr(), contextlib.redirect_stdout(destination), contextlib.redirect_stderr(destination):
        yield
