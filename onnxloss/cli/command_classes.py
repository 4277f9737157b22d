"""Where the commands parse their flags, or show their help, in another way than typer's."""

from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from onnxloss.cli import harness_spellings, repeated_flags


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if self.name == "eval":
            args = harness_spellings.one_setting_for_each_flag(harness_spellings.without_truth_values(args))
        repeated_flags.notice(self, ctx, args)
        return super().parse_args(ctx, args)

    def get_params(self, ctx: Any) -> list[Any]:
        return [_as_it_is_typed(parameter) for parameter in super().get_params(ctx)]


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return [_as_it_is_typed(parameter) for parameter in super().get_params(ctx)]


def _as_it_is_typed(parameter: Any) -> Any:
    """typer shows Python's types: <bool> after a switch, and <list[str]> after a flag that can be repeated."""
    if isinstance(parameter, TyperOption) and parameter.metavar is None:
        if parameter.is_flag:
            parameter.metavar = ""
        elif parameter.multiple:
            parameter.metavar = "<str>"
    return parameter
