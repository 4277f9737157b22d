"""Undo what tables do to a conversation: they print it into a cell, or pad its objects with nulls."""

import ast
import contextlib
import json
import re
from typing import Any

PRINTED_MESSAGES = re.compile(r"\[\{'(role|content|from|value)': ")
# Outside of quotes, NumPy differs from Python in these: array(..., dtype=object), and no comma between items.
_NUMPY_SYNTAX = re.compile(
    r"""(?P<quoted>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
    r"""|(?P<gap>(?<=['"}])\s+(?=['"{]))|\barray(?=\()|,\s*dtype=\w+"""
)
_PRINTED_OBJECTS = re.compile(r"\[?\{'|\['\{")
_MAY_BE_NULL = ("default", "const")  # in a JSON schema
_HOLD_OBJECTS = ("function", "parameters", "properties")  # in a tool


def parse(cell: str) -> Any:
    """JSON, or a value as pandas and `datasets` print it into a CSV. Raises ValueError if it is neither."""
    try:
        if not _PRINTED_OBJECTS.match(cell):
            return with_objects(json.loads(cell))
        source = _NUMPY_SYNTAX.sub(lambda found: found["quoted"] or ("," if found["gap"] else ""), cell)
        return with_objects(ast.literal_eval(source))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


def with_objects(value: Any) -> Any:
    """pandas reads a list of Arrow's JSON type as a list of texts."""
    if isinstance(value, list) and all(isinstance(item, str) and item.startswith("{") for item in value):
        with contextlib.suppress(ValueError, RecursionError):
            return list(map(json.loads, value))
    return value


def with_parsed_schemas(value: Any) -> Any:
    """The uneven part of a tool, such as its `properties`, is often stored as a text of JSON."""
    if isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(value, dict):
        return {key: with_parsed_schemas(item) if key in _HOLD_OBJECTS else item for key, item in value.items()}
    return list(map(with_parsed_schemas, value)) if isinstance(value, list) else value


def has_padded_messages(messages: list[dict[str, Any]]) -> bool:
    """Whether they have been through a table, which gives even a user's message a null for `tool_calls`.

    Only then is a null among a call's arguments taken as padding.
    """
    return all("tool_calls" in message for message in messages) and any(
        message.get("role") == "user" and message["tool_calls"] is None for message in messages
    )


def has_padded_schema(value: Any) -> bool:
    """Whether it has a null where a JSON schema cannot."""
    if isinstance(value, dict):
        return any(item is None or has_padded_schema(item) for key, item in value.items() if key not in _MAY_BE_NULL)
    return isinstance(value, list) and any(map(has_padded_schema, value))


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
