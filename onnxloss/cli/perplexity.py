from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from onnxloss.cli import options, terminal
from onnxloss.errors import OnnxLossError

if TYPE_CHECKING:
    from onnxloss.scoring.perplexity import Perplexity


def command(
    context: Context,
    model: options.Model,
    files: Annotated[list[str] | None, Argument(help=options.FILES)] = None,
    text: Annotated[list[str] | None, Option(help="A text to score. Repeat it for several.")] = None,
    protocol: Annotated[str, Option(help="sliding, hf, gptq, llama.cpp, lm-eval, evaluate or run-clm.")] = "sliding",
    window: options.Window = None,
    stride: options.Stride = None,
    max_windows: options.MaxWindows = None,
    bos: Annotated[bool | None, Option(help="Put BOS first, so that the first token counts.")] = None,
    wikitext: Annotated[bool, Option("--wikitext", help="Undo WikiText's spacing, as lm-eval does.")] = False,
    per_token: Annotated[bool, Option("--per-token", help="Show each token's loss.")] = False,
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
    precision: options.CachedPrecision = None,
    tokenizer: options.Tokenizer = None,
    trust_remote_code: options.Trust = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """One figure for a corpus."""
    import itertools

    from onnxloss.checks.page import Page, refuse_overwrite
    from onnxloss.cli import inputs
    from onnxloss.corpus.wikitext import is_chosen
    from onnxloss.jobs.load import load
    from onnxloss.scoring import perplexity, protocols

    if not files and not text:
        raise OnnxLossError("Nothing to score. Give a file, - for standard input, or --text.")
    protocols.windows(protocol, None, window, None, bos)
    documents = itertools.chain(text or [], inputs.documents(files or [], inputs.reading(context), protocol))
    refuse_overwrite(html)
    loaded = load(model, **inputs.loading(context))
    page = Page(loaded.tokenizer)
    tokens: list[tuple[str, float | None]] = []

    def observe(request: Any, losses: Any) -> None:
        if html is not None:
            page.add(request, losses)
        if per_token:
            pieces = loaded.tokenizer.pieces(request.ids)
            if request.first == 1:
                tokens.append((pieces[0], None))
            tokens.extend(zip(pieces[request.first :], losses.tolist(), strict=True))

    wikitext = wikitext or (protocol == "lm-eval" and is_chosen(files or []))
    method = perplexity.Method(protocol, window, stride, bos, max_windows, wikitext)
    result = perplexity.measure(loaded.engine, loaded.tokenizer, documents, method, True, observe)
    if html is not None:
        page.write(html, f"Perplexity of {model}", _table(result))
    if json:
        listed = {"per_token": [{"token": token, "loss": loss} for token, loss in tokens]} if per_token else {}
        terminal.print_json(vars(result) | listed)
        return
    if per_token and terminal.is_terminal():
        print(terminal.shaded(tokens), end="\n\n")
    elif per_token:
        print("".join(f"{'' if loss is None else f'{loss:.4f}'}\t{token!r}\n" for token, loss in tokens))
    terminal.print_table(_table(result))


def _table(result: "Perplexity") -> list[tuple[str, str]]:
    spread = "" if result.perplexity_stderr is None else f" ± {result.perplexity_stderr:.4f}"
    return [
        ("Perplexity", f"{result.perplexity:.4f}{spread}"),
        ("Loss", f"{result.loss:.4f} over {result.tokens:,} tokens"),
        ("Bits per byte", f"{result.bits_per_byte:.5f}"),
        ("Word perplexity", "no words" if result.word_perplexity is None else f"{result.word_perplexity:.6g}"),
        ("Protocol", f"{result.protocol}, window {result.window:,}, stride {result.stride:,}"),
        ("Run", f"{result.provider}, {result.precision}, {result.path}; {result.seconds:.1f} s"),
    ]
