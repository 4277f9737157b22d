import dataclasses
import sys
from typing import TYPE_CHECKING, Annotated, BinaryIO

from typer import Option

from onnxloss import strict_json
from onnxloss.cli import flags, terminal
from onnxloss.errors import OnnxLossError
from onnxloss.options.jobs import ScoreJob
from onnxloss.progress import status

if TYPE_CHECKING:
    from onnxloss.corpus.figures import ScoredRecord
    from onnxloss.corpus.run.summary import Summary


def command(
    *,
    model: flags.Model,
    files: flags.Files = None,
    text: flags.Text = None,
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
    job: ScoreJob,
    json: flags.Json = False,
) -> None:
    """Score each row of a corpus. A row keeps its own fields, and gains nll, tokens, loss and perplexity.

    From a classifier it gains its prediction and probabilities, and with --label-field its loss.

    Example: onnxloss score gpt2 corpus.jsonl -o best.jsonl --keep-fraction 0.3
    """
    from onnxloss.cli import score_display
    from onnxloss.corpus.write.outputs import Destination
    from onnxloss.corpus.write.writers import write_json_line
    from onnxloss.jobs import score

    flags.refuse_no_input(files, text)
    if text and (job.context_field or job.label_field or job.choices or job.group_by):
        raise OnnxLossError(
            "--text has no fields for --context-field, --label-field, --choices or --group-by. Give a file of rows."
        )
    destination = None if output is None or output in ("-", "/dev/stdout") else Destination.named(output)
    results_on_screen = destination is None and not json and terminal.is_terminal()
    job = dataclasses.replace(job, progress=not results_on_screen or job.keep_fraction is not None)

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

    summary = score.run(model, files or [], text or [], destination, job, emit)

    status.info(score_display.describe(summary, destination, job))
    if json and destination is None:
        _write_with_results(stdout.buffer, summary, records)
    elif json and destination is not None:
        terminal.print_json(summary.to_dict() | {"output": str(destination.path)})


def _write_with_results(file: BinaryIO, summary: "Summary", records: list[bytes]) -> None:
    """One JSON object. Each record is JSON already."""
    import msgspec

    document = {name: msgspec.Raw(strict_json.encode(value)) for name, value in summary.to_dict().items()}
    file.writelines([msgspec.json.encode(document | {"results": list(map(msgspec.Raw, records))}), b"\n"])
