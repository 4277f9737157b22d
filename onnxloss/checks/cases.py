"""The inputs on which a graph is compared with PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.graph.names import IGNORE
from onnxloss.scoring.engine import check_ids
from onnxloss.scoring.tensors import Tensors
from onnxloss.store.manifest import ModelFacts

LONGEST = 2048
PROSE = (
    "The ferry left the harbour a little after six, when the fog had lifted enough to show the far shore. Most "
    "of the passengers stayed below, drinking coffee and reading the news, but two children stood at the rail "
    "and counted gulls. By noon the wind had turned, and the captain decided to take the longer way around the "
    "island.",
    "To bake the bread, mix 500 g of flour with 10 g of salt and 350 ml of warm water. Leave it overnight. "
    "Is it ready? Press it: if the dent fills slowly, it is.",
    "def mean(values):\n    return sum(values) / len(values)\n\nprint(mean([1, 2, 3]))  # 2.0",
    "Zoë's café in São Paulo charges €4,50 — 東京 is dearer 🙂.",
)
SHARED_PREFIXES = "shared prefixes"

Encode = Callable[[str], Sequence[int]]


@dataclass(frozen=True)
class Case:
    name: str
    tensors: Tensors
    natural: bool = False  # real text


class _Maker:
    def __init__(self, facts: ModelFacts, seed: int = 0) -> None:
        self.facts = facts
        self.limit = facts.context or 2**62
        self._random = np.random.default_rng(seed)

    def ids(self, length: int) -> np.ndarray:
        return self._random.integers(0, self.facts.input_size, min(length, self.limit))

    def case(
        self, name: str, rows: Sequence[np.ndarray | Sequence[int]], left: Sequence[int] = (), natural: bool = False
    ) -> Case:
        """`left` numbers the rows that are padded on the left. Padding holds ids and labels that would count."""
        width = max(map(len, rows))
        ids = self._random.integers(0, self.facts.input_size, (len(rows), width))
        mask = np.zeros_like(ids)
        for number, row in enumerate(rows):
            where = slice(width - len(row), None) if number in left else slice(len(row))
            check_ids(np.asarray(row), self.facts)
            ids[number, where], mask[number, where] = row, 1
        return Case(name, Tensors(ids, mask, ids.copy()), natural)

    def length(self, length: int, note: str = "") -> Case:
        return self.case(f"length {min(length, self.limit)}{note}", [self.ids(length)])

    def ignored_labels(self) -> Case:
        case = self.case("ignored labels", [self.ids(9), self.ids(9)])
        labels = case.tensors.labels
        labels[0, ::3] = labels[1] = IGNORE
        labels[0, -1] = self.facts.vocab_size - 1  # not the id that was fed, and in the last tile
        return case

    def shared_prefixes(self) -> Case:
        stem = self.ids(min(9, self.limit // 2))
        rows = [np.concatenate([stem[:kept], self.ids(n)])[: self.limit] for kept, n in ((9, 4), (9, 3), (4, 6))]
        return self.case(SHARED_PREFIXES, [*rows, stem, self.ids(6)])

    def past_limits(self, longest: int) -> list[Case]:
        """A row on each side of every length at which the model changes its ways."""
        limits = {"attention window": self.facts.attention_window, "rotary switch": self.facts.length_switch}
        cases = []
        for what, size in limits.items():
            if size and size < min(longest, self.limit):
                lengths = (size + 5, size + 1, size) if size < 100 else (size + 5, 3)
                cases.append(self.case(f"past the {what}", [self.ids(n) for n in lengths], left=[1]))
        return cases


def quick(facts: ModelFacts, doubtful_lengths: Sequence[int] = (), seed: int = 0) -> list[Case]:
    """What every export checks."""
    make = _Maker(facts, seed)
    return [
        *(make.length(length) for length in (1, 2, 7, 133)),
        make.case("padding on both sides", [make.ids(n) for n in (17, 8, 12, 1)], left=[1]),
        make.ignored_labels(),
        make.shared_prefixes(),
        *make.past_limits(longest=600),
        *(make.length(length, ", off the traced path") for length in doubtful_lengths),
    ]


def full(facts: ModelFacts, encode: Encode | None, texts: Sequence[str], longest: int) -> tuple[list[Case], list[str]]:
    """What `onnxloss check` checks, and notes on what it leaves out."""
    make = _Maker(facts)
    longest = min(longest, make.limit)
    cases = [
        *(make.length(length) for length in (1, 2, 7)),
        make.case("batch of 4", [make.ids(13) for _ in range(4)]),
        make.case("right padding", [make.ids(n) for n in (21, 3, 12)]),
        make.case("left padding", [make.ids(n) for n in (21, 16, 2)], left=[0, 1, 2]),
        make.ignored_labels(),
        make.shared_prefixes(),
        *make.past_limits(longest),
        make.length(longest, ", the full context" if longest == facts.context else ", capped"),
    ]
    notes = []
    if longest != facts.context:
        context = f"a context of {facts.context:,}" if facts.context else "no limit on its context"
        notes.append(f"The model has {context}; lengths are capped at {longest:,} (--max-length).")
    for what, size in (("attention window", facts.attention_window), ("rotary switch", facts.length_switch)):
        if size and longest <= size < make.limit:
            notes.append(f"The {what} of {size:,} lies past that cap, and was not crossed.")
    if encode is None:
        return cases, [*notes, "There is no tokenizer, so no real text was checked."]
    own = [ids[:longest] for text in PROSE if len(ids := encode(text))]
    cases += [make.case("real text", own[:1], natural=True), make.case("real text, batched", own[1:], [1], True)]
    theirs = []
    for number, text in enumerate(texts, start=1):
        ids = encode(text)
        for start in range(0, len(ids) - 1, longest - 1):
            name = f"your text {number}" + (f", from token {start}" if start else "")
            theirs.append(make.case(name, [ids[start : start + longest]], natural=True))
    if texts and not theirs:
        raise OnnxLossError("Nothing to check in your text: each is empty or a single token. Give more, or none.")
    return cases + theirs, notes
