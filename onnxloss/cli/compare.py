from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from onnxloss.cli import options, terminal
from onnxloss.progress import status


def command(
    base: Annotated[str, Argument(help="The original model: anything that `perplexity` takes.")],
    other: Annotated[str, Argument(help="The quantised or fine-tuned model.")],
    files: Annotated[list[str], Argument(help=options.FILES_HELP)],
    also: Annotated[
        list[str] | None,
        Option(metavar="MODEL", help="One more model to compare with BASE, in the same table. Repeat it for several."),
    ] = None,
    max_ppl_increase: Annotated[
        float | None, Option(help="Exit with 1 if the perplexity rises by more than this many percent.")
    ] = None,
    max_kl: Annotated[float | None, Option(help="Exit with 1 if the mean KL divergence is above this.")] = None,
    protocol: Annotated[
        str, Option(help="Whose definition of perplexity to follow: sliding, gptq, llama.cpp, lm-eval or run-clm.")
    ] = "sliding",
    window: options.Window = None,
    stride: options.Stride = None,
    masking: options.Masking = None,
    max_windows: options.MaxWindows = None,
    wikitext: options.WikiText = False,
    html: Annotated[
        Path | None, Option(help="Also write a web page with the verdict, charts, and the passages that changed most.")
    ] = None,
    markdown: options.Markdown = None,
    chat: options.Chat = False,
    turns: options.Turns = None,
    field: options.Field = None,
    context_field: options.SourceField = None,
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
    other_revision: Annotated[
        str | None, Option(help="The branch, tag or commit of OTHER on the Hub.", rich_help_panel=options.FINDING)
    ] = None,
    other_subfolder: Annotated[
        str | None, Option(help="The folder inside OTHER that holds the model.", rich_help_panel=options.FINDING)
    ] = None,
    adapter_base: options.Base = None,
    task: options.Task = None,
    trust_remote_code: options.TrustRemoteCode = False,
    allow: options.Allow = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Show what a quantisation or a fine-tune changed: perplexity, KL divergence, speed and size.

    Example: onnxloss compare gpt2-onnx gpt2-int8 book.txt --max-ppl-increase 1
    """
    from onnxloss.checks.compare.limits import Limits
    from onnxloss.corpus.read.read_options import ReadOptions
    from onnxloss.jobs import compare, inputs
    from onnxloss.jobs.compare_sides import Side
    from onnxloss.jobs.load import LoadOptions
    from onnxloss.scoring.chat.conversations import chosen_turns
    from onnxloss.scoring.perplexity import protocols
    from onnxloss.scoring.perplexity.windowed_corpus import PerplexityOptions

    chosen = protocols.by_name(protocol, chosen_turns(chat, turns))
    method = PerplexityOptions(chosen, window, stride, None, max_windows, wikitext, masking, context_field is not None)
    reading = ReadOptions(field, context_field, unit and unit.value, format, encoding, skip_bad_rows, chat=chat)
    documents = inputs.documents(files, reading, method.protocol)
    limits = Limits(max_ppl_increase, max_kl)
    job = compare.CompareJob(inputs.options_for(files, method), limits, html, markdown, show_progress=True)
    run = options.run_options(provider, threads, batch_tokens, tf32, provider_option)
    loading = LoadOptions(run, None, tokenizer, trust_remote_code, revision, subfolder, adapter_base, task)
    others = compare.other_sides(loading, other, other_revision, other_subfolder, also or [])

    result = compare.run(Side(base, loading), others, documents, job)

    if json:
        terminal.print_json(result.to_dict())
    else:
        terminal.print_table(result.table())
        print(terminal.as_text("\n".join(["", result.method, *result.notes, result.verdict])))
    for failure in result.failures:
        status.error("FAILED: %s", failure)
    raise Exit(0 if result.passed else 1)
