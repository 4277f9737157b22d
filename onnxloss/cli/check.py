from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from onnxloss import stages
from onnxloss.cli import options, terminal
from onnxloss.errors import OnnxLossError


def command(
    model: options.Model,
    reference: Annotated[
        str | None,
        Option(
            help="The PyTorch model to compare with. --revision, --subfolder and --base then go with it. "
            "Default: the one that MODEL was exported from."
        ),
    ] = None,
    reference_file: Annotated[
        Path | None, Option(help="Compare with the answers in this file, from --save-reference. Needs no torch.")
    ] = None,
    save_reference: Annotated[
        Path | None, Option(help="Save PyTorch's answers in this file, to check against later.")
    ] = None,
    text_file: Annotated[
        list[str] | None, Option(help="Check the text in this file too. Repeat it for several.")
    ] = None,
    max_length: Annotated[
        int | None, Option(help="Tokens in the longest case. Default: the model's context length, up to 2,048.")
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(
            help="The error to allow, in nats: in any token's loss, or in their mean for a quantised model. "
            "Default: set by the precision."
        ),
    ] = None,
    junit: Annotated[Path | None, Option(help="Write the report to this file, as JUnit XML.")] = None,
    markdown: options.Markdown = None,
    field: options.Field = None,
    unit: options.Unit = None,
    format: options.Format = None,
    encoding: options.Encoding = None,
    skip_bad_rows: options.SkipBadRows = False,
    provider: Annotated[
        list[str] | None,
        Option(
            help=f"{options.PROVIDERS_HELP} Repeat it to check several. Default: cpu.",
            rich_help_panel=options.RUNNING,
        ),
    ] = None,
    provider_option: options.ProviderOption = None,
    threads: options.Threads = None,
    batch_tokens: options.BatchTokens = None,
    tf32: options.Tf32 = False,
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
    """Check that a model gives PyTorch's losses, token by token. Exits with 1 if it does not.

    Example: onnxloss check gpt2-onnx --junit report.xml
    """
    from onnxloss.checks.pages import job_summary
    from onnxloss.corpus.read.read_options import ReadOptions
    from onnxloss.jobs import inputs
    from onnxloss.jobs.check import check
    from onnxloss.store import staging

    text_files = text_file or []
    staging.refuse_clashes(inputs=[model, reference_file, *text_files], outputs=[junit, markdown])
    staging.refuse_clashes(inputs=[], outputs=[save_reference, junit, markdown])
    if junit is not None:
        staging.ensure_writable(junit)
    job_summary.ensure_appendable(markdown)
    reading = ReadOptions(field, None, unit and unit.value, format, encoding, skip_bad_rows)
    texts = list(map(str, inputs.documents(text_files, reading)))
    if text_files and not texts:
        raise OnnxLossError(f"{', '.join(text_files)} holds no text to check.")

    with stages.shown():
        report = check(
            model,
            reference,
            reference_file=reference_file,
            save_reference=save_reference,
            provider=options.split_at_commas(provider or []),
            texts=texts,
            max_length=max_length,
            tolerance=tolerance,
            tokenizer=tokenizer,
            threads=threads,
            batch_tokens=batch_tokens,
            tf32=tf32,
            revision=revision,
            subfolder=subfolder,
            base=base,
            task=task,
            trust_remote_code=trust_remote_code,
            provider_options=options.keys_and_values(provider_option),
        )

    if junit is not None:
        staging.write_text(junit, report.to_junit())
    if markdown is not None:
        job_summary.append(markdown, report.to_markdown())
    if json:
        terminal.print_json(report.to_dict())
    else:
        print(terminal.as_text(str(report)))
    raise Exit(0 if report.passed else 1)
