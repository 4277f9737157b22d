"""What a group of options is, and how one becomes a public function's signature. cli/flags.py makes flags of it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Concatenate, ParamSpec, TypeVar

from onnxloss import notices

_Keywords = ParamSpec("_Keywords")
_Group = TypeVar("_Group", bound="Group")
_Owner = TypeVar("_Owner")
_Result = TypeVar("_Result")


@dataclass(frozen=True, repr=False)
class Flag:
    """In a field's `Annotated` type. A field without one is only for Python."""

    help: str
    metavar: str | None = None
    names: tuple[str, ...] = ()  # in place of the field's own, with hyphens
    panel: str | None = None  # its heading in --help
    typed: Any = None  # the type that the command line takes, where Python takes others too
    parse: Callable[[Any], Any] | None = None  # from what was typed, if anything was, to the field's value


def at_commas(values: str | Sequence[str] | None) -> tuple[str, ...]:
    """For a flag that may be repeated, or given a list with commas."""
    listed = [values] if isinstance(values, str) else values or ()
    return tuple(item for value in listed for item in value.split(",") if item)


@dataclass(frozen=True, kw_only=True)
class Group:
    """A job inherits from each group that it takes. So a group's `__post_init__` must call its parent's."""

    def __post_init__(self) -> None:
        """Each option becomes a plain value of our own, which can be read twice and stored."""
        for name in (field.name for field in dataclasses.fields(self) if hasattr(field.type, "__metadata__")):
            value = getattr(self, name)
            if isinstance(value, Iterator | Mapping):
                object.__setattr__(self, name, dict(value) if isinstance(value, Mapping) else tuple(value))
            elif getattr(value, "shape", None) == ():  # one of NumPy's numbers
                object.__setattr__(self, name, value.item())

    def part(self, group: type[_Group], **changes: Any) -> _Group:
        """A `group` with the values that it has in common with this one."""
        names = {field.name for field in dataclasses.fields(group)} & vars(self).keys()
        return group(**{name: getattr(self, name) for name in names} | changes)


def given(values: Any, *only: str) -> dict[str, Any]:
    """A dataclass's fields that are not at their defaults. A record of these stays the same when a field is added."""
    fields = [field for field in dataclasses.fields(values) if not only or field.name in only]
    return {field.name: getattr(values, field.name) for field in fields if getattr(values, field.name) != field.default}


@dataclass(frozen=True, kw_only=True)
class Permissions(Group):
    allow: Annotated[
        notices.Words,
        Flag(
            "Go on past the refusal that names this word. Repeat it for several.",
            "WORD",
            typed=list[str],
            parse=at_commas,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class Job(Permissions):
    progress: bool = False  # the commands always show it


def keywords_of(call: Callable[_Keywords, Any]) -> Callable[[Callable[..., _Result]], Callable[_Keywords, _Result]]:
    """For a function of one `call`, which is a dataclass of `Permissions`. Users see that dataclass's parameters."""

    def decorate(function: Callable[..., _Result]) -> Callable[_Keywords, _Result]:
        @functools.wraps(function)
        def public(*arguments: _Keywords.args, **keywords: _Keywords.kwargs) -> _Result:
            own = call(*arguments, **keywords)
            with notices.gathering(own.allow):
                return function(own)

        return _signed(public, call)

    return decorate


def method_keywords_of(
    call: Callable[_Keywords, Any],
) -> Callable[[Callable[[_Owner, Any], _Result]], Callable[Concatenate[_Owner, _Keywords], _Result]]:
    """The same for a method."""

    def decorate(method: Callable[[_Owner, Any], _Result]) -> Callable[Concatenate[_Owner, _Keywords], _Result]:
        @functools.wraps(method)
        def public(self: _Owner, /, *arguments: _Keywords.args, **keywords: _Keywords.kwargs) -> _Result:
            return method(self, call(*arguments, **keywords))

        return _signed(public, call, inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY))

    return decorate


def _signed(function: Any, call: Any, *first: inspect.Parameter) -> Any:
    """For `help`, notebooks, and the error about an unknown keyword. An editor reads the types above."""
    call.__init__.__qualname__ = function.__qualname__
    parameters = [*first, *inspect.signature(call).parameters.values()]
    function.__signature__ = inspect.signature(function).replace(parameters=parameters)
    return function
