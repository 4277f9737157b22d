"""Notice a flag that is given twice with different values. The parser would keep the last without a word.

Scripts override a default by giving its flag again, so that gets a warning. Whoever names two fields wants both
scored, so that is refused.
"""

import copy
import sys
from typing import Any

from typer.core import TyperCommand, TyperOption

_REFUSED = ("field", "context_field")


class CommandThatNoticesRepeats(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [option for option in self.params if isinstance(option, TyperOption) and not option.multiple]
        collecting = copy.copy(self)  # the same command, but each flag collects all its values
        collecting.params = [_collecting(option) if option in single else option for option in self.params]
        given, _, _ = collecting.make_parser(ctx).parse_args(list(args))
        for option in single:
            if len(set(given.get(str(option.name), ()))) > 1:
                names = " / ".join([*option.opts, *option.secondary_opts])
                if option.name in _REFUSED:
                    ctx.fail(f"{names} is given more than once, and takes one field. Run once for each.")
                print(f"Warning: {names} is given more than once. Only the last counts.", file=sys.stderr)
        return super().parse_args(ctx, args)


def _collecting(option: Any) -> Any:
    option = copy.copy(option)
    option.multiple = True
    return option
