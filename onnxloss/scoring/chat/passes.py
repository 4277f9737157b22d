"""Which message a chat template is at, as it writes each part of its text.

A template loops over the messages. We add a call to the start of each loop's body, and one after the loop. The calls
write nothing, and note how long the text is by then.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from jinja2 import nodes

RECORDER = "onnxloss_recorder"  # the template's variable that holds it
# The text of these is held back, and may be changed before it is written.
_BUFFERED = (nodes.Macro, nodes.CallBlock, nodes.AssignBlock, nodes.FilterBlock)


@dataclass(frozen=True)
class Pass:
    """One time through a loop, for one message."""

    message: dict[str, Any]  # one that the template was given, or one that it has made
    start: int
    stop: int


class Recorder:
    def __init__(self) -> None:
        self.length = 0  # of the text so far, which the caller keeps up to date
        self.passes: list[Pass] = []  # those that wrote something. One inside another comes first.
        self._open: dict[int, Pass] = {}  # by the depth of the loop

    def begin(self, depth: int, item: Any, indexed: Any) -> None:
        """A loop goes through the messages themselves, or through indices of the list `indexed`."""
        self.end(depth)
        if isinstance(item, int) and isinstance(indexed, list) and 0 <= item < len(indexed):
            item = indexed[item]
        if isinstance(item, dict) and "role" in item:
            self._open[depth] = Pass(item, self.length, self.length)

    def end(self, depth: int) -> None:
        ended = self._open.pop(depth, None)
        if ended and ended.start < self.length:
            self.passes.append(dataclasses.replace(ended, stop=self.length))


def add_calls(node: nodes.Node, depth: int = 0) -> None:
    """To each loop in this part of a parsed template that writes something."""
    for name, children in node.iter_fields(only=("body", "elif_", "else_")):
        with_calls = []
        for child in children:
            with_calls.append(child)
            if isinstance(child, nodes.For) and isinstance(child.target, nodes.Name) and child.find(nodes.Output):
                add_calls(child, depth + 1)
                item = nodes.Name(child.target.name, "load")
                child.body.insert(0, _call("begin", depth, item, _list_indexed_by(item, child)))
                with_calls.append(_call("end", depth))
            elif not isinstance(child, _BUFFERED):
                add_calls(child, depth)
        setattr(node, name, with_calls)


def _list_indexed_by(item: nodes.Name, loop: nodes.For) -> nodes.Expr:
    """`messages`, if the loop is over `i` and has `messages[i]`."""
    lists = (found.node for found in loop.find_all(nodes.Getitem) if found.arg == item)
    return next((found for found in lists if isinstance(found, nodes.Name)), nodes.Const(None))


def _call(method: str, depth: int, *arguments: nodes.Expr) -> nodes.Node:
    function = nodes.Getattr(nodes.Name(RECORDER, "load"), method, "load")
    return nodes.ExprStmt(nodes.Call(function, [nodes.Const(depth), *arguments], [], None, None)).set_lineno(1)
