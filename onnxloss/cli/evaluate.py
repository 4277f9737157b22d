from typing import Annotated

from typer import Option

from onnxloss.cli import flags, terminal
from onnxloss.notices import warn
from onnxloss.options.jobs import EvalJob


def command(
    *,
    model: flags.Model,
    job: EvalJob,
    batch_size: Annotated[str | None, Option(hidden=True)] = None,  # lm-eval's users type it
    json: flags.Json = False,
) -> None:
    """Run tasks of lm-evaluation-harness on a model.

    Example: onnxloss eval gpt2 --tasks arc_easy --num-fewshot 5
    """
    from onnxloss.jobs.harness import evaluate

    if batch_size is not None:
        warn("--batch-size has no effect, since all requests are batched together. --batch-tokens sets their size.")
    evaluation = evaluate.run(model, job)

    if json:
        terminal.print_json(evaluation.results | {"notices": list(map(vars, evaluation.notices))})
    else:
        print(terminal.as_text(evaluation.table))
