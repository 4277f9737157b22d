"""The definitions of perplexity. Each `Protocol` holds all of its own rules, so no other code tests its name.

docs/protocols.md gives the same definitions in words.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum

import numpy as np

from onnxloss.errors import OnnxLossError, check_choice, check_count, warn
from onnxloss.scoring.aggregation import MeanOfPerplexities, TokenMean, WeightedWindowMean
from onnxloss.scoring.request import Request
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.scoring.windows import Windowing, disjoint_windows, prepend, rolling, sliding

_RUN_CLM_DOCUMENTS = 1000  # the batch size of `datasets.map`, which run_clm.py concatenates within


@dataclass(frozen=True)
class WindowedText:
    """A text as the protocol sees it, perhaps several documents joined, and the requests that score it."""

    text: str
    requests: list[Request]


class WikiTextForm(Enum):
    """What a protocol's own tool takes as the documents of WikiText-2."""

    JOINED = "one text: the data set's entries, joined by a blank line"
    RAW_FILE = "one text: the original file"
    ARTICLES = "each article"
    ENTRIES = "each entry"
    NON_EMPTY_ENTRIES = "each entry that is not empty"


def _count_words(text: str) -> int:
    return sum(1 for _ in re.finditer(r"\S+", text))


def _count_words_as_lm_eval(text: str) -> int:
    """It splits at whitespace, and so counts an empty word at an end that has some."""
    return 1 + sum(1 for _ in re.finditer(r"\s+", text))


@dataclass(frozen=True)
class Protocol:
    name: str
    make_requests: Callable[[Iterable[str], Tokenizer, Windowing], Iterator[WindowedText]]
    aggregation: type[TokenMean] = TokenMean
    count_words: Callable[[str], int] = _count_words
    default_window: int = 2048  # or the model's context length, if that is less
    takes_stride: bool = False
    takes_bos: bool = False  # the user may say whether BOS comes first
    takes_detokenizing: bool = False  # --wikitext; it needs one `WindowedText` for each document
    scores_all_text: bool = True  # False where it drops a tail, or part of each window
    wikitext_form: WikiTextForm = WikiTextForm.JOINED
    detokenizes_wikitext: bool = False  # its own tool undoes WikiText's spacing without being asked

    @property
    def weighs_tokens_equally(self) -> bool:
        return self.aggregation is TokenMean

    def windowing(
        self, context_length: int | None, window: int | None, stride: int | None = None, bos: bool | None = None
    ) -> Windowing:
        """Fill in this protocol's defaults, and refuse what it would ignore."""
        check_count("window", window, least=2)
        check_count("stride", stride)
        if window is None:
            window = min(self.default_window, context_length or self.default_window)
        if context_length is not None and window > context_length:
            raise OnnxLossError(
                f"A window of {window:,} is past the model's context length. Use {context_length:,} or less."
            )
        if stride is not None and stride > window:
            raise OnnxLossError(f"A stride of {stride:,} would skip text. Use the window, {window:,}, or less.")
        if not self.takes_stride and stride not in (None, window):
            raise OnnxLossError(f"The {self.name} protocol has no stride. Leave it out, or use --protocol sliding.")
        if bos is not None and not self.takes_bos:
            raise OnnxLossError(f"The {self.name} protocol decides about BOS itself. Leave out --bos and --no-bos.")
        if stride is None:
            stride = window // 2 if self.takes_stride else window
        return Windowing(int(window), int(stride), bos)


def _sliding(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    for text in documents:
        tokens = tokenizer.encode(text)
        if windowing.bos:
            tokens = tokens.starting_with(tokenizer.prefix_id)
        requests = sliding(tokens.ids, windowing.window, windowing.stride, tokenizer.added_bos_id)
        yield WindowedText(text, list(requests))


def _hf(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    text = "\n\n".join(documents)
    ids, window = tokenizer.encode(text).ids, windowing.window
    if windowing.stride < window:
        requests = list(sliding(ids, window, windowing.stride))
    else:  # the windows do not overlap, so the first token of each goes unscored
        requests = [Request.next_tokens(ids[start : start + window]) for start in range(0, len(ids), window)]
    yield WindowedText(text, requests)


def _gptq(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    text = "\n\n".join(documents)
    windows = disjoint_windows(tokenizer.encode(text).ids, windowing.window)
    yield WindowedText(text, [Request.next_tokens(window_ids) for window_ids in windows])


def _llama_cpp(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    text = "\n".join(documents).removesuffix("\n")  # it drops a file's last line end
    windows = disjoint_windows(tokenizer.encode(text).ids, windowing.window)
    if tokenizer.added_bos_id is not None:
        windows = [prepend(tokenizer.added_bos_id, window_ids[1:]) for window_ids in windows]
    second_half = windowing.window // 2 + 1
    yield WindowedText(text, [Request.next_tokens(window_ids, first=second_half) for window_ids in windows])


def _lm_eval(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    for text in documents:
        ids = prepend(tokenizer.prefix_id, tokenizer.encode(text).ids)
        yield WindowedText(text, list(rolling(ids, first=1, window=windowing.window)))


def _evaluate(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    for number, text in enumerate(documents, start=1):
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        if windowing.bos is not False:
            ids = prepend(tokenizer.prefix_id, ids)
        if len(ids) > windowing.window:
            raise OnnxLossError(
                f"Text {number} has {len(ids):,} tokens, and `evaluate` scores each text in one window of "
                f"{windowing.window:,}. Use --protocol sliding, or shorter texts (--unit line)."
            )
        if len(ids) < 2:
            warn("Texts with nothing to score have no perplexity, and are left out of the mean.")
        yield WindowedText(text, [Request.next_tokens(ids)])


def _run_clm(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    remaining = iter(documents)
    while texts := list(itertools.islice(remaining, _RUN_CLM_DOCUMENTS)):
        ids = np.concatenate([tokenizer.encode(text).ids for text in texts])
        windows = disjoint_windows(ids, windowing.window)
        yield WindowedText("".join(texts), [Request.next_tokens(window_ids) for window_ids in windows])


SLIDING = Protocol("sliding", _sliding, takes_stride=True, takes_bos=True, takes_detokenizing=True)
HF = Protocol("hf", _hf, WeightedWindowMean, takes_stride=True)
GPTQ = Protocol("gptq", _gptq, scores_all_text=False)
LLAMA_CPP = Protocol(
    "llama.cpp", _llama_cpp, default_window=512, scores_all_text=False, wikitext_form=WikiTextForm.RAW_FILE
)
LM_EVAL = Protocol(
    "lm-eval",
    _lm_eval,
    count_words=_count_words_as_lm_eval,
    takes_detokenizing=True,
    wikitext_form=WikiTextForm.ARTICLES,
    detokenizes_wikitext=True,
)
EVALUATE = Protocol(
    "evaluate", _evaluate, MeanOfPerplexities, takes_bos=True, wikitext_form=WikiTextForm.NON_EMPTY_ENTRIES
)
RUN_CLM = Protocol("run-clm", _run_clm, scores_all_text=False, wikitext_form=WikiTextForm.ENTRIES)

_BY_NAME = {protocol.name: protocol for protocol in (SLIDING, HF, GPTQ, LLAMA_CPP, LM_EVAL, EVALUATE, RUN_CLM)}


def by_name(name: str) -> Protocol:
    check_choice("protocol", name, _BY_NAME)
    return _BY_NAME[name]
