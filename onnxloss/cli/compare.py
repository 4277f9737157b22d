import dataclasses
from typing import Annotated

from typer import Argument, Exit, Option

from onnxloss.cli import options, terminal
from onnxloss.progress import status


def command(
    base: Annotated[str, Argument(help="The original model: anything that `perplexity` takes.")],
    other: Annotated[str, Argument(help="The quantised or fine-tuned model.")],
    files: Annotated[list[str], Argument(help=options.FILES_HELP)],
    max_ppl_increase: Annotated[
        float | None, Option(help="Exit with 1 if the perplexity rises by more than this many percent.")
    ] = None,
    max_kl: Annotated[float | None, Option(help="Exit with 1 if the mean KL divergence is above this.")] = None,
    protocol: Annotated[
        str, Option(help="Whose definition of perplexity to follow: sliding, gptq, llama.cpp, lm-eval or run-clm.")
    ] = "sliding",
    window: options.Window = None,
    stride: options.Stride = None,
    max_windows: options.MaxWindows = None,
    wikitext: options.WikiText = False,
    html: options.Html = None,
    field: options.Field = "text",
    unit: options.Unit = None,
    format: options.Format = None,
    encoding: options.Encoding = None,
    skip_bad_rows: options.SkipBadRows = False,
    provider: options.Provider = "cpu",
    provider_option: options.ProviderOption = None,
    threads: options.Threads = None,
    batch_tokens: options.BatchTokens = None,
    tf32: options.Tf32 = False,
    tokenizer: options.Tokenizer = None,
    revision: Annotated[
        str | None, Option(help="The branch, tag or commit of BASE on the Hub.", rich_help_panel=options.FINDING)
    ] = None,
    subfolder: Annotated[
        str | None, Option(help="The folder inside BASE that holds the model.", rich_help_panel=options.FINDING)
    ] = None,
    other_revision: Annotated[str | None, Option(help="--revision for OTHER.", rich_help_panel=options.FINDING)] = None,
    other_subfolder: Annotated[
        str | None, Option(help="--subfolder for OTHER.", rich_help_panel=options.FINDING)
    ] = None,
    adapter_base: options.Base = None,
    trust_remote_code: options.TrustRemoteCode = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Show what a quantisation or a fine-tune changed: perplexity, KL divergence, speed and size."""
    from onnxloss.corpus.reader import ReadOptions
    from onnxloss.jobs import compare, inputs
    from onnxloss.jobs.load import LoadOptions
    from onnxloss.runtime.providers import RunOptions, option_pairs
    from onnxloss.scoring import protocols
    from onnxloss.scoring.windowed_corpus import PerplexityOptions

    method = PerplexityOptions(protocols.by_name(protocol), window, stride, max_windows=max_windows, wikitext=wikitext)
    reading = ReadOptions(
        field, unit=unit and unit.value, format=format, encoding=encoding, skip_bad_rows=skip_bad_rows
    )
    documents = inputs.documents(files, reading, method.protocol)
    limits = compare.Limits(max_ppl_increase, max_kl)
    job = compare.CompareJob(inputs.options_for(files, method), limits, html, show_progress=True)
    run = RunOptions(provider, threads, batch_tokens, tf32, option_pairs(options.keys_and_values(provider_option)))
    loading = LoadOptions(run, None, tokenizer, trust_remote_code, revision, subfolder, adapter_base)
    other_loading = dataclasses.replace(loading, revision=other_revision, subfolder=other_subfolder)

    result = compare.run(compare.Side(base, loading), compare.Side(other, other_loading), documents, job)

    if json:
        terminal.print_json(vars(result))
    else:
        terminal.print_table(result.table())
        print("", result.method, *result.notes, sep="\n")
    for failure in result.failures:
        status.error("FAILED: %s", failure)
    raise Exit(0 if result.passed else 1)
