"""Run lm-evaluation-harness tasks on a model."""

import contextlib
import io
import itertools
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices, patching, progress
from onnxloss.errors import OnnxLossError, check_count, first_line, require
from onnxloss.jobs.load import LoadOptions, load_model

_REPORTED_KEYS = ("results", "groups", "versions", "n-shot", "n-samples", "higher_is_better")
_GROUP_KEY = re.compile(rb"""(^|[{,]\s*)["']?group["']?\s*:""", re.MULTILINE)  # in YAML, or in JSON
_SEED_KEYWORDS = ("random_seed", "numpy_random_seed", "torch_random_seed", "fewshot_random_seed")


@dataclass(frozen=True)
class EvalJob:
    tasks: Sequence[str]  # names, patterns or YAML files
    include_path: Path | None = None
    num_fewshot: int | None = None
    limit: int | None = None
    apply_chat_template: bool = False
    system_instruction: str | None = None
    fewshot_as_multiturn: bool | None = None  # None: whenever the chat template is applied
    chat_template_args: str | None = None  # a JSON object
    seed: str | None = None

    def __post_init__(self) -> None:
        check_count("--limit", self.limit)
        check_count("--num-fewshot", self.num_fewshot, least=0)
        if self.include_path is not None and not self.include_path.is_dir():
            raise OnnxLossError(f"{self.include_path} is not a folder. Check --include-path.")
        if not self.apply_chat_template and (self.fewshot_as_multiturn or self.chat_template_args is not None):
            raise OnnxLossError("--fewshot-as-multiturn and --chat-template-args need --apply-chat-template. Pass it.")

    def template_variables(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.chat_template_args or "{}").items())
        except (ValueError, AttributeError):
            example = "'{\"enable_thinking\": false}'"
            raise OnnxLossError(f"--chat-template-args takes a JSON object, such as {example}.") from None

    def seeds(self) -> dict[str, int | None]:
        """The harness's --seed is one number for all its four generators, or one for each, where None sets none."""
        if self.seed is None:
            return {}
        if not re.fullmatch(r"(\d+|None)((,(\d+|None)){3})?", self.seed):
            raise OnnxLossError(f"--seed takes one number, or four as in 0,1234,1234,1234, and not {self.seed!r}.")
        values = [None if value == "None" else int(value) for value in self.seed.split(",")]
        return dict(zip(_SEED_KEYWORDS, itertools.cycle(values)))


@dataclass(frozen=True)
class Evaluation:
    results: dict[str, Any]  # the harness's, as JSON would hold them
    table: str
    notices: list[notices.Notice]


@notices.gathers
def run(model: Any, job: EvalJob, loading: LoadOptions) -> Evaluation:
    require("eval", "`onnxloss eval`", "lm_eval")
    template_variables, seeds = job.template_variables(), job.seeds()
    loaded = load_model(model, loading)
    with progress.bar("Loading lm-eval", None):
        import lm_eval.evaluator
        from lm_eval import utils
        from lm_eval.tasks import TaskManager

        from onnxloss.jobs.harness.backend import OnnxLossLM

    # The harness asks git for a commit that we do not report, and outside a repository git complains.
    with _harness_silenced(), patching.replaced(lm_eval.evaluator, "get_git_commit_hash", lambda: None):
        with progress.bar("Finding tasks", None):
            include_path = job.include_path and str(job.include_path)
            manager = TaskManager(include_path=include_path, include_defaults=False)
            if not all(_stands_alone(task, manager) for task in job.tasks):
                manager = TaskManager(include_path=include_path)
        tasks = [found for task in job.tasks for found in _matching_tasks(manager, task)]
        try:
            results = lm_eval.simple_evaluate(
                OnnxLossLM(loaded, chat_template_args=template_variables),
                tasks=tasks,
                task_manager=manager,
                num_fewshot=job.num_fewshot,
                limit=job.limit,
                log_samples=False,
                apply_chat_template=job.apply_chat_template,
                system_instruction=job.system_instruction,
                fewshot_as_multiturn=job.apply_chat_template and job.fewshot_as_multiturn is not False,
                **seeds,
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
            notices.tell(
                "fixed-fewshot", f"--num-fewshot has no effect on {task}, whose definition fixes it at {shots}."
            )
    reported = {key: results[key] for key in _REPORTED_KEYS if key in results}
    as_json = json.dumps(reported, default=utils.handle_non_serializable)
    return Evaluation(json.loads(as_json), utils.make_table(results), notices.so_far())


def _stands_alone(task: str, own_tasks: Any) -> bool:
    """Whether the slow search through the harness's own tasks can be left out. A group or a tag may take in those."""
    if Path(task).is_file():
        return _GROUP_KEY.search(Path(task).read_bytes()) is None
    return task in own_tasks.all_subtasks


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
