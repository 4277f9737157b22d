"""The texts that are being generated, with the keys and values of their tokens so far.

Each step predicts one token for every text. Before it, finished texts leave and waiting ones come in. A prompt is read
in parts, and takes over whatever beginning it shares with a text that is here.

The cache holds at most MOST_BYTES, or one text if that is larger. When the texts outgrow that, some go back to wait,
and are read again later.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss.errors import OutOfMemoryError
from onnxloss.runtime.heads import HiddenStates
from onnxloss.runtime.past import Past, rounded_up
from onnxloss.runtime.question import LOG_PROBS
from onnxloss.runtime.runner import Runner, TargetValues, cut_into_slices
from onnxloss.scoring.batching import shared_length
from onnxloss.scoring.engine import joined
from onnxloss.scoring.generation.text import Text

MOST_BYTES = 2**31
MOST_TEXTS = 64
_ROOM_TO_GROW = 256  # tokens that each text must be able to gain, for another to come in
_SHORTEST_SHARED = 16  # tokens; a shorter beginning is not worth waiting for
_PARTS_IN_A_BATCH = 4  # a prompt is read in parts of this share of --batch-tokens
_MOST_PADDING = 0.25
_SMALLEST_BATCH_TOKENS = 64


@dataclass(frozen=True)
class _Shared:
    """A beginning that one row takes from another."""

    row: int
    length: int


class Cache:
    def __init__(self, runner: Runner, batch_tokens: int, waiting: deque[Text], most_texts: int = MOST_TEXTS) -> None:
        """`runner` is one `with_past`. Texts are taken from the front of `waiting`, and put back there."""
        self.texts: list[Text] = []  # one for each row of the past
        self.most_texts = most_texts
        self._runner, self._batch_tokens, self._waiting = runner, batch_tokens, waiting
        self._past = Past(runner.signature.past)

    @property
    def unfinished(self) -> list[Text]:
        return [text for text in self.texts if not text.is_finished]

    def predict(self) -> TargetValues:
        """The head's `LOG_PROBS` for the token after each of `texts`, which this call may change."""
        self._drop_finished(but_one=bool(self._waiting))  # which may lend its beginning to the next
        if self._waiting and len(self.unfinished) <= self.most_texts // 2:
            self._admit()
        self._drop_finished()
        self._make_room()
        rows = range(len(self.texts))
        (states,) = self._run([(rows, [text.ids[-1:] for text in self.texts])])
        slices = cut_into_slices(np.arange(len(rows)), self._runner.slice_size(LOG_PROBS.reduction))
        return joined([self._runner.run_head(states, targets, LOG_PROBS) for targets in slices])

    def smaller(self) -> "Cache":
        """An empty one to go on with, after memory has run out."""
        texts = self.unfinished
        if len(texts) <= 1 and self._batch_tokens <= _SMALLEST_BATCH_TOKENS:
            raise OutOfMemoryError("Out of memory with one text. Lower max_gen_toks or max_length, or the --precision.")
        self._waiting.extendleft(reversed(texts))
        self._runner.use_less_memory()
        batch_tokens = max(self._batch_tokens // 2, _SMALLEST_BATCH_TOKENS)
        return Cache(self._runner, batch_tokens, self._waiting, most_texts=max(len(texts) // 2, 1))

    def _fits(self, rows: int, length: int) -> bool:
        return rows * rounded_up(length) * self._past.bytes_per_token <= MOST_BYTES

    def _remove(self, row: int) -> Text:
        text, self.texts[row] = self.texts[row], self.texts[-1]
        self.texts.pop()
        self._past.remove(row)
        return text

    def _drop_finished(self, but_one: bool = False) -> None:
        for row in reversed(range(len(self.texts))):
            if self.texts[row].is_finished and not (but_one and len(self.texts) == 1):
                self._remove(row)

    def _make_room(self) -> None:
        """For one more token of each text."""
        if self._longest <= self._past.capacity:
            return
        while len(self.texts) > 1 and not self._fits(len(self.texts), self._longest):
            self._waiting.appendleft(self._remove(len(self.texts) - 1))
        self._past.resize(len(self.texts), rounded_up(self._longest))

    @property
    def _longest(self) -> int:
        return max(len(text.ids) for text in self.unfinished)

    def _admit(self) -> None:
        """As many as fit. Afterwards the past of each lacks only its last token."""
        # If only a finished text is here, the first new one takes over its row, with the beginning that they share.
        finished, self.texts = (None, self.texts) if self.unfinished or not self.texts else (self.texts[0], [])
        first_new = len(self.texts)
        while self._waiting and self._has_room_for(self._waiting[0]):
            self.texts.append(self._waiting.popleft())
        if finished is not None:
            self._past.lengths[0] = shared_length(np.array(finished.ids[:-1]), np.array(self.texts[0].ids[:-1]))
        if len(self.texts) > first_new:
            self._past.resize(len(self.texts), rounded_up(self._longest))
            self._read_prompts(first_new)

    def _has_room_for(self, new: Text) -> bool:
        length = max(len(text.ids) + min(text.most_left, _ROOM_TO_GROW) for text in (*self.texts, new))
        return not self.texts or (len(self.texts) < self.most_texts and self._fits(len(self.texts) + 1, length))

    def _read_prompts(self, first_new: int) -> None:
        past, to_hold = self._past, [np.array(text.ids[:-1], np.int64) for text in self.texts]
        sharing = {}
        for row in range(max(first_new, 1), len(self.texts)):
            lengths = [shared_length(earlier, to_hold[row]) for earlier in to_hold[:row]]
            if max(lengths) >= _SHORTEST_SHARED:
                sharing[row] = _Shared(int(np.argmax(lengths)), max(lengths))
        while True:
            for row, shared in list(sharing.items()):
                if past.lengths[shared.row] >= shared.length:
                    past.copy(shared.row, row, sharing.pop(row).length)
            unread = {row: ids[past.lengths[row] :] for row, ids in enumerate(to_hold) if row not in sharing}
            batches = list(self._next_parts({row: ids for row, ids in unread.items() if len(ids)}))
            if not batches:
                return
            at_once = self._runner.batches_at_once
            for start in range(0, len(batches), at_once):
                self._run(batches[start : start + at_once])

    def _next_parts(self, unread: dict[int, np.ndarray]) -> Iterator[tuple[list[int], list[np.ndarray]]]:
        """Batches with the next part of each of these rows, the widest first."""
        scores_of_a_token = self._runner.signature.heads_on_past * self._past.capacity
        most_scores = self._runner.backend.buffer_bytes // np.dtype(np.float32).itemsize
        most_tokens = max(min(self._batch_tokens // _PARTS_IN_A_BATCH, most_scores // max(scores_of_a_token, 1)), 1)
        parts = {row: np.array_split(ids, math.ceil(len(ids) / most_tokens))[0] for row, ids in unread.items()}
        rows: list[int] = []
        for row in sorted(parts, key=lambda row: -len(parts[row])):
            width = len(parts[rows[0]]) if rows else 0
            if (len(rows) + 1) * width > most_tokens or len(parts[row]) < width * (1 - _MOST_PADDING):
                yield rows, [parts[own] for own in rows]
                rows = []
            rows.append(row)
        if rows:
            yield rows, [parts[own] for own in rows]

    def _run(self, wave: Sequence[tuple[Sequence[int], Sequence[Sequence[int] | np.ndarray]]]) -> list[HiddenStates]:
        """Each item is some rows, and the ids that they go on with."""
        batches = [self._past.batch(rows, new_ids) for rows, new_ids in wave]
        all_states = self._runner.run_bodies(batches)
        for (rows, _), batch, states in zip(wave, batches, all_states, strict=True):
            self._past.add(rows, batch, states)
        return all_states
