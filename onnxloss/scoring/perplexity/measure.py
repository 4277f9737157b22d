"""One perplexity for a corpus."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from onnxloss import notices, progress
from onnxloss.notices import Notice
from onnxloss.scoring import tasks
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.perplexity.documents import AnyDocument
from onnxloss.scoring.perplexity.totals import warn_if_guessing
from onnxloss.scoring.perplexity.windowed_corpus import Method, TextObserver, WindowedCorpus
from onnxloss.scoring.request import Request
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import CAUSAL

LossObserver = Callable[[Request, np.ndarray], None]  # is shown each request and its losses, in order


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    loss: float  # the mean for a token, in nats
    tokens: int  # the number of targets
    perplexity_stderr: float | None
    bits_per_byte: float  # nll / log(2) / bytes. Here and below, nll gains 8 bits for each unreadable byte.
    word_perplexity: float | None  # exp(nll / words)
    protocol: str
    window: int
    stride: int
    provider: str
    precision: str
    seconds: float
    nll: float  # the summed loss
    bytes: int  # these two are of the text that the targets stand for
    words: int
    path: str  # see `Capabilities.path`
    turns: str | None = None  # those that counted, if the documents were conversations
    task: str = CAUSAL  # for "masked", every figure above is a pseudo one
    masking: str | None = None
    stderr_unit: str | None = None  # what `perplexity_stderr` takes as independent: "document", "window" or "token"
    notices: list[Notice] = field(default_factory=list)
    kernels: str | None = None  # the instruction set of our own, if they ran

    def table(self) -> list[tuple[str, str]]:
        """The figures as people read them: a name and a value on each line."""
        task = tasks.named(self.task)
        stderr = "" if self.perplexity_stderr is None else f" ± {self.perplexity_stderr:.4f}"
        by_word = "no words" if self.word_perplexity is None else f"{self.word_perplexity:.6g}"
        kernels = "" if self.kernels is None else ", own kernels"
        return [
            (task.figure_name("Perplexity"), f"{self.perplexity:.4f}{stderr}"),
            ("Loss", f"{self.loss:.4f} over {self.tokens:,} tokens"),
            (task.figure_name("Bits per byte"), f"{self.bits_per_byte:.5f}" if self.bytes else "no text"),
            (task.figure_name("Word perplexity"), by_word),
            ("Protocol", task.method.format_map(vars(self))),
            *([("Chat turns", self.turns)] if self.turns else []),
            ("Run", f"{self.provider}, {self.precision}, {self.path}{kernels}; {self.seconds:.1f} s"),
        ]


def measure_perplexity(
    engine: Engine,
    tokenizer: Tokenizer,
    documents: Iterable[AnyDocument],
    options: Method,
    show_progress: bool = False,
    observe: LossObserver | None = None,
    observe_text: TextObserver | None = None,
) -> Perplexity:
    """`options` have been through `Task.fit`."""
    started = time.perf_counter()
    corpus = WindowedCorpus(documents, tokenizer, engine.facts.context_length, options, observe_text)
    aggregate = options.protocol.aggregation(corpus.windowing, options.protocol.stderr_units)
    with progress.bar("Scoring tokens", corpus.target_count, show_progress) as advance:
        for request, losses in engine.stream(corpus.requests, advance):
            aggregate.add(losses, request.text_number)
            if observe is not None:
                observe(request, losses)
    nll, token_count = aggregate.token_losses.sum, aggregate.token_losses.count
    warn_if_guessing(nll, token_count, engine.facts.vocab_size)
    corpus.row_counts.tell("text")

    manifest = engine.runner.manifest
    return Perplexity(
        perplexity=aggregate.perplexity,
        loss=aggregate.loss,
        tokens=token_count,
        perplexity_stderr=aggregate.perplexity_stderr,
        bits_per_byte=corpus.bits_per_byte(nll),
        word_perplexity=corpus.word_perplexity(nll),
        protocol=options.protocol.name,
        window=corpus.windowing.window,
        stride=corpus.windowing.stride,
        provider=engine.runner.options.provider,
        precision=manifest.precision,
        seconds=time.perf_counter() - started,
        nll=nll,
        bytes=corpus.size.bytes,
        words=corpus.size.words,
        path=manifest.capabilities.path,
        turns=options.protocol.turns,
        task=engine.facts.task,
        masking=options.protocol.masking,
        stderr_unit=aggregate.stderr_unit,
        notices=notices.so_far(),
        kernels=engine.runner.kernels,
    )
