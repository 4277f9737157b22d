"""The requests that one protocol makes of some documents, and the size of the text that they score."""

import dataclasses
import itertools
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnxloss.errors import OnnxLossError, check_count
from onnxloss.scoring import protocols, unread
from onnxloss.scoring.chat.conversations import NO_TURNS
from onnxloss.scoring.detokenize import detokenize_wikitext
from onnxloss.scoring.documents import AnyDocument
from onnxloss.scoring.engine import count_targets, in_groups
from onnxloss.scoring.protocols import WindowedText
from onnxloss.scoring.request import Request
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.scoring.windows import Windowing

_LOOK_AHEAD_TOKENS = 2**21  # tokenised before the start, so that most progress bars know their end
_WORD_START = re.compile(r"(?<!\S)\S")
_TWO_NON_SPACES = re.compile(r"\S\S")

TextObserver = Callable[[WindowedText], None]  # is shown each text before its requests are read, with just those


@dataclass(frozen=True)
class PerplexityOptions:
    """How a perplexity is to be measured. None leaves a setting to the protocol."""

    protocol: protocols.Protocol = protocols.SLIDING
    window: int | None = None
    stride: int | None = None
    bos: bool | None = None
    max_windows: int | None = None
    wikitext: bool = False  # undo WikiText's spacing; a document that is scored whole counts its original bytes
    masking: str | None = None
    has_sources: bool = False  # each document is a `Pair`

    def __post_init__(self) -> None:
        check_count("max_windows", self.max_windows)
        protocols.check_masking(self.masking)
        if self.wikitext and self.protocol.turns:
            raise OnnxLossError("--wikitext works on plain text. Leave it out, or leave out --chat.")
        if self.wikitext and not self.protocol.takes_detokenizing:
            raise OnnxLossError("--wikitext works on whole documents. Use --protocol lm-eval or sliding.")

    def windowing(self, context_length: int | None) -> Windowing:
        return self.protocol.windowing(context_length, self.window, self.stride, self.bos)


class WindowedCorpus:
    """`requests` can be read once. `bytes`, `words` and `unread` grow as it is read, and are final at its end."""

    def __init__(
        self,
        documents: Iterable[AnyDocument],
        tokenizer: Tokenizer,
        context_length: int | None,
        options: PerplexityOptions,
        observe: TextObserver | None = None,
    ) -> None:
        self.windowing = options.windowing(context_length)
        self.bytes = 0
        self.words = 0
        self.unread = unread.Unread()
        self._tokenizer, self._options, self._observe = tokenizer, options, observe

        requests = itertools.islice(self._make_requests(documents), options.max_windows)
        first_requests = next(in_groups(requests, _LOOK_AHEAD_TOKENS), [])
        saw_them_all = sum(request.size for request in first_requests) < _LOOK_AHEAD_TOKENS
        self.target_count = count_targets(first_requests) if saw_them_all else None
        self.requests: Iterator[Request] = itertools.chain(first_requests, requests)
        if self.target_count == 0:
            raise self._nothing_to_score()

    def bits_per_byte(self, nll: float) -> float:
        return nll / math.log(2) / max(self.bytes, 1)

    def _make_requests(self, documents: Iterable[Any]) -> Iterator[Request]:
        options, protocol = self._options, self._options.protocol
        originals: deque[str] = deque()  # of the documents that have been detokenised, and not yet counted

        def detokenize(text: str) -> str:
            originals.append(text)
            return detokenize_wikitext(text)

        if options.wikitext:
            documents = map(detokenize, documents)
        windows_left = options.max_windows
        for windowed in protocol.make_requests(documents, self._tokenizer, self.windowing):
            text = originals.popleft() if options.wikitext else windowed.text
            requests = [request for request in windowed.requests if request.target_count][:windows_left]
            if not protocol.scores_all_text or count_targets(requests) < len(windowed.tokens) - 1:
                self._count_scored_parts(windowed, requests)
            elif requests:
                self.bytes += len(text.encode())
                self.words += protocol.count_words(text)
                self.unread += unread.count(self._tokenizer, windowed.text, windowed.tokens)
            if windows_left is not None:
                windows_left -= len(requests)
            if self._observe is not None and requests:
                self._observe(dataclasses.replace(windowed, requests=requests))
            yield from requests

    def _count_scored_parts(self, windowed: WindowedText, requests: Sequence[Request]) -> None:
        """The bytes that the targets stand for, and the words that begin among them."""
        text, tokens = windowed.text, windowed.tokens
        cuts = tokens.cuts(len(text))
        joins_in_words = [join for join in windowed.joins if _TWO_NON_SPACES.match(text, join - 1)]

        def bytes_in_earlier_tokens(index: int) -> int:
            """Of the character at cuts[index], which may be spread over several tokens."""
            in_later_tokens = self._tokenizer.bytes_of_cut_character(tokens.ids[index:])
            character = text[cuts[index] : cuts[index] + 1]
            return max(len(character.encode()) - in_later_tokens, 0) if in_later_tokens else 0

        for start, stop in (run.target_range for request in requests for run, _ in request.runs()):
            self.bytes += len(text[cuts[start] : cuts[stop]].encode())
            self.bytes += bytes_in_earlier_tokens(stop) - bytes_in_earlier_tokens(start)
            self.words += len(_WORD_START.findall(text, cuts[start], cuts[stop]))
            self.words += sum(cuts[start] <= join < cuts[stop] for join in joins_in_words)
            self.unread += unread.count(self._tokenizer, text, tokens[start:stop], slice(cuts[start], cuts[stop]))

    def _nothing_to_score(self) -> OnnxLossError:
        protocol = self._options.protocol
        if protocol.turns:
            return OnnxLossError(f"Nothing to score: {NO_TURNS}")
        if protocol.scores_all_text:
            needed, fix = protocol.shortest_text, "Give more text"
        else:
            needed, fix = f"a whole window of {self.windowing.window:,}", "Give more text, or a smaller --window"
        if protocol.takes_bos:
            fix += "; --bos scores a single token"
        return OnnxLossError(
            f"Nothing to score: the {protocol.name} protocol needs {needed}, and every text is empty or shorter. {fix}."
        )
