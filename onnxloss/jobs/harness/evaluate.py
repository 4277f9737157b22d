"""Run lm-evaluation-harness tasks on a model."""

import contextlib
import io
import itertools
import json
import re
import sqlite3
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices, patching, progress
from onnxloss.errors import OnnxLossError, first_line, require
from onnxloss.jobs.harness import result_files
from onnxloss.jobs.load import load_model
from onnxloss.options.jobs import EvalJob
from onnxloss.options.models import LoadOptions
from onnxloss.store import staging

_REPORTED_KEYS = ("results", "groups", "versions", "n-shot", "n-samples", "higher_is_better")
_GROUP_KEY = re.compile(rb"""(^|[{,]\s*)["']?group["']?\s*:""", re.MULTILINE)  # in YAML, or in JSON
_OTHER_NAMES_FOR_MAX_GEN_TOKS = ("max_new_tokens", "max_tokens", "max_completion_tokens")
_SEED_KEYWORDS = ("random_seed", "numpy_random_seed", "torch_random_seed", "fewshot_random_seed")


@dataclass(frozen=True)
class Evaluation:
    results: dict[str, Any]  # the harness's, as JSON would hold them
    table: str
    notices: list[notices.Notice]


def run(model: Any, job: EvalJob) -> Evaluation:
    require("eval", "`onnxloss eval`", "lm_eval")
    template_variables, seeds = _template_variables(job), _seeds(job)
    gen_kwargs = _gen_kwargs(job)
    output = None if job.output_path is None else result_files.Output(job.output_path, str(model))
    if job.use_cache is not None:
        staging.ensure_writable(Path(f"{job.use_cache}_rank0.db"))
    loaded = load_model(model, job.part(LoadOptions))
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
                model_args={"pretrained": str(model)},
                gen_kwargs=gen_kwargs,
                use_cache=job.use_cache,
                evaluation_tracker=output and output.tracker,
                tasks=tasks,
                task_manager=manager,
                num_fewshot=job.num_fewshot,
                limit=job.limit,
                log_samples=job.log_samples,
                apply_chat_template=job.apply_chat_template,
                system_instruction=job.system_instruction,
                fewshot_as_multiturn=job.apply_chat_template and not job.no_fewshot_as_multiturn,
                **seeds,
            )
        except OnnxLossError:
            raise
        except sqlite3.DatabaseError as error:
            raise OnnxLossError(f"The cache of --use-cache cannot be used ({error}). Give another path.") from error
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
    if gen_kwargs:
        _warn_if_unused(gen_kwargs, results["configs"])
    if output is not None:
        output.write(results)
    reported = {key: results[key] for key in _REPORTED_KEYS if key in results}
    as_json = json.dumps(reported, default=utils.handle_non_serializable)
    return Evaluation(json.loads(as_json), utils.make_table(results), notices.so_far())


def _template_variables(job: EvalJob) -> dict[str, Any]:
    try:
        return dict(json.loads(job.chat_template_args or "{}").items())
    except (ValueError, AttributeError):
        example = "'{\"enable_thinking\": false}'"
        raise OnnxLossError(f"--chat-template-args takes a JSON object, such as {example}.") from None


def _gen_kwargs(job: EvalJob) -> dict[str, Any] | None:
    """Each item is a JSON object, or KEY=VALUE with commas between several."""
    if not job.gen_kwargs:
        return None
    from lm_eval._cli.utils import key_val_to_dict

    settings: dict[str, Any] = {}
    for item in job.gen_kwargs:
        try:
            settings |= json.loads(item) if item.lstrip().startswith("{") else key_val_to_dict(item)
        except ValueError:
            raise OnnxLossError(
                f"--gen-kwargs takes KEY=VALUE, such as max_gen_toks=64, or a JSON object, and not {item!r}."
            ) from None
    # The harness takes a task's own max_gen_toks before any other name for it.
    for name in _OTHER_NAMES_FOR_MAX_GEN_TOKS:
        if name in settings:
            settings.setdefault("max_gen_toks", settings.pop(name))
    return settings


def _warn_if_unused(gen_kwargs: dict[str, Any], configs: dict[str, Any]) -> None:
    generating = {name: own for name, own in configs.items() if own["output_type"] == "generate_until"}
    if not generating:
        notices.warn("--gen-kwargs has no effect, since none of these tasks generates text.")
    for name, config in generating.items():
        if gen_kwargs.get("temperature") and config["generation_kwargs"].get("do_sample") is False:
            notices.tell(
                "greedy-task", f"The temperature has no effect on {name}, which is greedy. Add do_sample=true."
            )


def _seeds(job: EvalJob) -> dict[str, int | None]:
    """The harness's --seed is one number for all its four generators, or one for each, where None sets none."""
    if job.seed is None:
        return {}
    if not re.fullmatch(r"(\d+|None)((,(\d+|None)){3})?", job.seed):
        raise OnnxLossError(f"--seed takes one number, or four as in 0,1234,1234,1234, and not {job.seed!r}.")
    values = [None if value == "None" else int(value) for value in job.seed.split(",")]
    return dict(zip(_SEED_KEYWORDS, itertools.cycle(values)))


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
