"""JSON that any parser reads, and that no terminal obeys."""

import base64
import dataclasses
import json
import math
import re
from typing import Any

_UNESCAPED_CONTROL = re.compile("[\x7f-\x9f\u2028\u2029]")  # JSON allows these; terminals and splitlines act on them


def dumps(value: Any, ascii_only: bool = False) -> str:
    """JSON has neither infinity nor NaN, so they become null."""
    try:
        text = json.dumps(value, ensure_ascii=ascii_only, allow_nan=False, default=_to_json_type)
    except ValueError:
        text = json.dumps(_with_nulls(value), ensure_ascii=ascii_only, allow_nan=False, default=_to_json_type)
    return without_controls(text)


def without_controls(json_text: str) -> str:
    return _UNESCAPED_CONTROL.sub(lambda control: f"\\u{ord(control[0]):04x}", json_text)


def encode(value: Any) -> bytes:
    """In UTF-8, which cannot hold half of a surrogate pair. The replacement for one is also JSON's escape."""
    return dumps(value).encode(errors="backslashreplace")


def encode_array(array: Any) -> bytes:
    """Of NumPy's numbers, each with no more digits than its type has."""
    import orjson

    return orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY)


def _to_json_type(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return vars(value)
    return value.tolist() if hasattr(value, "tolist") else to_text(value)  # a DataFrame's cells may be NumPy's


def to_text(value: Any) -> str:
    """For the types that JSON lacks, such as bytes, dates and decimals."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _with_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_nulls(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
