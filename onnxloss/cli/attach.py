from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxloss import stages
from onnxloss.cli import options, terminal


def command(
    model: Annotated[Path, Argument(help="An ONNX causal language model, or a folder that holds one.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.")],
    tokenizer: options.Tokenizer = None,
    provider: options.Provider = "cpu",
    provider_option: options.ProviderOption = None,
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
    allow: options.Allow = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Give an ONNX model from another exporter a labels input and a loss output. Needs no torch.

    Example: onnxloss attach exported/model.onnx -o with-loss --tokenizer gpt2
    """
    from onnxloss.jobs.export.attach import attach

    with stages.shown():
        stages.begin("Adding the loss, and comparing it with the original's logits")
        folder = attach(
            model,
            output,
            tokenizer=tokenizer,
            provider=provider,
            threads=threads,
            trust_remote_code=trust_remote_code,
            provider_options=options.keys_and_values(provider_option),
        )
    terminal.print_folder(folder, json)
