"""Arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Precision(StrEnum):
    fp32 = "fp32"
    fp16 = "fp16"
    int8 = "int8"


class Unit(StrEnum):
    line = "line"
    file = "file"


FILES = "Files, folders or patterns; - for standard input; or wikitext2."
_RUNNING, _READING = "Running", "Reading"

Model = Annotated[
    str, Argument(help="An exported folder; or a Hub name, transformers folder or ONNX file, prepared in a cache once.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show other libraries' messages, and tracebacks.")]
Html = Annotated[Path | None, Option(help="Also write a page with the text shaded by surprisal.")]
Window = Annotated[int | None, Option(help="Tokens in a window. Default: the model's context, up to 2,048.")]
Stride = Annotated[int | None, Option(help="Tokens between the starts of windows. Default: half the window.")]
MaxWindows = Annotated[int | None, Option(help="Stop after this many windows.")]

Provider = Annotated[str, Option(help="cpu, cuda, or cuda:N for GPU N.", rich_help_panel=_RUNNING)]
Threads = Annotated[int | None, Option(help="CPU threads. Default: one for each core.", rich_help_panel=_RUNNING)]
BatchTokens = Annotated[
    int | None, Option(help="Tokens in a batch. Default: 1,024 on a CPU, 16,384 on a GPU.", rich_help_panel=_RUNNING)
]
Tf32 = Annotated[bool, Option("--tf32", help="Let CUDA round fp32 products to TF32.", rich_help_panel=_RUNNING)]
CachedPrecision = Annotated[
    Precision | None, Option(help="For a model that is not exported yet. Default: fp32.", rich_help_panel=_RUNNING)
]
Tokenizer = Annotated[
    str | None, Option(help="A Hub name, folder or tokenizer.json, in place of the model's.", rich_help_panel=_RUNNING)
]
Trust = Annotated[
    bool, Option("--trust-remote-code", help="Run code from the model's repository.", rich_help_panel=_RUNNING)
]

Field = Annotated[str, Option(help="The field or column that holds the text.", rich_help_panel=_READING)]
UnitOption = Annotated[Unit, Option(help="What a document is in a text file.", rich_help_panel=_READING)]
Format = Annotated[
    str | None,
    Option(help="text, jsonl, json, csv, tsv or parquet. Default: by the file's name.", rich_help_panel=_READING),
]
Encoding = Annotated[str | None, Option(help="For text that is not UTF-8 and has no BOM.", rich_help_panel=_READING)]
SkipBadRows = Annotated[
    bool, Option("--skip-bad-rows", help="Count rows that cannot be read, and go on.", rich_help_panel=_READING)
]
