"""The inputs on which a graph is compared with PyTorch. docs/parity.md says what each kind catches."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import IGNORE
from onnxloss.scoring import tasks
from onnxloss.scoring.request import check_ids
from onnxloss.scoring.tasks.task import SHARED_PREFIXES, Case
from onnxloss.scoring.tensors import Tensors
from onnxloss.store.manifest import ModelFacts

DEFAULT_MAX_LENGTH = 2048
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
_SELF_CHECK_MAX_LENGTH = 600
_SHORT_THRESHOLD = 100  # tokens; around a threshold this low, several rows cost little
_PAST_KEY_BUDGET = 64  # tokens
_NO_LIMIT = 2**62

Encode = Callable[[str], Sequence[int]]


def for_self_check(facts: ModelFacts, doubtful_lengths: Sequence[int] = ()) -> list[Case]:
    """The short set that every export must pass. exporters/trace/guards.py finds the `doubtful_lengths`."""
    make = _CaseMaker(facts)
    # A branch may change only the positions past its threshold, and a row's last position is not scored.
    well_past = [length + max(length // 4, 8) for length in doubtful_lengths]
    cases = [
        *(make.one_row(length) for length in (1, 2, 7, 133)),
        make.random_batch("padding on both sides", lengths=(17, 8, 12, 1), left_padded=[1]),
        make.ignored_labels(),
        make.shared_prefixes(),
        *make.past_thresholds(_SELF_CHECK_MAX_LENGTH),
        *make.past_key_budget(),
        *(make.one_row(length, ", off the traced path") for length in (*doubtful_lengths, *well_past)),
        make.random_batch("aligned widths", lengths=(32, 24)),  # at which a device takes other kernels
    ]
    return tasks.named(facts.task).recast(cases, facts)


def for_check(
    facts: ModelFacts, encode: Encode | None, user_texts: Sequence[str], max_length: int
) -> tuple[list[Case], list[str]]:
    """The full set of `onnxloss check`, and notes on what it leaves out."""
    make = _CaseMaker(facts)
    max_length = min(max_length, make.length_limit)
    cases = [
        *(make.one_row(length) for length in (1, 2, 7)),
        make.random_batch("batch of 4", lengths=(13, 13, 13, 13)),
        make.random_batch("right padding", lengths=(21, 3, 12)),
        make.random_batch("left padding", lengths=(21, 16, 2), left_padded=[0, 1, 2]),
        make.ignored_labels(),
        make.shared_prefixes(),
        *make.past_thresholds(max_length),
        *make.past_key_budget(),
        make.one_row(max_length, ", the full context" if max_length == facts.context_length else ", capped"),
    ]
    notes = _notes_on_cap(facts, max_length)
    if encode is None:
        notes.append("There is no tokenizer, so no real text was checked.")
    else:
        cases += make.built_in_text(encode, max_length)
        cases += make.user_text(encode, user_texts, max_length)
    return tasks.named(facts.task).recast(cases, facts), notes


def of_one_text(ids: np.ndarray, facts: ModelFacts) -> Tensors:
    """A batch of one row that is typical of this task's work."""
    case = Case("text", Tensors(ids[None], np.ones_like(ids)[None], ids[None]), natural=True)
    return tasks.named(facts.task).recast([case], facts)[0].tensors


def _thresholds(facts: ModelFacts) -> dict[str, int]:
    """The lengths past which this model computes differently."""
    lengths = {"attention window": facts.attention_window, "rotary switch": facts.length_switch}
    return {name: length for name, length in lengths.items() if length}


def _notes_on_cap(facts: ModelFacts, max_length: int) -> list[str]:
    notes = []
    if max_length != facts.context_length:
        limit = f"a context length of {facts.context_length:,}" if facts.context_length else "no length limit"
        notes.append(f"The model has {limit}; lengths are capped at {max_length:,} (--max-length).")
    for name, threshold in _thresholds(facts).items():
        if max_length <= threshold < (facts.context_length or _NO_LIMIT):
            notes.append(f"The {name} of {threshold:,} lies past that cap, and was not crossed.")
    return notes


class _CaseMaker:
    """Draws the random ids of one set of cases. No row is longer than the context length."""

    def __init__(self, facts: ModelFacts) -> None:
        self.facts = facts
        self.length_limit = facts.context_length or _NO_LIMIT
        self._random = np.random.default_rng(0)

    def random_ids(self, length: int) -> np.ndarray:
        return self._random.integers(0, self.facts.input_vocab_size, min(length, self.length_limit))

    def batch(
        self,
        name: str,
        rows: Sequence[np.ndarray | Sequence[int]],
        left_padded: Sequence[int] = (),
        natural: bool = False,
    ) -> Case:
        """Rows are padded on the right, but for those whose index is in `left_padded`.

        The padding holds random ids and labels, so a graph that ignores the mask gives another loss.
        """
        width = max(map(len, rows))
        ids = self._random.integers(0, self.facts.input_vocab_size, (len(rows), width))
        mask = np.zeros_like(ids)
        for index, row in enumerate(rows):
            check_ids(np.asarray(row), self.facts.input_vocab_size)
            columns = slice(width - len(row), None) if index in left_padded else slice(len(row))
            ids[index, columns] = row
            mask[index, columns] = 1
        return Case(name, Tensors(ids, mask, labels=ids.copy()), natural)

    def random_batch(self, name: str, lengths: Sequence[int], left_padded: Sequence[int] = ()) -> Case:
        return self.batch(name, [self.random_ids(length) for length in lengths], left_padded)

    def one_row(self, length: int, remark: str = "") -> Case:
        return self.random_batch(f"length {min(length, self.length_limit)}{remark}", [length])

    def ignored_labels(self) -> Case:
        case = self.random_batch("ignored labels", lengths=(9, 9))
        labels = case.tensors.labels
        labels[0, ::3] = IGNORE
        labels[1] = IGNORE
        labels[0, -1] = self.facts.vocab_size - 1  # not the id that was fed, and in the head's last tile
        return case

    def shared_prefixes(self) -> Case:
        """Two rows that share a whole stem, one that shares part of it, the stem alone, and an unrelated row."""
        stem = self.random_ids(min(9, self.length_limit // 2))
        branches = []
        for shared_length, own_length in ((9, 4), (9, 3), (4, 6)):
            branch = np.concatenate([stem[:shared_length], self.random_ids(own_length)])
            branches.append(branch[: self.length_limit])
        return self.batch(SHARED_PREFIXES, [*branches, stem, self.random_ids(6)])

    def past_thresholds(self, max_length: int) -> list[Case]:
        """For each threshold, a batch with rows on both sides of it."""
        cases = []
        for name, threshold in _thresholds(self.facts).items():
            if threshold >= min(max_length, self.length_limit):
                continue
            is_short = threshold < _SHORT_THRESHOLD
            lengths = (threshold + 5, threshold + 1, threshold) if is_short else (threshold + 5, 3)
            cases.append(self.random_batch(f"past the {name}", lengths, left_padded=[1]))
        return cases

    def past_key_budget(self) -> list[Case]:
        """Whatever the cap on lengths, since below its budget an indexer has no effect, and would go unchecked."""
        budget = self.facts.key_budget
        if budget is None or budget >= self.length_limit:
            return []
        return [self.random_batch("past the indexer's budget", [budget + _PAST_KEY_BUDGET])]

    def built_in_text(self, encode: Encode, max_length: int) -> list[Case]:
        rows = [ids[:max_length] for ids in map(encode, PROSE) if len(ids)]
        return [
            self.batch("real text", rows[:1], natural=True),
            self.batch("real text, batched", rows[1:], left_padded=[1], natural=True),
        ]

    def user_text(self, encode: Encode, texts: Sequence[str], max_length: int) -> list[Case]:
        """A long text is cut into rows that overlap by one token, so that every token is a target."""
        cases = []
        for number, text in enumerate(texts, start=1):
            ids = encode(text)
            for start in range(0, len(ids) - 1, max_length - 1):
                name = f"your text {number}, from token {start}" if start else f"your text {number}"
                cases.append(self.batch(name, [ids[start : start + max_length]], natural=True))
        if texts and not cases:
            raise OnnxLossError("Nothing to check in your text: each is empty or a single token. Give more, or none.")
        return cases
