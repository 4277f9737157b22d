from pathlib import Path
from typing import Annotated

from typer import Context, Exit, Option

from onnxloss.cli import options, terminal


def command(
    context: Context,
    model: options.Model,
    reference: Annotated[str | None, Option(help="The PyTorch model. Default: the recorded source.")] = None,
    reference_file: Annotated[Path | None, Option(help="Check against stored answers, with no torch.")] = None,
    save_reference: Annotated[Path | None, Option(help="Store PyTorch's answers in this file.")] = None,
    text_file: Annotated[list[str] | None, Option(help="Check your own text too. Repeat it for several.")] = None,
    max_length: Annotated[int | None, Option(help="The longest case. Default: the context, up to 2,048.")] = None,
    tolerance: Annotated[float | None, Option(help="In nats, in place of the precision's own.")] = None,
    junit: Annotated[Path | None, Option(help="Write JUnit XML to this file.")] = None,
    markdown: Annotated[Path | None, Option(help="Append Markdown to this file, such as a job summary.")] = None,
    field: options.Field = "text",
    unit: options.UnitOption = options.Unit.file,
    format: options.Format = None,
    encoding: options.Encoding = None,
    provider: Annotated[
        list[str] | None,
        Option(help="cpu (the default), cuda or cuda:N. Repeat it for several.", rich_help_panel="Running"),
    ] = None,
    threads: options.Threads = None,
    batch_tokens: options.BatchTokens = None,
    tf32: options.Tf32 = False,
    tokenizer: options.Tokenizer = None,
    trust_remote_code: options.Trust = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Compare every graph of a model with PyTorch, token by token. Exits 1 if they differ."""
    from onnxloss.cli import inputs
    from onnxloss.errors import OnnxLossError
    from onnxloss.jobs.check import check
    from onnxloss.store import staging

    inputs.refuse_clashes([model, reference_file, *(text_file or [])], [junit, markdown])
    inputs.refuse_clashes([], [save_reference, junit, markdown])
    if junit is not None:
        staging.ensure_writable(junit)
    if markdown is not None and not markdown.is_file():  # appending needs no right to the folder
        staging.ensure_writable(markdown)
    texts = list(inputs.documents(text_file or [], inputs.reading(context)))
    if text_file and not texts:
        raise OnnxLossError(f"{', '.join(text_file)} holds no text to check.")
    with terminal.working(f"Checking {model}"):
        report = check(
            model,
            reference,
            reference_file=reference_file,
            save_reference=save_reference,
            provider=[name for given in provider or [] for name in given.split(",")],
            texts=texts,
            max_length=max_length,
            tolerance=tolerance,
            tokenizer=tokenizer,
            threads=threads,
            batch_tokens=batch_tokens,
            tf32=tf32,
            trust_remote_code=trust_remote_code,
        )
    if junit is not None:
        staging.write_text(junit, report.to_junit())
    if markdown is not None:
        markdown.parent.mkdir(parents=True, exist_ok=True)
        with markdown.open("a", encoding="utf-8") as file:
            file.write(report.to_markdown())
    if json:
        terminal.print_json(report.to_dict())
    else:
        print(report)
    raise Exit(0 if report.passed else 1)
