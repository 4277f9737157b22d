import functools
import sys
from typing import TYPE_CHECKING, Annotated, BinaryIO

from typer import Argument, Option

from onnxloss import strict_json
from onnxloss.cli import options, terminal
from onnxloss.errors import OnnxLossError
from onnxloss.progress import status

if TYPE_CHECKING:
    from onnxloss.corpus.figures import ScoredRecord
    from onnxloss.corpus.run.summary import Summary

_Detail = functools.partial(Option, rich_help_panel="Words and tokens")
_Parts = functools.partial(Option, rich_help_panel="Contexts, choices and regions")
_Keeping = functools.partial(Option, rich_help_panel="Keeping some of the rows")


def command(
    model: options.Model,
    files: Annotated[list[str] | None, Argument(help=options.FILES_HELP)] = None,
    text: options.Text = None,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A .jsonl, .csv, .tsv or .parquet file to write. A folder, such as scored/, gets one file for each "
            "input file. If the run is cut off, the same command resumes it.",
        ),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start again, and replace the output.")] = False,
    context_field: Annotated[
        str | None,
        _Parts(
            help="The field that holds a prompt, as text or as messages, or an encoder-decoder model's source. The "
            "model reads it, and it is not scored."
        ),
    ] = None,
    choices: Annotated[
        str | None,
        _Parts(
            metavar="A,B",
            help="Score each of these fields, or each item of one field that holds a list, and name the likeliest.",
        ),
    ] = None,
    separator: Annotated[
        str | None, _Parts(help="Put this text, such as a space, between the context and what follows it.")
    ] = None,
    group_by: Annotated[
        str | None,
        _Parts(
            metavar="A,B",
            help="Join consecutive rows that agree in these fields into one text. Each row gets its part's figures.",
        ),
    ] = None,
    rows: Annotated[
        str | None, _Detail(metavar="word|token", help="Write one flat row for each word, or for each token.")
    ] = None,
    per_word: Annotated[
        bool, _Detail("--per-word", help="Add a list of the words to each row, with their surprisal in bits.")
    ] = False,
    per_token: Annotated[
        bool, _Detail("--per-token", help="Add a list of the tokens to each row, with their offsets and losses.")
    ] = False,
    rank: Annotated[
        bool, _Detail("--rank", help="Give each token its rank, where 1 is the model's first choice.")
    ] = False,
    entropy: Annotated[
        bool, _Detail("--entropy", help="Give each token the entropy of the prediction at its place, in nats.")
    ] = False,
    top_k: Annotated[
        int | None, _Detail(help="Give each token this many of the tokens that the model thought likeliest there.")
    ] = None,
    word_boundary: Annotated[
        bool,
        _Detail("--word-boundary", help="Correct each word's surprisal for the probability that the word ends there."),
    ] = False,
    min_perplexity: Annotated[float | None, _Keeping(help="Drop the rows whose perplexity is below this.")] = None,
    max_perplexity: Annotated[float | None, _Keeping(help="Drop the rows whose perplexity is above this.")] = None,
    keep_fraction: Annotated[
        float | None, _Keeping(help="Keep this share of all rows, such as 0.3: those with the lowest perplexity.")
    ] = None,
    bos: Annotated[
        bool, Option("--bos", help="Put the BOS token in front of each text, so that its first token is scored too.")
    ] = False,
    window: options.Window = None,
    stride: options.Stride = None,
    masking: options.Masking = None,
    html: options.Html = None,
    ray: Annotated[
        str | None, Option(help="Score on the Ray cluster at this address. `local` starts one on this machine.")
    ] = None,
    chat: options.Chat = False,
    turns: options.Turns = None,
    field: options.Field = None,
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
    """Score each row of a corpus. A row keeps its own fields, and gains nll, tokens, loss and perplexity.

    Example: onnxloss score gpt2 corpus.jsonl -o best.jsonl --keep-fraction 0.3
    """
    from onnxloss.cli import score_display
    from onnxloss.corpus.read.read_options import ReadOptions, field_names
    from onnxloss.corpus.run.selection import Filter
    from onnxloss.corpus.write.outputs import Destination
    from onnxloss.corpus.write.writers import write_json_line
    from onnxloss.jobs import score
    from onnxloss.jobs.load import LoadOptions
    from onnxloss.scoring.chat.conversations import turns_to_score
    from onnxloss.scoring.rows.texts import ScoreOptions

    options.refuse_no_input(files, text)
    if text and (context_field or choices or group_by):
        raise OnnxLossError("--text has no fields for --context-field, --choices or --group-by. Give a file of rows.")
    destination = None if output is None or output in ("-", "/dev/stdout") else Destination.named(output)
    results_on_screen = destination is None and not json and terminal.is_terminal()
    counted_turns = turns_to_score(chat, turns, has_context=context_field is not None)
    job = score.ScoreJob(
        options=ScoreOptions(
            bos, window, stride, per_token, per_word, rank, entropy, top_k, word_boundary, counted_turns, masking
        ),
        reading=ReadOptions(
            field,
            context_field,
            unit and unit.value,
            format,
            encoding,
            skip_bad_rows,
            chat=chat,
            choices=field_names(choices),
            separator=separator,
            group_by=field_names(group_by),
        ),
        filter=Filter(min_perplexity, max_perplexity, keep_fraction),
        rows=rows,
        output=destination,
        overwrite=overwrite,
        html=html,
        ray_address=ray,
        show_progress=not results_on_screen or keep_fraction is not None,
    )
    run = options.run_options(provider, threads, batch_tokens, tf32, provider_option)
    loading = LoadOptions(
        run, precision and precision.value, tokenizer, trust_remote_code, revision, subfolder, base, task
    )

    records: list[bytes] = []  # for --json, which prints them together
    display = score_display.for_terminal(job) if results_on_screen else None
    stdout = sys.stdout  # while Ray runs, that name stands for standard error

    def emit(record: "ScoredRecord") -> None:
        if json:
            records.append(b"".join(record.json_parts()))
        elif display is not None:
            stdout.writelines(f"{line}\n" for line in display(record))
        else:
            write_json_line(stdout.buffer, record)
            stdout.buffer.flush()

    summary = score.run(model, files or [], text or [], job, loading, emit)

    status.info(score_display.describe(summary, job))
    if json and destination is None:
        _write_with_results(stdout.buffer, summary, records)
    elif json and destination is not None:
        terminal.print_json(vars(summary) | {"output": str(destination.path)})


def _write_with_results(file: BinaryIO, summary: "Summary", records: list[bytes]) -> None:
    """One JSON object. Each record is JSON already."""
    opening = strict_json.encode(vars(summary)).removesuffix(b"}")
    file.writelines([opening, b', "results": [', b", ".join(records), b"]}\n"])
