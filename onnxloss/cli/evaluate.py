from pathlib import Path
from typing import Annotated

from typer import Option

from onnxloss.cli import options, terminal


def command(
    model: options.Model,
    tasks: Annotated[list[str], Option(help="Task names or YAML files, with commas between, or repeated.")],
    include_path: Annotated[
        Path | None, Option("--include-path", "--include_path", help="A folder of task files.")
    ] = None,
    num_fewshot: Annotated[
        int | None, Option("--num-fewshot", "--num_fewshot", help="Examples in each prompt.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Documents from each task.")] = None,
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
    from onnxloss.errors import require
    from onnxloss.jobs.evaluate import evaluate
    from onnxloss.jobs.load import load

    require("eval", "`onnxloss eval`", "lm_eval")
    loaded = load(
        model,
        provider,
        threads=threads,
        batch_tokens=batch_tokens,
        tf32=tf32,
        precision=precision and precision.value,
        tokenizer=tokenizer,
        trust_remote_code=trust_remote_code,
    )
    names = [name for given in tasks for name in given.split(",") if name]
    results, table = evaluate(loaded, names, include_path, num_fewshot, limit)
    if json:
        terminal.print_json(results)
    else:
        print(table)
