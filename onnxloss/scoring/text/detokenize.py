"""Undo WikiText's spacing around punctuation, as lm-eval's task does before it scores. The order is the task's."""

import re

_FIRST_REPLACEMENTS = [
    ("s '", "s'"),
    *((f" @{mark}@ ", mark) for mark in "-,."),  # 1 @,@ 000
    *((f" {mark} ", f"{mark} ") for mark in ":;.!?,"),
]
_BRACKETS = ("()", "[]", "{}", '""', "''")  # the spaces just inside them go
_LAST_REPLACEMENTS = [
    ("= = = =", "===="),
    ("= = =", "==="),
    ("= =", "=="),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
]


def detokenize_wikitext(text: str) -> str:
    for old, new in _FIRST_REPLACEMENTS:
        text = text.replace(old, new)
    for brackets in _BRACKETS:
        left, right = map(re.escape, brackets)
        text = re.sub(rf"({left})\s*([^{right}]*?)\s*({right})", r"\1\2\3", text)
    for old, new in _LAST_REPLACEMENTS:
        text = text.replace(old, new)
    return text
