"""Notice a flag that is given twice with different values. The parser would keep the last without a word.

Scripts override a default by giving its flag again, so that gets a warning. Whoever names two fields wants both
scored, so that is refused.
"""

import copy
import sys
from typing import Any

from typer.core import TyperCommand, TyperOption

_REFUSED = ("field", "context_field", "label_field")
_LISTS = ("choices", "group_by")


def notice(command: TyperCommand, ctx: Any, args: list[str]) -> None:
    single = [option for option in command.params if isinstance(option, TyperOption) and not option.multiple]
    collecting = copy.copy(command)  # the same command, but each flag collects all its values
    collecting.params = [_collecting(option) if option in single else option for option in command.params]
    given, _, _ = collecting.make_parser(ctx).parse_args(list(args))
    for option in single:
        if len(set(given.get(str(option.name), ()))) > 1:
            names = " / ".join([*option.opts, *option.secondary_opts])
            if option.name in _LISTS:
                ctx.fail(f"{names} is given more than once. Give it once, with commas between the fields.")
            if option.name in _REFUSED:
                ctx.fail(f"{names} is given more than once, and takes one field. Run once for each.")
            print(f"Warning: {names} is given more than once. Only the last counts.", file=sys.stderr)


def _collecting(option: Any) -> Any:
    option = copy.copy(option)
    option.multiple = True
    return option
