from pathlib import Path
from typing import Annotated

from typer import Context, Option

from onnxloss.cli import options, terminal


def command(
    context: Context,
    model: options.Model,
    tasks: Annotated[list[str], Option(help="Task names or YAML files, with commas between, or repeated.")],
    include_path: Annotated[Path | None, Option(help="A folder of task files.")] = None,
    num_fewshot: Annotated[int | None, Option(help="Examples in each prompt.")] = None,
    limit: Annotated[int | None, Option(help="Documents from each task.")] = None,
    provider: options.Provider = "cpu",
    threads: options.Threads = None,
    batch_tokens: options.BatchTokens = None,
    tf32: options.Tf32 = False,
    precision: options.CachedPrecision = None,
    tokenizer: options.Tokenizer = None,
    trust_remote_code: options.Trust = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Run lm-evaluation-harness tasks on this engine."""
    from onnxloss.cli import inputs
    from onnxloss.errors import check_count, require
    from onnxloss.jobs.evaluate import evaluate
    from onnxloss.jobs.load import load

    check_count("--limit", limit)
    check_count("--num-fewshot", num_fewshot, least=0)
    require("eval", "`onnxloss eval`", "lm_eval")
    loaded = load(model, **inputs.loading(context))
    names = [name for given in tasks for name in given.split(",") if name]
    results, table = evaluate(loaded, names, include_path, num_fewshot, limit)
    if json:
        terminal.print_json(results)
    else:
        print(table)
