import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from onnxloss.cli import options, terminal
from onnxloss.errors import OnnxLossError

if TYPE_CHECKING:
    from onnxloss.corpus.run import Summary


def command(
    context: Context,
    model: options.Model,
    files: Annotated[list[str], Argument(help=options.FILES)],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A .jsonl, .csv, .tsv or .parquet file. The same command resumes it."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, and replace the output.")] = False,
    context_field: Annotated[str | None, Option(help="Score --field as the continuation of this field.")] = None,
    per_token: Annotated[bool, Option("--per-token", help="Add each token, its offsets and its loss.")] = False,
    rank: Annotated[bool, Option("--rank", help="Add each token's rank.")] = False,
    entropy: Annotated[bool, Option("--entropy", help="Add the entropy before each token.")] = False,
    per_word: Annotated[bool, Option("--per-word", help="Add each word's surprisal.")] = False,
    bos: Annotated[bool, Option("--bos", help="Put BOS first, so that the first token counts.")] = False,
    min_perplexity: Annotated[float | None, Option(help="Drop rows below this.")] = None,
    max_perplexity: Annotated[float | None, Option(help="Drop rows above this.")] = None,
    window: options.Window = None,
    stride: options.Stride = None,
    html: options.Html = None,
    ray: Annotated[str | None, Option(help="Run on the Ray cluster at this address, or on local.")] = None,
    field: options.Field = "text",
    unit: options.UnitOption = options.Unit.line,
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
    """One result for each row: its own fields, and nll, tokens, loss and perplexity."""
    from onnxloss.checks.page import Page, refuse_overwrite
    from onnxloss.cli import inputs
    from onnxloss.corpus import journal, resume, run, wikitext, writers
    from onnxloss.corpus.chunks import Task
    from onnxloss.corpus.files import expand
    from onnxloss.corpus.reader import Reader
    from onnxloss.jobs.load import load
    from onnxloss.scoring import protocols
    from onnxloss.scoring.rows import ScoreOptions

    output = None if str(output) in ("-", "/dev/stdout") else output
    if output is not None:
        writers.format_for(output)
    inputs.refuse_clashes([], [output, html])
    refuse_overwrite(html)
    if context_field is not None and stride is not None:
        raise OnnxLossError("A continuation keeps as much context as fits, so it has no stride. Leave out --stride.")
    # A folder or pattern must not take in what an earlier run of this command wrote there.
    ours = output if output is not None and journal.path_for(output).exists() else None
    reading = dataclasses.replace(inputs.reading(context), limit_files=True)
    sources = [wikitext.fetch()] if wikitext.is_chosen(files) else expand(files, ours)
    reader, bounds = Reader(sources, reading), run.Filter(min_perplexity, max_perplexity)
    loaded = load(model, **inputs.loading(context))
    protocols.windows("sliding", loaded.manifest.model.context, window, stride)
    page = Page(loaded.tokenizer)
    task = Task(ScoreOptions(bos, window, stride, per_token, per_word, rank, entropy), traced=html is not None)
    on_screen = output is None and not json and terminal.is_terminal()
    job = run.Job(loaded, reader, task, bounds, ray, page.add if html else None, show_progress=not on_screen)

    rows: list[dict[str, Any]] = []
    stdout = sys.stdout  # Ray runs with it redirected

    def emit(record: dict[str, Any]) -> None:
        if json:
            rows.append(record)
        elif on_screen and per_token:
            print(_shaded_row(record, field), file=stdout)
        else:
            stdout.buffer.write(writers.json_line(record))
            stdout.buffer.flush()

    summary = run.to_stream(job, emit) if output is None else resume.to_file(job, output, overwrite)
    if html is not None and not summary.already_done:
        page.write(html, f"Scores by {model}", [("Rows", f"{summary.rows:,}"), ("Tokens", f"{summary.tokens:,}")])
    terminal.status.info(_sentence(summary, output, filtering=bounds != run.Filter()))
    if json:
        result = {"results": rows} if output is None else {"output": str(output)}
        stdout.buffer.write(writers.json_line(vars(summary) | result))


def _shaded_row(record: dict[str, Any], field: str) -> str:
    text, shown, pieces = record.get(f"input_{field}", record[field]), 0, []
    for token in record["per_token"]:  # the tokens of one character overlap
        pieces.append((text[shown : token["end"]], token["loss"]))
        shown = max(shown, token["end"])
    figure = "-" if record["perplexity"] is None else f"{record['perplexity']:.1f}"
    return f"{figure:>9}  {terminal.shaded(pieces)}"


def _sentence(summary: "Summary", output: Path | None, filtering: bool) -> str:
    if summary.already_done:
        return f"Already finished: {output} holds {summary.written:,} rows. Pass --overwrite to score them again."
    parts = [f"Scored {summary.rows:,} rows ({summary.tokens:,} tokens)"]
    if filtering:
        parts.append(f"kept {summary.written:,}, dropped {summary.filtered:,} outside the bounds")
    if summary.null_rows:
        parts.append(f"{summary.null_rows:,} with nothing to score" + (" were dropped" if filtering else ""))
    return "; ".join(parts) + (f"; wrote {output}." if output else ".")
