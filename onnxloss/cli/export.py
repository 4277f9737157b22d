from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxloss.cli import options, terminal

_FORM = "Graph form"


def command(
    model: Annotated[str, Argument(help="A Hub name or a transformers folder.")],
    output: Annotated[Path | None, Option("--output", "-o", help="Default: MODEL-onnx.")] = None,
    precision: Annotated[options.Precision, Option(help="Of the weights.")] = options.Precision.fp32,
    position_ids: Annotated[bool, Option("--position-ids", help="Add that input.", rich_help_panel=_FORM)] = False,
    logits: Annotated[bool, Option("--logits", help="Add that output.", rich_help_panel=_FORM)] = False,
    with_past: Annotated[
        bool, Option("--with-past", help="Add past and present state.", rich_help_panel=_FORM)
    ] = False,
    int32: Annotated[bool, Option("--int32", help="Take int32 inputs.", rich_help_panel=_FORM)] = False,
    single_file: Annotated[bool, Option("--single-file", help="Embed the weights.", rich_help_panel=_FORM)] = False,
    opset: Annotated[int, Option(help="18 to 23.", rich_help_panel=_FORM)] = 18,
    for_training: Annotated[
        bool, Option("--for-training", help="Add ONNX Runtime's training files.", rich_help_panel=_FORM)
    ] = False,
    trainable: Annotated[
        list[str] | None, Option(help="Train only parameters that match, such as '*.mlp.*'.", rich_help_panel=_FORM)
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")] = None,
    context: Annotated[int | None, Option(help="The most tokens that it takes. Default: from its config.")] = None,
    tokenizer: options.Tokenizer = None,
    provider: options.Provider = "cpu",
    threads: options.Threads = None,
    trust_remote_code: options.Trust = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Export a model with labels in and loss out, and check it against PyTorch."""
    from onnxloss.jobs.export import export

    with terminal.working(f"Exporting {model}"):
        folder = export(
            model,
            output,
            precision=precision.value,
            opset=opset,
            position_ids=position_ids,
            logits=logits,
            with_past=with_past,
            int32=int32,
            single_file=single_file,
            for_training=for_training,
            trainable=trainable,
            tokenizer=tokenizer,
            revision=revision,
            trust_remote_code=trust_remote_code,
            context=context,
            provider=provider,
            threads=threads,
        )
    terminal.print_folder(folder, json)
