from pathlib import Path
from typing import Annotated

from typer import Option

from onnxloss.cli import options, terminal


def command(
    model: options.Model,
    tasks: Annotated[
        list[str], Option(help="The harness's task names, or YAML files. Put commas between several, or repeat it.")
    ],
    include_path: Annotated[Path | None, Option(help="Also look for task files in this folder.")] = None,
    num_fewshot: Annotated[
        int | None, Option(help="How many solved examples go in front of each question. Default: the task's own.")
    ] = None,
    limit: Annotated[int | None, Option(help="Use only this many documents of each task.")] = None,
    provider: options.Provider = "cpu",
    provider_option: options.ProviderOption = None,
    threads: options.Threads = None,
    batch_tokens: options.BatchTokens = None,
    tf32: options.Tf32 = False,
    precision: options.CachedPrecision = None,
    tokenizer: options.Tokenizer = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    base: options.Base = None,
    trust_remote_code: options.TrustRemoteCode = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Run tasks of lm-evaluation-harness on a model."""
    from onnxloss.jobs import evaluate
    from onnxloss.jobs.load import LoadOptions
    from onnxloss.runtime.providers import RunOptions, option_pairs

    job = evaluate.EvalJob(options.split_at_commas(tasks), include_path, num_fewshot, limit)
    run = RunOptions(provider, threads, batch_tokens, tf32, option_pairs(options.keys_and_values(provider_option)))
    loading = LoadOptions(run, precision and precision.value, tokenizer, trust_remote_code, revision, subfolder, base)

    evaluation = evaluate.run(model, job, loading)

    if json:
        terminal.print_json(evaluation.results)
    else:
        print(terminal.as_text(evaluation.table))
