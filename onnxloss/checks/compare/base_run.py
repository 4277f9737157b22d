"""Run a base's body over a corpus once, and keep its hidden states on disk.

Its predictions follow from those and its head. So the body can leave memory before another model enters it, and a
token takes as many numbers as the model is wide, whatever its vocabulary.

The archive is a ZIP file with two members for each group of requests. Saved bases hold them too, so their fields are a
stored format: `states/N` is a `_Group` in MessagePack, and `texts/N` a JSON list of `Shown`.
"""

import contextlib
import dataclasses
import json
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from onnxloss import notices, progress
from onnxloss.checks.compare.side_by_side import States
from onnxloss.checks.compare.tokenizer_watch import Shown
from onnxloss.notices import Notice
from onnxloss.runtime.heads import Head, HiddenStates
from onnxloss.scoring import tasks
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity.documents import AnyDocument
from onnxloss.scoring.perplexity.protocols import WindowedText
from onnxloss.scoring.perplexity.totals import bits_per_byte
from onnxloss.scoring.perplexity.windowed_corpus import Method, WindowedCorpus
from onnxloss.scoring.perplexity.windows import Windowing
from onnxloss.scoring.request import Request, count_targets, in_groups
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store import cache, staging
from onnxloss.store.manifest import Manifest

_GROUP_TOKENS = 512  # requests run together until they have this many ids
_LONG_RUN_SECONDS = 5

OwnRequest = TypeVar("OwnRequest")


@dataclass
class Pace:
    """A session's first run also claims memory. So it is not counted, unless it is too long for that to matter."""

    targets: int = 0
    seconds: float = 0
    is_warm: bool = False

    def add(self, targets: int, seconds: float) -> None:
        if self.is_warm or seconds > _LONG_RUN_SECONDS:
            self.targets, self.seconds = self.targets + targets, self.seconds + seconds
        self.is_warm = True

    @property
    def per_target(self) -> float:
        return self.seconds / self.targets


@dataclass(frozen=True)
class Summary:
    groups: int
    tokens: int
    windowing: Windowing
    text_bytes: int
    unread_nats: float
    notices: list[Notice]  # about the text

    def bits_per_byte(self, nll: float) -> float:
        return bits_per_byte(nll + self.unread_nats, self.text_bytes)


@dataclass(frozen=True)
class _Batch:
    """Compact `HiddenStates`. A class of its own, so that a change to those does not change the stored format."""

    head_inputs: dict[str, np.ndarray]
    hidden_indices: np.ndarray
    target_ids: np.ndarray


@dataclass(frozen=True)
class _Group(Generic[OwnRequest]):
    requests: list[OwnRequest]
    batches: list[_Batch]  # none if they are not kept
    batch_of_target: np.ndarray
    index_in_batch: np.ndarray


@dataclass(frozen=True)
class BaseRun:
    read: Callable[[str], bytes]  # a member of the archive
    summary: Summary
    method: Method
    manifest: Manifest
    tokenizer: Tokenizer
    open_head: Callable[[], Head]
    body_pace: Pace | None = None
    runs_again: Model | None = None  # a graph that gives logits in place of hidden states, which are too large to keep

    @property
    def members(self) -> list[str]:
        return [f"{kind}/{number}" for number in range(self.summary.groups) for kind in ("texts", "states")]

    def texts(self) -> Iterator[Shown]:
        for number in range(self.summary.groups):
            yield from msgspec.convert(json.loads(self.read(f"texts/{number}")), list[Shown])

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[Head, Iterator[tuple[list[Request], States]]]]:
        """Its head, and each group of requests with its states."""
        with self.runs_again.in_memory() if self.runs_again else contextlib.nullcontext():
            yield self.open_head(), map(self._group, range(self.summary.groups))

    def _group(self, number: int) -> tuple[list[Request], States]:
        request_type = tasks.named(self.manifest.model.task).request_type
        own_type = _Group[request_type]  # type: ignore[valid-type]
        group = msgspec.msgpack.decode(self.read(f"states/{number}"), type=own_type, dec_hook=_to_array)
        if self.runs_again is not None:
            return group.requests, States.of(self.runs_again.engine, group.requests)
        batches = [HiddenStates(**vars(batch)) for batch in group.batches]
        return group.requests, States(batches, group.batch_of_target, group.index_in_batch)


@contextlib.contextmanager
def recorded(
    base: Model, documents: Iterable[AnyDocument], method: Method, show_progress: bool, keeps_all: bool
) -> Iterator[BaseRun]:
    """With `keeps_all`, even logits are kept."""
    with tempfile.TemporaryFile(dir=cache.scratch()) as file:
        try:
            with zipfile.ZipFile(file, "w") as archive:
                summary, pace, kept = _record(archive, base, documents, method, show_progress, keeps_all)
        except OSError as error:
            raise staging.cannot_write(cache.root(), error) from error
        read, runner = zipfile.ZipFile(file).read, base.engine.runner
        yield BaseRun(read, summary, method, base.manifest, base.tokenizer, runner.head, pace, None if kept else base)


def _record(
    archive: zipfile.ZipFile,
    base: Model,
    documents: Iterable[AnyDocument],
    method: Method,
    show_progress: bool,
    keeps_all: bool,
) -> tuple[Summary, Pace, bool]:
    """Also returns whether the states were kept."""
    facts, pace, tokens, is_kept = base.manifest.model, Pace(), 0, True
    unwritten: list[Shown] = []

    def show(windowed: WindowedText) -> None:
        if windowed.requests and not windowed.is_decoded:
            unwritten.append(Shown(windowed.text, windowed.conversation, windowed.source))

    def run(requests: list[Request]) -> States:
        started = time.perf_counter()
        states = States.of(engine, requests)
        pace.add(count_targets(requests), time.perf_counter() - started)
        return states

    with notices.apart() as told:
        corpus = WindowedCorpus(documents, base.tokenizer, facts.context_length, method, show)
        with (
            base.in_memory() as engine,
            progress.bar("Running the base", corpus.target_count, show_progress) as advance,
        ):
            for number, requests in enumerate(in_groups(corpus.requests, _GROUP_TOKENS)):
                states = run(requests)
                batches = [_Batch(**vars(batch.compact())) for batch in states.batches]
                is_kept = keeps_all or batches[0].head_inputs["hidden"].shape[1] != facts.vocab_size
                group = _Group(requests, batches if is_kept else [], states.batch_of_target, states.index_in_batch)
                archive.writestr(f"states/{number}", msgspec.msgpack.encode(group, enc_hook=_from_array))
                archive.writestr(f"texts/{number}", json.dumps(list(map(dataclasses.asdict, unwritten))))
                unwritten.clear()
                tokens += count_targets(requests)
                advance(count_targets(requests))
            if not pace.targets:
                run(requests)
        corpus.row_counts.tell("text")
    about_text = [notice for notice in notices.about_figures(told) if notice not in base.notices]
    return (
        Summary(number + 1, tokens, corpus.windowing, corpus.size.bytes, corpus.unread_nats, about_text),
        pace,
        is_kept,
    )


def _from_array(array: Any) -> Any:
    """Or a number of NumPy's."""
    return array.item() if isinstance(array, np.generic) else (array.dtype.str, array.shape, array.tobytes())


def _to_array(_: type, stored: Any) -> np.ndarray:
    dtype, shape, content = stored
    return np.frombuffer(content, dtype).reshape(shape).copy()
