"""Run batches: the body once for each, then the head on one slice of its targets at a time.

A CPU runs several batches at once, and then several slices, one on each thread. Many of a model's small operators
would otherwise leave all threads but one idle. The batches and slices, and so the results, stay the same.
"""

import ctypes
import dataclasses
import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import ONE_TEXT_A_ROW, QUERY_BLOCKS, BodySignature, Reduction
from onnxloss.options.models import MappedWeights, RunOptions
from onnxloss.runtime import backends, blocks, heads, installation, kernel_library, lowered
from onnxloss.runtime.backends.backend import Backend
from onnxloss.runtime.batch import AnyBatch, Batch
from onnxloss.runtime.embedding_reader import EmbeddingReader
from onnxloss.runtime.heads import Head, HiddenStates, TargetValues
from onnxloss.runtime.question import Question
from onnxloss.runtime.session import Session
from onnxloss.store import identity
from onnxloss.store.manifest import MANIFEST_FILE, WEIGHTS_FILE, Manifest, read_manifest

_MOST_SLICE_HALVINGS = 3


@dataclass(frozen=True)
class Sessions:
    """An opened model. Between them, the two sessions hold each weight once."""

    body: Session
    head: Session
    signature: BodySignature
    embeddings: EmbeddingReader | None
    other_heads: dict[Reduction, Session] = dataclasses.field(default_factory=dict)  # where each reduction has one


class Runner:
    """Safe to share between threads. The weights load when they are first needed."""

    def __init__(self, folder: Path, manifest: Manifest, options: RunOptions, tuned_for: Backend | None = None):
        """`tuned_for` has other graphs and sizes than the provider's own: plainer ones, or a GPU's for a CPU to try."""
        self.folder, self.manifest, self.options = folder, manifest, options
        self._running_on = backends.of(options)
        self._running_on.refuse_model(manifest)
        self.backend = tuned_for or self._running_on
        self._lock = threading.Lock()
        self._sessions: Sessions | None = None
        self._twin: Runner | None = None  # see `with_past`
        self._was_forked_from_device = False
        self._slice_halvings = 0
        self.identity = identity.of_model(folder, manifest)
        self.loaded_stamp = identity.of_files(folder)
        self._lowered = lowered.lower(folder, manifest, self.backend.lowering)  # refuses a damaged folder at once
        # Somebody else's graph may hold a window of logits for each batch, and mapped weights mean scarce memory.
        runs_alone = manifest.source.attached or isinstance(options, MappedWeights) or installation.is_old()
        on_device = self.backend.is_device or self._running_on.is_device
        self.batches_at_once = 1 if runs_alone or on_device else self.backend.thread_count(options)
        _runners.add(self)

    def with_past(self) -> "Runner":
        """Its twin, whose body takes past state. Each closes the other as it opens, so the weights are held once."""
        with self._lock:
            if self._twin is None:
                self.ensure_same_model()
                self._twin = Runner(
                    self.folder, self.manifest, self.options, self.backend.with_lowering(with_past=True)
                )
                self._twin._twin = weakref.proxy(self)
            return self._twin

    def open(self) -> Sessions:
        if self._twin is not None and not self.is_open:
            self._twin.close()
        with self._lock:
            if self._sessions is None:
                self._sessions = self._open()
            return self._sessions

    @property
    def signature(self) -> BodySignature:
        return self._lowered.signature

    @property
    def kernels(self) -> str | None:
        """The instruction set of our own, if it runs any."""
        library = kernel_library.find() if self.signature.own_kernels else None
        return None if library is None else library.instruction_set

    def use_less_memory(self) -> bool:
        """After memory has run out. Returns whether even a batch of one text will now take less.

        Where a session keeps the memory that its largest batch took, both are closed. They open again when needed.
        """
        if not self.backend.keeps_memory:
            return False
        with self._lock:
            self._sessions = None
            can_halve = self._slice_halvings < _MOST_SLICE_HALVINGS
            self._slice_halvings += can_halve
        return can_halve

    @property
    def is_open(self) -> bool:
        return self._sessions is not None

    def close(self) -> None:
        """Let go of the weights. They load again when needed."""
        with self._lock:
            self._sessions = None

    def head(self) -> Head:
        """If the runner is not open, the body stays out of memory."""
        reduction = Reduction.LOG_PROBS
        if self.is_open:
            return Head(self._head_for(reduction), self.slice_size(reduction))
        self._refresh()
        graph = reduction if reduction.name in self._lowered.heads else Reduction.LOSS
        return Head(self._open_head(graph, self.options, takes_turns=True), self.slice_size(reduction))

    def close_other_heads(self) -> None:
        """Each holds a copy of the output projection. They open again when needed."""
        with self._lock:
            if self._sessions is not None:
                self._sessions.other_heads.clear()

    def ensure_same_model(self) -> None:
        """Parts of the folder are read when first needed, and must be of the model that was loaded."""
        if not (self.folder / MANIFEST_FILE).exists():  # it is still being written
            return
        is_untouched = identity.of_files(self.folder) == self.loaded_stamp
        if not is_untouched and identity.of_model(self.folder, read_manifest(self.folder)) != self.identity:
            raise another_model(self.folder)

    def forget_parents_sessions(self) -> None:
        """After a fork. The sessions' threads stayed in the parent, and the weights file would share its offset.

        To close such a session would wait for those threads for ever, so it gets a reference that is never dropped.
        """
        self._lock = threading.Lock()  # another thread may have held it
        if self._sessions is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._sessions))
            self._sessions = None
            self._was_forked_from_device = self.backend.is_device

    def run(self, batches: Sequence[AnyBatch], question: Question) -> list[TargetValues]:
        """The values for each batch's targets. Pass at most `batches_at_once` batches, the largest first."""
        return self.run_heads(self.run_bodies(batches), question)

    def run_heads(self, all_states: Sequence[HiddenStates], question: Question) -> list[TargetValues]:
        """The values for all the targets of each."""
        reduction = question.reduction
        slices = [
            (number, heads.feeds(states, targets, question))
            for number, states in enumerate(all_states)
            for targets in cut_into_slices(np.arange(len(states.target_ids)), self.slice_size(reduction))
        ]
        # The other reductions hold all the logits of a slice, which is too much to hold once for each thread.
        at_once = self.batches_at_once if reduction is Reduction.LOSS and self._head_has_threads else 1
        parts: list[list[TargetValues]] = [[] for _ in all_states]
        for start in range(0, len(slices), at_once):
            numbers, all_feeds = zip(*slices[start : start + at_once], strict=True)
            for number, outputs in zip(numbers, self._head_for(reduction).run_together(all_feeds), strict=True):
                parts[number].append(heads.asked_values(outputs, reduction))
        return [{name: np.concatenate([part[name] for part in own]) for name in reduction.value} for own in parts]

    def slice_size(self, reduction: Reduction) -> int:
        """The most targets to pass to `run_head` at once."""
        size = self.backend.loss_slice if reduction is Reduction.LOSS else self.backend.logits_slice
        size >>= self._slice_halvings
        # If the whole vocabulary is 1/k of a tile, k times as many targets fit in the same memory.
        vocab_size = self.manifest.model.vocab_size
        size *= max(self.backend.lowering.tile_width // vocab_size, 1)
        holds_whole_vocabulary = reduction is not Reduction.LOSS or self.manifest.source.attached
        return min(size, self.backend.most_logits() // vocab_size) if holds_whole_vocabulary else size

    def run_bodies(self, batches: Sequence[AnyBatch]) -> list[HiddenStates]:
        all_feeds = [self._body_feeds(batch) for batch in batches]
        all_outputs = self._running_on.run_bodies(self.open().body, all_feeds)

        def hidden_indices(batch: AnyBatch) -> np.ndarray:
            return batch.scored_indices if self.signature.scored_only else batch.inputs["scored"][batch.scored_indices]

        return [
            HiddenStates(outputs, hidden_indices(batch), batch.target_ids)
            for batch, outputs in zip(batches, all_outputs, strict=True)
        ]

    def run_head(self, states: HiddenStates, targets: np.ndarray, question: Question) -> TargetValues:
        """The values for one slice: `targets` indexes the targets of `states`."""
        outputs = self._head_for(question.reduction).run(heads.feeds(states, targets, question))
        return heads.asked_values(outputs, question.reduction)

    def _body_feeds(self, batch: AnyBatch) -> dict[str, Any]:
        self.backend.refuse_batch(batch, self.signature, self.folder, self.options)
        sessions = self.open()
        feeds: dict[str, Any] = dict(batch.inputs)
        if isinstance(batch, Batch):
            feeds[ONE_TEXT_A_ROW] = np.array([batch.has_one_text_a_row])
            if head_count := sessions.signature.bounded_heads:
                feeds[QUERY_BLOCKS] = blocks.query_blocks(batch, head_count, self.backend.buffer_bytes)
            for span in sessions.signature.block_spans:
                feeds |= blocks.block_inputs(batch, span)
        if sessions.embeddings is not None:
            feeds |= sessions.embeddings.body_inputs(batch.every_id)
        return feeds

    @property
    def _head_has_threads(self) -> bool:
        """A head of one tile is so little work that waking threads for it would cost more than they save."""
        return self.manifest.model.vocab_size > self.backend.lowering.tile_width

    def _head_for(self, reduction: Reduction) -> Session:
        sessions = self.open()
        if reduction is Reduction.LOSS or reduction.name not in self._lowered.heads:
            return sessions.head
        with self._lock:
            if reduction not in sessions.other_heads:
                self.ensure_same_model()
                sessions.other_heads[reduction] = self._open_head(reduction, self.options, takes_turns=True)
            return sessions.other_heads[reduction]

    def _open_head(self, reduction: Reduction, options: RunOptions, takes_turns: bool) -> Session:
        if self._running_on.takes_tf32 and self.signature.has_fp16_logits:
            options = dataclasses.replace(options, tf32=True)  # which holds fp16 factors exactly, and sums in fp32
        return Session(
            self._lowered.heads[reduction.name],
            options,
            is_head=True,
            takes_turns=takes_turns,
            keeps_float_products=self.signature.shares_head_weight,
            unfused=self.backend.lowering.unfused,
        )

    def _refresh(self) -> None:
        """The lowered graphs hold offsets into the weights file as it was when they were made."""
        self.ensure_same_model()
        if identity.of_files(self.folder) != self.loaded_stamp:
            self._lowered = lowered.lower(self.folder, self.manifest, self.backend.lowering)

    def _open(self) -> Sessions:
        if self._was_forked_from_device:
            raise OnnxLossError('A forked process cannot use its parent\'s device. Start workers with "spawn".')
        self._refresh()
        signature = self._lowered.signature
        tables = signature.embedding_tables
        embeddings = EmbeddingReader(self.folder / WEIGHTS_FILE, tables) if tables else None
        body, head = self._open_body_and_head()
        return Sessions(body, head, signature, embeddings)

    def _open_body_and_head(self) -> tuple[Session, Session]:
        head_has_threads = self._head_has_threads
        head_options = self.options if head_has_threads else dataclasses.replace(self.options, threads=1)

        def open_body() -> Session:
            return Session(
                self._lowered.body, self.options, takes_turns=head_has_threads, unfused=self.backend.lowering.unfused
            )

        def open_head() -> Session:
            return self._open_head(Reduction.LOSS, head_options, takes_turns=head_has_threads)

        # Opening on another provider redirects standard output, which two threads must not do at once.
        if self.backend.is_device or not head_has_threads or self.backend.thread_count(self.options) == 1:
            return open_body(), open_head()
        # A CPU session repacks its weights on one core as it opens, so two can open in the time of one.
        with ThreadPoolExecutor(max_workers=1) as pool:
            head = pool.submit(open_head)
            return open_body(), head.result()


_runners: "weakref.WeakSet[Runner]" = weakref.WeakSet()


def _after_fork() -> None:
    for runner in _runners:
        runner.forget_parents_sessions()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_after_fork)


def another_model(folder: Path) -> OnnxLossError:
    return OnnxLossError(f"{folder} holds another model than when it was loaded. Load it again.")


def cut_into_slices(targets: np.ndarray, largest: int) -> list[np.ndarray]:
    """As few slices as can be, of equal size, since a small last one would read all the weights for little."""
    return np.array_split(targets, (len(targets) + largest - 1) // largest)
