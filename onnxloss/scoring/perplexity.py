"""One figure for a corpus."""

import itertools
import math
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from onnxloss import progress
from onnxloss.errors import OnnxLossError, check_count
from onnxloss.scoring import protocols, wikitext
from onnxloss.scoring.engine import Engine, groups
from onnxloss.scoring.request import Request
from onnxloss.scoring.tokenizer import Tokenizer, as_text
from onnxloss.scoring.totals import Totals, exp, warn_if_guessing

Observer = Callable[[Request, np.ndarray], None]  # sees each request and its losses, in order
_COUNTED_AHEAD = 2**21  # tokens laid out before the start, so that most progress bars know their end


@dataclass(frozen=True)
class Method:
    """How a perplexity is to be measured."""

    protocol: str = "sliding"
    window: int | None = None
    stride: int | None = None
    bos: bool | None = None
    max_windows: int | None = None
    wikitext: bool = False  # score the text with WikiText's spacing undone; count the original


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    loss: float
    tokens: int
    perplexity_stderr: float | None
    bits_per_byte: float
    word_perplexity: float | None
    protocol: str
    window: int
    stride: int
    provider: str
    precision: str
    seconds: float
    nll: float
    bytes: int
    words: int
    path: str


class Corpus:
    """The requests of one protocol over some documents. It counts the text as they are drawn."""

    def __init__(self, documents: Iterable[str], tokenizer: Tokenizer, context: int | None, method: Method):
        check_count("max_windows", method.max_windows)
        if method.wikitext and method.protocol not in ("lm-eval", "sliding"):
            raise OnnxLossError("--wikitext works on whole documents. Use --protocol lm-eval or sliding.")
        self.windows = protocols.windows(method.protocol, context, method.window, method.stride, method.bos)
        self.bytes = self.words = 0
        self._tokenizer, self._method = tokenizer, method
        self._originals: deque[str] = deque()
        requests = itertools.islice(self._requests(map(as_text, documents)), method.max_windows)
        ahead = next(groups(requests, _COUNTED_AHEAD), [])
        ended = sum(len(request.ids) for request in ahead) < _COUNTED_AHEAD
        self.total = sum(request.count for request in ahead) if ended else None
        self.requests = itertools.chain(ahead, requests)
        if self.total == 0:
            need = "two tokens" if self._protocol.covers_text else f"a whole window of {self.windows.window:,}"
            hint = "" if self._protocol.covers_text else ", or a smaller --window"
            hint += "; --bos scores a single token" if self._protocol.takes_bos else ""
            raise OnnxLossError(
                f"Nothing to score: the {method.protocol} protocol needs {need}, and every text is empty or "
                f"shorter. Give more text{hint}."
            )

    @property
    def _protocol(self) -> protocols.Protocol:
        return protocols.PROTOCOLS[self._method.protocol]

    def _requests(self, documents: Iterable[str]) -> Iterator[Request]:
        if self._method.wikitext:
            documents = map(self._detokenize, documents)
        left = self._method.max_windows
        for piece in self._protocol.pieces(documents, self._tokenizer, self.windows):
            text = self._originals.popleft() if self._method.wikitext else piece.text
            requests = [request for request in piece.requests if request.count]
            if not self._protocol.covers_text or (left is not None and left < len(requests)):
                for request in requests[:left]:
                    self._count(self._tokenizer.decode(request.targets()[1]))
            elif requests:
                self._count(text)
            left = None if left is None else left - len(requests)
            yield from requests

    def _detokenize(self, text: str) -> str:
        self._originals.append(text)
        return wikitext.detokenize(text)

    def _count(self, text: str) -> None:
        self.bytes += len(text.encode())
        if self._method.protocol == "lm-eval":  # its split also counts an empty word at either end
            self.words += 1 + sum(1 for _ in re.finditer(r"\s+", text))
        else:
            self.words += sum(1 for _ in re.finditer(r"\S+", text))

    def bits_per_byte(self, nll: float) -> float:
        return nll / math.log(2) / max(self.bytes, 1)


def measure(
    engine: Engine,
    tokenizer: Tokenizer,
    documents: Iterable[str],
    method: Method,
    show_progress: bool = False,
    observe: Observer | None = None,
) -> Perplexity:
    started = time.perf_counter()
    corpus = Corpus(documents, tokenizer, engine.facts.context, method)
    tokens, per_text = Totals(), Totals()
    guide_sum, guide_weight = 0.0, 0
    requests, copies = itertools.tee(corpus.requests)
    with progress.bar("Scoring tokens", corpus.total, show_progress) as advance:
        for answer, request in zip(engine.stream(requests, advance), copies, strict=True):
            losses = answer["loss"]
            mean = float(losses.mean(dtype=np.float64))
            # The transformers guide weights a window's mean by its unmasked labels minus one.
            overlapped = tokens.count > 0 and corpus.windows.stride < corpus.windows.window
            guide_weight += len(losses) - overlapped
            guide_sum += mean * (len(losses) - overlapped)
            tokens.add(losses)
            per_text.add(np.array([exp(mean)]))
            if observe is not None:
                observe(request, losses)
    warn_if_guessing(tokens.sum, tokens.count, engine.facts.vocab_size)

    loss = guide_sum / guide_weight if method.protocol == "hf" else tokens.mean
    perplexity = exp(loss)
    stderr = None if tokens.stderr is None else perplexity * tokens.stderr
    if method.protocol == "evaluate":
        perplexity, stderr = per_text.mean, per_text.stderr
    manifest = engine.runner.manifest
    return Perplexity(
        perplexity=perplexity,
        loss=loss,
        tokens=tokens.count,
        perplexity_stderr=stderr,
        bits_per_byte=corpus.bits_per_byte(tokens.sum),
        word_perplexity=exp(tokens.sum / corpus.words) if corpus.words else None,
        protocol=method.protocol,
        window=corpus.windows.window,
        stride=corpus.windows.stride,
        provider=engine.runner.options.provider,
        precision=manifest.options.precision,
        seconds=time.perf_counter() - started,
        nll=tokens.sum,
        bytes=corpus.bytes,
        words=corpus.words,
        path=manifest.capabilities.path,
    )
