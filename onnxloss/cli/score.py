import json as json_library
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

from typer import Argument, Option

from onnxloss import strict_json
from onnxloss.cli import options, terminal
from onnxloss.progress import status

if TYPE_CHECKING:
    from onnxloss.corpus.corpus_run import Summary
    from onnxloss.corpus.figures import ScoredRecord


def command(
    model: options.Model,
    files: Annotated[list[str], Argument(help=options.FILES_HELP)],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="A .jsonl, .csv, .tsv or .parquet file to write. If the run is cut off, the same command resumes it.",
        ),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, and replace the output.")] = False,
    context_field: Annotated[
        str | None, Option(help="Score only --field, as the continuation of the text in this field.")
    ] = None,
    per_token: Annotated[bool, Option("--per-token", help="List each token, with its offsets and its loss.")] = False,
    rank: Annotated[
        bool, Option("--rank", help="List each token with its rank, where 1 is the model's first choice.")
    ] = False,
    entropy: Annotated[
        bool, Option("--entropy", help="List each token with the entropy of the prediction that it is scored by.")
    ] = False,
    per_word: Annotated[bool, Option("--per-word", help="List each word, with its surprisal in bits.")] = False,
    bos: Annotated[
        bool, Option("--bos", help="Put the BOS token in front of each text, so that its first token is scored too.")
    ] = False,
    min_perplexity: Annotated[float | None, Option(help="Drop the rows whose perplexity is below this.")] = None,
    max_perplexity: Annotated[float | None, Option(help="Drop the rows whose perplexity is above this.")] = None,
    window: options.Window = None,
    stride: options.Stride = None,
    html: options.Html = None,
    ray: Annotated[
        str | None, Option(help="Score on the Ray cluster at this address. `local` starts one on this machine.")
    ] = None,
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
    precision: options.CachedPrecision = None,
    tokenizer: options.Tokenizer = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    base: options.Base = None,
    trust_remote_code: options.TrustRemoteCode = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Score each row of a corpus. A row keeps its own fields, and gains nll, tokens, loss and perplexity."""
    from onnxloss.corpus.corpus_run import Filter
    from onnxloss.corpus.reader import ReadOptions
    from onnxloss.corpus.writers import write_json_line
    from onnxloss.jobs import score
    from onnxloss.jobs.load import LoadOptions
    from onnxloss.runtime.providers import RunOptions, option_pairs
    from onnxloss.scoring.texts import ScoreOptions

    if str(output) in ("-", "/dev/stdout"):
        output = None
    results_on_screen = output is None and not json and terminal.is_terminal()
    job = score.ScoreJob(
        options=ScoreOptions(bos, window, stride, per_token, per_word, rank, entropy),
        reading=ReadOptions(field, context_field, unit and unit.value, format, encoding, skip_bad_rows),
        filter=Filter(min_perplexity, max_perplexity),
        output=output,
        overwrite=overwrite,
        html=html,
        ray_address=ray,
        show_progress=not results_on_screen,
    )
    run = RunOptions(provider, threads, batch_tokens, tf32, option_pairs(options.keys_and_values(provider_option)))
    loading = LoadOptions(run, precision and precision.value, tokenizer, trust_remote_code, revision, subfolder, base)

    records: list[bytes] = []  # for --json, which prints them together
    is_shaded = results_on_screen and per_token and not (rank or entropy or per_word)  # shading shows only the loss
    stdout = sys.stdout  # while Ray runs, that name stands for standard error

    def emit(record: "ScoredRecord") -> None:
        if json:
            records.append(b"".join(record.json_parts()))
        elif is_shaded:
            print(_shaded_record(record), file=stdout)
        else:
            write_json_line(stdout.buffer, record)
            stdout.buffer.flush()

    summary = score.run(model, files, job, loading, emit)

    status.info(_describe(summary, output, job.filter.is_active))
    if json and output is None:
        _write_with_results(stdout.buffer, summary, records)
    elif json:
        terminal.print_json(vars(summary) | {"output": str(output)})


def _write_with_results(file: BinaryIO, summary: "Summary", records: list[bytes]) -> None:
    """One JSON object. Each record is JSON already."""
    opening = strict_json.encode(vars(summary)).removesuffix(b"}")
    file.writelines([opening, b', "results": [', b", ".join(records), b"]}\n"])


def _shaded_record(record: "ScoredRecord") -> str:
    """Its perplexity, then its text."""
    tokens = [(token["token"], token["loss"]) for token in json_library.loads(record.figures["per_token"])]
    perplexity = record.figures["perplexity"]
    figure = "-" if perplexity is None else f"{perplexity:.1f}"
    return f"{figure:>9}  {terminal.shaded(tokens)}"


def _describe(summary: "Summary", output: Path | None, was_filtered: bool) -> str:
    if summary.already_done:
        return f"Already finished: {output} holds {summary.written:,} rows. Pass --overwrite to score them again."
    parts = [f"Scored {summary.rows:,} rows ({summary.tokens:,} tokens)"]
    if was_filtered:
        parts.append(f"kept {summary.written:,}, dropped {summary.filtered:,} outside the bounds")
    if summary.null_rows:
        parts.append(f"{summary.null_rows:,} with nothing to score" + (" were dropped" if was_filtered else ""))
    if output is not None:
        parts.append(f"wrote {output}")
    return "; ".join(parts) + "."
