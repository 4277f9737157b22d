from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from onnxloss.cli import flags, terminal
from onnxloss.errors import OnnxLossError
from onnxloss.options.jobs import MARKDOWN_HELP, CheckJob
from onnxloss.options.reading import FileOptions, ReadOptions


def command(
    *,
    model: flags.Model,
    reference: Annotated[
        str | None,
        Option(
            help="The PyTorch model to compare with. --revision, --subfolder and --base then go with it. "
            "Default: the one that MODEL was exported from."
        ),
    ] = None,
    text_file: Annotated[
        list[str] | None, Option(help="Check the text in this file too. Repeat it for several.")
    ] = None,
    junit: Annotated[Path | None, Option(help="Write the report to this file, as JUnit XML.")] = None,
    markdown: Annotated[Path | None, Option(help=MARKDOWN_HELP)] = None,
    job: CheckJob,
    reading: FileOptions,
    json: flags.Json = False,
) -> None:
    """Check that a model gives PyTorch's losses, token by token. Exits with 1 if it does not.

    Example: onnxloss check gpt2-onnx --junit report.xml
    """
    from onnxloss.checks.pages import job_summary
    from onnxloss.jobs import inputs
    from onnxloss.jobs.check import check
    from onnxloss.store import staging

    text_files = text_file or []
    staging.refuse_clashes(inputs=[model, job.reference_file, *text_files], outputs=[junit, markdown])
    staging.refuse_clashes(inputs=[], outputs=[job.save_reference, junit, markdown])
    if junit is not None:
        staging.ensure_writable(junit)
    job_summary.ensure_appendable(markdown)
    texts = list(map(str, inputs.documents(text_files, reading.part(ReadOptions))))
    if text_files and not texts:
        raise OnnxLossError(f"{', '.join(text_files)} holds no text to check.")

    report = check(model, reference, texts=texts, **vars(job))

    if junit is not None:
        staging.write_text(junit, report.to_junit())
    if markdown is not None:
        job_summary.append(markdown, report.to_markdown())
    if json:
        terminal.print_json(report.to_dict())
    else:
        print(terminal.as_text(str(report)))
    raise Exit(0 if report.passed else 1)
