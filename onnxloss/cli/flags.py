"""Make flags of the groups in onnxloss/options, and hold the few arguments that only commands have."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Annotated, Any

from typer import Argument, Option

from onnxloss import notices
from onnxloss.errors import OnnxLossError
from onnxloss.options.group import Flag, Group, Job

FILES_HELP = "Files, folders or patterns to read; - for standard input; or wikitext2 for that test set."
Files = Annotated[list[str] | None, Argument(help=FILES_HELP)]
Model = Annotated[
    str,
    Argument(
        help="An exported folder. A Hub name, a transformers folder, a GGUF file, a LoRA adapter or an ONNX file "
        "works too, and is prepared in the cache on first use."
    ),
]
Text = Annotated[list[str] | None, Option(help="Score this text. Repeat it for several.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else, on standard output.")]


def refuse_no_input(files: list[str] | None, texts: list[str] | None) -> None:
    if not files and not texts:
        raise OnnxLossError("Nothing to score. Give a file, - for standard input, or --text.")


def expanded(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as typer needs it: each parameter that is a `Group` becomes that group's flags."""
    own = inspect.signature(command).parameters
    groups = {name: each.annotation for name, each in own.items() if _is_group(each.annotation)}

    @functools.wraps(command)
    def run(**typed: Any) -> None:
        values: dict[str, Any] = {name: _filled(groups[name], typed) if name in groups else typed[name] for name in own}
        with notices.gathering(values["job"].allow if "job" in groups else None):
            command(**values)

    parameters = []
    for name, parameter in own.items():
        flags = (_as_parameter(*field) for field in _flags_of(groups[name])) if name in groups else [parameter]
        parameters += [flag.replace(kind=Parameter.KEYWORD_ONLY) for flag in flags]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def _is_group(annotation: Any) -> bool:
    return inspect.isclass(annotation) and issubclass(annotation, Group)


def _flags_of(group: type[Group]) -> Iterator[tuple[dataclasses.Field, Flag]]:
    for field in dataclasses.fields(group):
        yield from ((field, flag) for flag in getattr(field.type, "__metadata__", ()))


def _as_parameter(field: dataclasses.Field, flag: Flag) -> Parameter:
    kind = flag.typed | None if flag.typed else typing.get_args(field.type)[0]
    names = flag.names or ([f"--{field.name.replace('_', '-')}"] if kind is bool else [])  # or typer adds a --no-...
    option = Option(*names, help=flag.help, metavar=flag.metavar, rich_help_panel=flag.panel)
    if field.default is dataclasses.MISSING:
        default: Any = Parameter.empty
    else:
        default = field.default if flag.parse is None else False if kind is bool else None
    return Parameter(field.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


def _filled(group: type[Group], typed: dict[str, Any]) -> Group:
    values: dict[str, Any] = {"progress": True} if issubclass(group, Job) else {}
    for field, flag in _flags_of(group):
        if flag.parse is None:
            values[field.name] = typed[field.name]
        elif typed[field.name]:
            values[field.name] = flag.parse(typed[field.name])
    return group(**values)
