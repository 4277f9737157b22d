"""The requests that one protocol makes of some documents, and the size of the text that they score."""

import dataclasses
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.options.scoring import PerplexityOptions, ProtocolOptions
from onnxloss.scoring.chat.conversations import NO_TURNS
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.perplexity.documents import AnyDocument
from onnxloss.scoring.perplexity.protocols import WindowedText
from onnxloss.scoring.perplexity.totals import bits_per_byte, exp
from onnxloss.scoring.perplexity.windows import Windowing
from onnxloss.scoring.request import Request, count_targets, in_groups
from onnxloss.scoring.text import scored_text
from onnxloss.scoring.text.detokenize import detokenize_wikitext
from onnxloss.scoring.text.row_notices import RowCounts
from onnxloss.scoring.text.scored_text import Size
from onnxloss.scoring.text.token_ids import NO_LABELS
from onnxloss.scoring.text.tokenizer import Tokenizer

_LOOK_AHEAD_TOKENS = 2**21  # tokenised before the start, so that most progress bars know their end

TextObserver = Callable[[WindowedText], None]  # is shown each text before its requests are read, with just those


@dataclass(frozen=True, kw_only=True)
class Method(PerplexityOptions):
    """The options, with the protocol that they name."""

    protocol: protocols.Protocol  # type: ignore[assignment]
    has_sources: bool  # each document is a `Pair`

    @classmethod
    def of(cls, options: ProtocolOptions, has_sources: bool) -> "Method":
        protocol = protocols.by_name(options.protocol, options.chat_turns, options.ids)
        return options.part(cls, protocol=protocol, has_sources=has_sources)

    def __post_init__(self) -> None:
        if self.wikitext and (self.protocol.turns or self.ids):
            raise OnnxLossError("--wikitext works on plain text. Leave it out, or leave out --chat and --ids.")
        if self.wikitext and not self.protocol.takes_detokenizing:
            raise OnnxLossError("--wikitext works on whole documents. Use --protocol lm-eval or sliding.")

    def windowing(self, context_length: int | None) -> Windowing:
        return self.protocol.windowing(context_length, self.window, self.stride, self.bos)


class WindowedCorpus:
    """`requests` can be read once. `size` and `row_counts` grow as it is read, and are final at its end."""

    def __init__(
        self,
        documents: Iterable[AnyDocument],
        tokenizer: Tokenizer,
        context_length: int | None,
        options: Method,
        observe: TextObserver | None,
    ) -> None:
        self.windowing = options.windowing(context_length)
        self.size = Size()
        self.row_counts = RowCounts()
        self._tokenizer, self._options, self._observe = tokenizer, options, observe

        requests = itertools.islice(self._make_requests(documents), options.max_windows)
        first_requests = next(in_groups(requests, _LOOK_AHEAD_TOKENS), [])
        saw_them_all = sum(request.size for request in first_requests) < _LOOK_AHEAD_TOKENS
        self.target_count = count_targets(first_requests) if saw_them_all else None
        self.requests: Iterator[Request] = itertools.chain(first_requests, requests)
        if self.target_count == 0:
            raise self._nothing_to_score()

    def bits_per_byte(self, nll: float) -> float:
        return bits_per_byte(nll + self.unread_nats, self.size.bytes)

    def word_perplexity(self, nll: float) -> float | None:
        return exp((nll + self.unread_nats) / self.size.words) if self.size.words else None

    @property
    def unread_nats(self) -> float:
        """The loss of the text that `size` counts and that no token stands for."""
        return 0 if self._options.protocol.sizes_as_lm_eval else self.size.unread.charge

    def _make_requests(self, documents: Iterable[Any]) -> Iterator[Request]:
        options, protocol = self._options, self._options.protocol
        originals: deque[str] = deque()  # of the documents that have been detokenised, and not yet counted

        def detokenize(text: str) -> str:
            originals.append(text)
            return detokenize_wikitext(text)

        if options.wikitext:
            documents = map(detokenize, documents)
        windows_left = options.max_windows
        for number, windowed in enumerate(protocol.make_requests(documents, self._tokenizer, self.windowing)):
            original = originals.popleft() if options.wikitext else windowed.text
            kept = [request for request in windowed.requests if request.target_count][:windows_left]
            is_whole = count_targets(kept) == count_targets(windowed.requests)
            requests = [dataclasses.replace(request, text_number=number) for request in kept]
            scored = dataclasses.replace(windowed, requests=requests)
            size = self._size_of(scored, original if is_whole else None) if requests else Size()
            self.size += size
            self.row_counts.add([*size.unread.notices, *windowed.notices])
            if windows_left is not None:
                windows_left -= len(requests)
            if self._observe is not None:
                self._observe(scored)
            yield from requests

    def _size_of(self, scored: WindowedText, original: str | None) -> Size:
        """`original` is the document before WikiText's spacing was undone. It is None if --max-windows cut it short."""
        text, is_scored = scored.text, scored.is_target
        if scored.conversation is not None:  # the marker that ends a turn has a loss, but its name is no text
            is_scored &= ~np.isin(scored.tokens.ids, self._tokenizer.marker_ids)
        size = scored_text.measure(self._tokenizer, text, scored.tokens, is_scored, scored.joins)
        if original is not None and self._options.protocol.sizes_as_lm_eval:
            words = 1 + sum(1 for _ in re.finditer(r"\s+", original))  # so an end with whitespace has an empty word
            return Size(len(original.encode()), words, size.unread)
        if original is not None and self._options.wikitext:
            more_words = scored_text.count_words(original) - scored_text.count_words(text)
            return size + Size(len(original.encode()) - len(text.encode()), more_words)
        return size

    def _nothing_to_score(self) -> OnnxLossError:
        protocol = self._options.protocol
        if protocol.turns:
            return OnnxLossError(f"Nothing to score: {NO_TURNS}")
        if self._options.ids:
            return OnnxLossError(f"Nothing to score: {NO_LABELS}")
        if protocol.scores_all_text:
            needed, fix = protocol.shortest_text, "Give more text"
        else:
            needed, fix = f"a whole window of {self.windowing.window:,}", "Give more text, or a smaller --window"
        if protocol.takes_bos:
            fix += "; --bos scores a single token"
        return OnnxLossError(
            f"Nothing to score: the {protocol.name} protocol needs {needed}, and every text is empty or shorter. {fix}."
        )
