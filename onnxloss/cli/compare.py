from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from onnxloss.cli import flags, terminal
from onnxloss.errors import OnnxLossError
from onnxloss.options.jobs import CompareJob
from onnxloss.options.reading import FileOptions, ReadOptions
from onnxloss.progress import status


def command(
    *,
    base: Annotated[str, Argument(help="The original model: anything that `perplexity` takes. Or a --save-base file.")],
    other: Annotated[str, Argument(help="The quantised or fine-tuned model.")],
    files: Annotated[list[str] | None, Argument(help=flags.FILES_HELP, show_default=False)] = None,
    job: CompareJob,
    reading: FileOptions,
    json: flags.Json = False,
) -> None:
    """Show what a quantisation or a fine-tune changed: perplexity, KL divergence, speed and size.

    Example: onnxloss compare gpt2-onnx gpt2-int8 book.txt --max-ppl-increase 1
    """
    from onnxloss.checks.compare import saved_base
    from onnxloss.jobs import compare, inputs
    from onnxloss.scoring.perplexity.windowed_corpus import Method

    if saved_base.is_one(base):
        result = compare.run_on_saved(Path(base), other, job, has_text=bool(files) or reading != FileOptions())
    elif not files:
        raise OnnxLossError("Name a text after the two models. Only a whole file from --save-base needs none.")
    else:
        method = inputs.method_for(files, Method.of(job, has_sources=job.context_field is not None))
        documents = inputs.documents(files, job.part(ReadOptions, **vars(reading)), method.protocol)
        result = compare.run(base, other, documents, method, job)

    if json:
        terminal.print_json(result.to_dict())
    else:
        terminal.print_table(result.table())
        print(terminal.as_text("\n".join(["", result.method, *result.notes, result.verdict])))
    for failure in result.failures:
        status.error("FAILED: %s", failure)
    raise Exit(0 if result.passed else 1)
