from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxloss import stages
from onnxloss.cli import options, terminal

_FORM = "The form of model.onnx"


def command(
    model: Annotated[str, Argument(help="A Hub name or a folder, of a transformers model or a LoRA adapter.")],
    output: Annotated[Path | None, Option("--output", "-o", help="The folder to write. Default: MODEL-onnx.")] = None,
    precision: Annotated[
        options.Precision, Option(help="How the weights are stored and multiplied. fp16 suits a GPU, and int8 a CPU.")
    ] = options.Precision.fp32,
    position_ids: Annotated[
        bool, Option("--position-ids", help="Take position_ids as one more input.", rich_help_panel=_FORM)
    ] = False,
    token_type_ids: Annotated[
        bool,
        Option(
            "--token-type-ids", help="Take token_type_ids as one more input, for a masked model.", rich_help_panel=_FORM
        ),
    ] = False,
    logits: Annotated[
        bool, Option("--logits", help="Give the logits as one more output.", rich_help_panel=_FORM)
    ] = False,
    with_past: Annotated[
        bool,
        Option(
            "--with-past",
            help="Take past keys and values, and give the present ones, to score in steps.",
            rich_help_panel=_FORM,
        ),
    ] = False,
    int32: Annotated[
        bool, Option("--int32", help="Take int32 inputs in place of int64.", rich_help_panel=_FORM)
    ] = False,
    single_file: Annotated[
        bool,
        Option(
            "--single-file", help="Store the weights inside model.onnx. They must be under 2 GB.", rich_help_panel=_FORM
        ),
    ] = False,
    no_shift: Annotated[
        bool,
        Option(
            "--no-shift",
            help="Score each label against its own column's logits, so that a step of one token has a loss.",
            rich_help_panel=_FORM,
        ),
    ] = False,
    opset: Annotated[
        int,
        Option(help="The ONNX opset, from 18 to 23. 23 uses the standard Attention operator.", rich_help_panel=_FORM),
    ] = 18,
    for_training: Annotated[
        bool,
        Option("--for-training", help="Also write the files that onnxruntime-training loads.", rich_help_panel=_FORM),
    ] = False,
    trainable: options.Trainable = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    base: options.Base = None,
    task: options.Task = None,
    context: Annotated[
        int | None, Option(help="The most tokens that the model takes at once. Default: what its config says.")
    ] = None,
    src_lang: Annotated[
        str | None, Option(help="For mBART, M2M100 and NLLB, the sources' language, as their tokenizer names it.")
    ] = None,
    tgt_lang: Annotated[str | None, Option(help="For those models, the targets' language.")] = None,
    tokenizer: options.Tokenizer = None,
    provider: options.Provider = "cpu",
    provider_option: options.ProviderOption = None,
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
    allow: options.Allow = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Export a model to ONNX with labels in and loss out, and check it against PyTorch.

    Example: onnxloss export gpt2 --precision int8 -o gpt2-int8
    """
    from onnxloss.jobs.export.exporting import export

    with stages.shown():
        folder = export(
            model,
            output,
            precision=precision.value,
            opset=opset,
            position_ids=position_ids,
            token_type_ids=token_type_ids,
            logits=logits,
            with_past=with_past,
            int32=int32,
            single_file=single_file,
            shift=not no_shift,
            for_training=for_training,
            trainable=trainable,
            tokenizer=tokenizer,
            revision=revision,
            subfolder=subfolder,
            base=base,
            task=task,
            src_lang=src_lang,
            tgt_lang=tgt_lang,
            trust_remote_code=trust_remote_code,
            context=context,
            provider=provider,
            threads=threads,
            provider_options=options.keys_and_values(provider_option),
        )
    terminal.print_folder(folder, json)
