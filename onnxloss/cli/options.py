"""Arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from onnxloss.errors import OnnxLossError

if TYPE_CHECKING:
    from onnxloss.runtime.providers import RunOptions

FILES_HELP = "Files, folders or patterns to read; - for standard input; or wikitext2 for that test set."
FINDING = "Finding the model"
RUNNING = "Running the model"
READING = "Reading the text"


class Precision(StrEnum):
    fp32 = "fp32"
    fp16 = "fp16"
    int8 = "int8"


class TextUnit(StrEnum):
    line = "line"
    file = "file"


Model = Annotated[
    str,
    Argument(
        help="An exported folder. A Hub name, a transformers folder, a LoRA adapter or an ONNX file works too, and is "
        "prepared in the cache on first use."
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Allow = Annotated[
    list[str] | None,
    Option(metavar="WORD", help="Go on past the refusal that names this word. Repeat it for several."),
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show other libraries' messages, and tracebacks.")]
Html = Annotated[Path | None, Option(help="Also write a web page with charts, and the text shaded by surprisal.")]
Markdown = Annotated[
    Path | None, Option(help="Append the report to this file, such as a CI job's summary, as Markdown.")
]
Window = Annotated[
    int | None,
    Option(
        help="How many tokens the model sees at once. Default: its context length, up to 2,048 "
        "(512 for a masked model, or under the llama.cpp protocol). With a causal model, a conversation or a text "
        "after a context gets the whole length."
    ),
]
Stride = Annotated[
    int | None,
    Option(help="How many tokens the window moves each time, under sliding and hf. Default: half the window."),
]
Masking = Annotated[
    str | None,
    Option(
        metavar="token|word",
        help="For a masked model: mask each token alone (the default), or with the later pieces of its word.",
    ),
]
SourceField = Annotated[
    str | None,
    Option(help="For an encoder-decoder model, the field that holds each row's source.", rich_help_panel=READING),
]
MaxWindows = Annotated[int | None, Option(help="Stop after this many windows, for a quick estimate.")]
WikiText = Annotated[
    bool, Option("--wikitext", help="Undo WikiText's spacing around punctuation before scoring, as lm-eval does.")
]
Trainable = Annotated[
    list[str] | None,
    Option(help="Train only the parameters whose names match, such as '*.mlp.*'. Repeat it for several patterns."),
]

PROVIDERS_HELP = "Where to run: cpu, cuda, cuda:N for GPU N, or another installed provider, such as openvino."
Provider = Annotated[str, Option(help=PROVIDERS_HELP, rich_help_panel=RUNNING)]
ProviderOption = Annotated[
    list[str] | None,
    Option(
        metavar="KEY=VALUE",
        help="An option of ONNX Runtime's for that provider. Repeat it for several.",
        rich_help_panel=RUNNING,
    ),
]
Threads = Annotated[int | None, Option(help="CPU threads to use. Default: one for each core.", rich_help_panel=RUNNING)]
BatchTokens = Annotated[
    int | None,
    Option(
        help="How many tokens make a batch. A CPU runs up to one batch on each thread. Lower it to save memory. "
        "Default: 1,024 on a CPU, 8,192 on CUDA, and 2,048 on other providers.",
        rich_help_panel=RUNNING,
    ),
]
Tf32 = Annotated[
    bool,
    Option("--tf32", help="Let a GPU round fp32 products to TF32: faster, and less exact.", rich_help_panel=RUNNING),
]
CachedPrecision = Annotated[
    Precision | None,
    Option(help="The precision for a model that is not exported yet. Default: fp32.", rich_help_panel=RUNNING),
]
Tokenizer = Annotated[
    str | None,
    Option(
        help="Use this tokenizer in place of the model's own: a Hub name, a folder or a tokenizer.json.",
        rich_help_panel=RUNNING,
    ),
]
Revision = Annotated[
    str | None, Option(help="The branch, tag or commit of a model on the Hub.", rich_help_panel=FINDING)
]
Subfolder = Annotated[
    str | None, Option(help="The folder, inside the one that is named, that holds the model.", rich_help_panel=FINDING)
]
Base = Annotated[
    str | None,
    Option(
        help="For a LoRA adapter, the model to merge it into. Default: the one that it names.", rich_help_panel=FINDING
    ),
]
Task = Annotated[
    str | None,
    Option(
        metavar="causal|masked|seq2seq",
        help="What the model predicts: the next token, masked tokens, or a target from a source. Default: what its "
        "checkpoint says.",
        rich_help_panel=FINDING,
    ),
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Allow code from the model's repository to run.", rich_help_panel=RUNNING)
]

Text = Annotated[list[str] | None, Option(help="Score this text. Repeat it for several.")]
Chat = Annotated[
    bool,
    Option(
        "--chat",
        help="Each row is a conversation. Render it with the model's chat template, and count the assistant's turns.",
        rich_help_panel=READING,
    ),
]
Turns = Annotated[
    str | None,
    Option(
        metavar="assistant|last|all",
        help="With --chat, what counts: the assistant's turns (the default), only its last one, or every token.",
        rich_help_panel=READING,
    ),
]
Field = Annotated[
    str | None,
    Option(
        help="The field or column that holds the text; a.b for a nested one. Default: text (for chats, messages).",
        rich_help_panel=READING,
    ),
]
Unit = Annotated[
    TextUnit | None,
    Option(
        help="In a plain text file, whether each line is a document, or the whole file. Default: line for `score`, "
        "and file otherwise.",
        rich_help_panel=READING,
    ),
]
Format = Annotated[
    str | None,
    Option(
        help="The input's format: text, jsonl, json, csv, tsv, plain-tsv (whose quotes are just text), parquet or "
        "arrow. Default: what its name says.",
        rich_help_panel=READING,
    ),
]
Encoding = Annotated[
    str | None,
    Option(help="The input's encoding, such as cp1252, if it is not UTF-8 and has no BOM.", rich_help_panel=READING),
]
SkipBadRows = Annotated[
    bool,
    Option("--skip-bad-rows", help="Leave out rows that cannot be read, and count them.", rich_help_panel=READING),
]


def refuse_no_input(files: list[str] | None, texts: list[str] | None) -> None:
    if not files and not texts:
        raise OnnxLossError("Nothing to score. Give a file, - for standard input, or --text.")


def run_options(
    provider: str, threads: int | None, batch_tokens: int | None, tf32: bool, provider_options: list[str] | None
) -> "RunOptions":
    from onnxloss.runtime.providers import RunOptions, option_pairs

    return RunOptions(provider, threads, batch_tokens, tf32, option_pairs(keys_and_values(provider_options)))


def keys_and_values(provider_options: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for option in provider_options or []:
        key, equals, value = option.partition("=")
        if not key or not equals:
            raise OnnxLossError(f"--provider-option takes KEY=VALUE, such as device_type=NPU, not {option!r}.")
        if found.setdefault(key, value) != value:
            raise OnnxLossError(f"--provider-option gives {key} two values. Keep one.")
    return found


def split_at_commas(values: list[str]) -> list[str]:
    """For a flag that may be repeated, or given a list with commas."""
    return [item for value in values for item in value.split(",") if item]
