"""Undo WikiText's spacing around punctuation, as lm-eval's task does before it scores."""

import re

_BEFORE = [("s '", "s'")] + [(f" @{mark}@ ", mark) for mark in "-,."]
_BEFORE += [(f" {mark} ", f"{mark} ") for mark in ":;.!?,"]
_PAIRS = ("()", "[]", "{}", '""', "''")
_AFTER = [(" ".join("=" * depth), "=" * depth) for depth in (4, 3, 2)]
_AFTER += [(" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")]


def detokenize(text: str) -> str:
    for old, new in _BEFORE:
        text = text.replace(old, new)
    for pair in _PAIRS:
        left, right = map(re.escape, pair)
        text = re.sub(rf"({left})\s*([^{right}]*?)\s*({right})", r"\1\2\3", text)
    for old, new in _AFTER:
        text = text.replace(old, new)
    return text
