"""What training reads, a step's worth at a time: blocks of text, conversations, labelled rows, or batches."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import IGNORE
from onnxloss.notices import tell
from onnxloss.options.scoring import ScoreOptions
from onnxloss.options.training import TrainSettings
from onnxloss.scoring import tasks
from onnxloss.scoring.chat import chat_tokens
from onnxloss.scoring.chat.conversations import NO_TURNS, Conversation
from onnxloss.scoring.perplexity.windows import Windowing
from onnxloss.scoring.rows.examples import Example
from onnxloss.scoring.tensors import Tensors
from onnxloss.scoring.text import row_notices
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import ModelFacts

_Block = dict[str, np.ndarray]  # one example's `input_ids`, and its `labels` if they are not all of those

_MOST_HELD_OUT_BLOCKS = 64


class StepBatches:
    """Hands out each step's batches. Those with no target are skipped, and counted."""

    def __init__(self, batches: Iterable[Any], facts: ModelFacts, batches_per_step: int, repeat: bool) -> None:
        """With `repeat`, a collection is passed over again and again. An iterator has only one pass."""
        self.skipped_count = 0
        self.task = tasks.named(facts.task)
        self._facts = facts
        self._batches_per_step = batches_per_step
        self._digest = hashlib.sha256()
        self._usable = self._usable_batches(batches, repeat and not isinstance(batches, Iterator))

    @property
    def digest(self) -> str:
        """Of all that was handed out so far. A resumed run compares it with its checkpoint's."""
        return self._digest.hexdigest()

    def next_step(self) -> list[Tensors]:
        """Empty once the batches have run out."""
        step = list(itertools.islice(self._usable, self._batches_per_step))
        for batch in step:
            self._digest.update(b"".join(own.tobytes() for own in batch.for_training()))
        return step

    def _usable_batches(self, batches: Iterable[Any], repeat: bool) -> Iterator[Tensors]:
        while True:
            found_any = False
            for number, given in enumerate(batches, start=1):
                batch = _read_batch(given, number, self._facts)
                if batch.counted.any():
                    found_any = True
                    yield batch
                else:
                    self.skipped_count += 1
            if not repeat or not found_any:
                return


@dataclass(frozen=True)
class TrainingData:
    batches: StepBatches
    held_out: list[Tensors]
    step_count: int | None  # None for an iterator of batches, which is trained on until it ends


def from_batches(batches: Iterable[Any], facts: ModelFacts, settings: TrainSettings) -> TrainingData:
    step_count = settings.steps
    if step_count is None and isinstance(batches, Sized):  # one pass, whose length the schedule must know
        rehearsal = StepBatches(batches, facts, settings.accumulate, repeat=False)
        step_count = sum(1 for _ in iter(rehearsal.next_step, [])) or None
    repeat = settings.steps is not None
    return TrainingData(StepBatches(batches, facts, settings.accumulate, repeat), [], step_count)


def from_texts(texts: Iterable[str], tokenizer: Tokenizer, facts: ModelFacts, settings: TrainSettings) -> TrainingData:
    """The texts are joined by EOS and cut into blocks. The last blocks are held out."""
    assert settings.block is not None
    separator = np.array([] if facts.eos_token_id is None else [facts.eos_token_id], np.int32)
    ids = np.concatenate([part for text in texts if text for part in (tokenizer.encode(text).ids, separator)])
    # A last block of one token would have no target.
    blocks = [ids[start : start + settings.block] for start in range(0, len(ids) - 1, settings.block)]
    if not blocks:
        raise OnnxLossError("The corpus is a single token, so there is nothing to learn. Give more text.")
    return _from_blocks([{"input_ids": block} for block in blocks], facts, settings)


def from_conversations(
    conversations: Iterable[Conversation], tokenizer: Tokenizer, facts: ModelFacts, settings: TrainSettings
) -> TrainingData:
    """Each is a block, with labels on the tokens that `score --chat` scores. A longer one is cut as that cuts it."""
    assert settings.block is not None
    windowing = Windowing(settings.block, stride=max(settings.block // 2, 1))
    blocks, cut_count, unused_count = [], 0, 0
    for conversation in conversations:
        chat = chat_tokens.encode(tokenizer, conversation, settings.counted_turns)
        requests = list(chat.requests(windowing, tokenizer.added_bos_id))
        cut_count += any(request.start for request in requests)
        unused_count += not requests
        for request in requests:
            labels = np.full(len(request.ids), IGNORE)
            labels[request.positions + 1] = request.targets
            blocks.append({"input_ids": request.ids, "labels": labels})
    if not blocks:
        raise OnnxLossError(f"There is nothing to learn: {NO_TURNS}")
    if cut_count:
        message = f"{cut_count:,} conversation(s) have more than {settings.block:,} tokens, which is the --block."
        tell(row_notices.CUT_CONTEXT, f"{message} Their ends are learnt without their beginnings.")
    if unused_count:
        tell(row_notices.NO_TURN, f"{unused_count:,} conversation(s) have no turn to learn from, and are left out.")
    return _from_blocks(blocks, facts, settings)


def from_examples(
    examples: Iterable[Example], tokenizer: Tokenizer, facts: ModelFacts, settings: TrainSettings
) -> TrainingData:
    """Each is a block, cut as `score` cuts it. They are shuffled first, since a data set may be sorted by label."""
    task, blocks, row_counts, unused_count = tasks.named(facts.task), [], row_notices.RowCounts(), 0
    assert task.as_training_rows is not None
    for text in task.prepare(tokenizer, [(None, own) for own in examples], ScoreOptions(window=settings.block)):
        rows = task.as_training_rows(text)
        blocks += rows
        unused_count += not rows
        row_counts.add(text.other_notices + row_notices.counted(row_notices.CUT_CONTEXT, text.cut_tokens))
    if not blocks:
        raise OnnxLossError("There is nothing to learn: no row has both a text and a label. Check --label-field.")
    row_counts.tell("row")
    if unused_count:
        tell("skipped-rows", f"{unused_count:,} row(s) have no label or no text, and are left out.")
    order = np.random.default_rng(settings.seed).permutation(len(blocks))
    return _from_blocks([blocks[index] for index in order], facts, settings)


def _from_blocks(blocks: list[_Block], facts: ModelFacts, settings: TrainSettings) -> TrainingData:
    held_out_count = min(math.ceil(len(blocks) * settings.held_out), len(blocks) - 1, _MOST_HELD_OUT_BLOCKS)
    training_count = len(blocks) - held_out_count
    shuffled = _shuffled_batches(blocks[:training_count], settings.batch_size, settings.seed)
    steps_in_one_pass = math.ceil(training_count / settings.batch_size / settings.accumulate)
    return TrainingData(
        batches=StepBatches(shuffled, facts, settings.accumulate, repeat=False),
        held_out=[_read_batch(_as_batch([block]), 1, facts) for block in blocks[training_count:]],
        step_count=settings.steps or steps_in_one_pass,
    )


def _shuffled_batches(blocks: list[_Block], batch_size: int, seed: int) -> Iterator[dict[str, Any]]:
    """Without end, in another order for each pass."""
    for epoch in itertools.count():
        order = np.random.default_rng([seed, epoch]).permutation(len(blocks))
        for start in range(0, len(order), batch_size):
            yield _as_batch([blocks[index] for index in order[start : start + batch_size]])


def _as_batch(blocks: list[_Block]) -> dict[str, Any]:
    return {name: [block[name] for block in blocks] for name in blocks[0]}


def _read_batch(given: Any, number: int, facts: ModelFacts) -> Tensors:
    if not isinstance(given, Mapping):
        raise OnnxLossError(f"Batch {number} is a {type(given).__name__}. Give texts, or dicts with input_ids.")
    task = tasks.named(facts.task)
    batch = task.read_tensors({name: given[name] for name in task.batch_keys if name in given}, facts)
    usual_position_ids = batch.mask.cumsum(axis=1) - 1
    if batch.position_ids is not None and (batch.position_ids != usual_position_ids)[batch.is_real].any():
        raise OnnxLossError(f"Batch {number} has its own position_ids, which training cannot honour. Leave them out.")
    return batch
