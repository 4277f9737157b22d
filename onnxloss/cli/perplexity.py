from typing import Annotated

from typer import Argument, Option

from onnxloss.cli import options, terminal


def command(
    model: options.Model,
    files: Annotated[list[str] | None, Argument(help=options.FILES_HELP)] = None,
    text: options.Text = None,
    protocol: Annotated[
        str,
        Option(
            help="Whose definition of perplexity to follow: sliding, hf, gptq, llama.cpp, lm-eval, evaluate or run-clm."
        ),
    ] = "sliding",
    window: options.Window = None,
    stride: options.Stride = None,
    masking: options.Masking = None,
    max_windows: options.MaxWindows = None,
    bos: Annotated[
        bool | None,
        Option(
            help="Put the BOS token in front of each text, so that its first token is scored too; or leave it out. "
            "Default: as the tokenizer does."
        ),
    ] = None,
    wikitext: options.WikiText = False,
    per_token: Annotated[bool, Option("--per-token", help="Also show each token's loss.")] = False,
    html: options.Html = None,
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
    precision: options.CachedPrecision = None,
    tokenizer: options.Tokenizer = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    base: options.Base = None,
    task: options.Task = None,
    trust_remote_code: options.TrustRemoteCode = False,
    allow: options.Allow = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Measure one perplexity for a whole corpus.

    Example: onnxloss perplexity gpt2 book.txt --window 512
    """
    from onnxloss.corpus.read.read_options import ReadOptions
    from onnxloss.jobs import inputs, perplexity
    from onnxloss.jobs.load import LoadOptions
    from onnxloss.scoring.chat.conversations import chosen_turns
    from onnxloss.scoring.perplexity import protocols
    from onnxloss.scoring.perplexity.windowed_corpus import PerplexityOptions

    options.refuse_no_input(files, text)
    files = files or []
    chosen = protocols.by_name(protocol, chosen_turns(chat, turns))
    method = PerplexityOptions(chosen, window, stride, bos, max_windows, wikitext, masking, context_field is not None)
    method.protocol.windowing(None, window, bos=bos)  # refuses what it can before the model is loaded
    reading = ReadOptions(field, context_field, unit and unit.value, format, encoding, skip_bad_rows, chat=chat)
    documents = inputs.documents(files, reading, method.protocol, texts=text or [])
    run = options.run_options(provider, threads, batch_tokens, tf32, provider_option)
    loading = LoadOptions(
        run, precision and precision.value, tokenizer, trust_remote_code, revision, subfolder, base, task
    )
    job = perplexity.PerplexityJob(inputs.options_for(files, method), per_token, html)

    result = perplexity.run(model, documents, job, loading)

    if json:
        document = dict(vars(result.perplexity))
        if per_token:
            document["per_token"] = [{"token": token, "loss": loss} for token, loss in result.tokens]
        terminal.print_json(document)
        return
    if per_token:
        _print_tokens(result.tokens)
    terminal.print_table(result.perplexity.table())


def _print_tokens(tokens: list[tuple[str, float | None]]) -> None:
    if terminal.is_terminal():
        print(terminal.shaded(tokens))
    else:
        for token, loss in tokens:
            figure = "" if loss is None else f"{loss:.4f}"
            print(f"{figure}\t{token!r}")
    print()
