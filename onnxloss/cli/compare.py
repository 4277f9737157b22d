from typing import Annotated

from typer import Argument, Context, Exit, Option

from onnxloss.cli import options, terminal


def command(
    context: Context,
    base: Annotated[str, Argument(help="The model to compare with: anything that `perplexity` takes.")],
    other: Annotated[str, Argument(help="The quantised or fine-tuned model.")],
    files: Annotated[list[str], Argument(help=options.FILES)],
    max_ppl_increase: Annotated[float | None, Option(help="Exit 1 if perplexity rises by more percent.")] = None,
    max_kl: Annotated[float | None, Option(help="Exit 1 if the mean KL divergence is larger.")] = None,
    protocol: Annotated[str, Option(help="sliding, gptq, llama.cpp, lm-eval or run-clm.")] = "sliding",
    window: options.Window = None,
    stride: options.Stride = None,
    max_windows: options.MaxWindows = None,
    html: options.Html = None,
    field: options.Field = "text",
    unit: options.UnitOption = options.Unit.file,
    format: options.Format = None,
    encoding: options.Encoding = None,
    skip_bad_rows: options.SkipBadRows = False,
    provider: options.Provider = "cpu",
    threads: options.Threads = None,
    batch_tokens: options.BatchTokens = None,
    tf32: options.Tf32 = False,
    tokenizer: options.Tokenizer = None,
    trust_remote_code: options.Trust = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """What a quantisation or a fine-tune cost: perplexity, KL divergence, speed and size."""
    from onnxloss.cli import inputs
    from onnxloss.jobs.compare import compare

    result = compare(
        base,
        other,
        inputs.documents(files, inputs.reading(context), protocol),
        max_ppl_increase=max_ppl_increase,
        max_kl=max_kl,
        protocol=protocol,
        window=window,
        stride=stride,
        max_windows=max_windows,
        html=html,
        progress=True,
        **inputs.loading(context),
    )
    if json:
        terminal.print_json(vars(result))
    else:
        terminal.print_table(result.rows())
        print("", result.method, *result.notes, sep="\n")
    for failure in result.failures:
        terminal.status.error("FAILED: %s", failure)
    raise Exit(0 if result.passed else 1)
