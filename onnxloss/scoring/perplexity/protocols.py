"""The definitions of perplexity. Each `Protocol` holds all of its own rules.

docs/protocols.md gives the same definitions in words.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from onnxloss.errors import BadRowError, OnnxLossError, check_choice, check_count
from onnxloss.notices import tell
from onnxloss.scoring.chat import chat_tokens
from onnxloss.scoring.chat.conversations import Conversation
from onnxloss.scoring.perplexity.aggregation import MeanOfPerplexities, TokenMean, WeightedWindowMean
from onnxloss.scoring.perplexity.totals import DOCUMENT, TOKEN, WINDOW
from onnxloss.scoring.perplexity.windows import Windowing, disjoint, rolling, sliding
from onnxloss.scoring.request import Request
from onnxloss.scoring.text import row_notices
from onnxloss.scoring.text.token_ids import TokenIds
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens, join

_RUN_CLM_DOCUMENTS = 1000  # the batch size of `datasets.map`, which run_clm.py concatenates within
_WHOLE_CONTEXT = 2**17  # for a model that sets no lower limit


@dataclass(frozen=True)
class WindowedText:
    """A text as the protocol sees it, perhaps several documents joined, and the requests that score it."""

    text: str
    tokens: Tokens
    requests: list[Request]  # windows of `tokens`
    joins: Collection[int] = ()  # the characters at which a document follows another with nothing between them
    conversation: Conversation | None = None  # that `text` is the rendering of
    source: str | None = None  # that `text` is the target of
    notices: Sequence[row_notices.RowNotice] = ()
    is_decoded: bool = False  # the row held ids, and `text` is what they spell

    @property
    def is_target(self) -> np.ndarray:
        """bool [tokens]"""
        is_target = np.zeros(len(self.tokens), bool)
        for request in self.requests:
            if request.target_count:
                is_target[request.target_indices] = True
        return is_target


class WikiTextForm(Enum):
    """What a protocol's own tool takes as the documents of WikiText-2."""

    JOINED = "one text: the data set's entries, joined by a blank line"
    RAW_FILE = "one text: the original file"
    ARTICLES = "each article"
    ENTRIES = "each entry"
    NON_EMPTY_ENTRIES = "each entry that is not empty"


@dataclass(frozen=True)
class Protocol:
    name: str
    make_requests: Callable[[Iterable[Any], Tokenizer, Windowing], Iterator[WindowedText]]  # takes the documents
    aggregation: type[TokenMean] = TokenMean
    stderr_units: tuple[str, ...] = (DOCUMENT, WINDOW, TOKEN)  # see `Totals`
    sizes_as_lm_eval: bool = False  # it counts a document's bytes and words as that does, whatever the tokens are
    default_window: int = 2048  # or the model's context length, if that is less
    takes_stride: bool = False
    takes_bos: bool = False  # the user may say whether BOS comes first
    takes_detokenizing: bool = False  # --wikitext; it needs one `WindowedText` for each document
    scores_all_text: bool = True  # False where it drops a tail, or part of each window
    wikitext_form: WikiTextForm = WikiTextForm.JOINED
    detokenizes_wikitext: bool = False  # its own tool undoes WikiText's spacing without being asked
    turns: str | None = None  # its documents are conversations, and these turns count
    masking: str | None = None  # it is a masked model's, and masks a token alone or with the rest of its word
    shortest_text: str = "two tokens"  # that has something to score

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
        if bos is not None and self is OF_IDS:
            raise OnnxLossError("With --ids nothing is added to a row, or left out. Leave out --bos and --no-bos.")
        if bos is not None and not self.takes_bos:
            decider = "chat template" if self.turns else f"{self.name} protocol"
            raise OnnxLossError(f"The {decider} decides about BOS itself. Leave out --bos and --no-bos.")
        if stride is None:
            stride = window // 2 if self.takes_stride else window
        return Windowing(int(window), int(stride), bos)


def encode_as_lm_eval(tokenizer: Tokenizer, text: str, prefix_id: int) -> Tokens:
    """It adds nothing, at either end, to a text that begins with its prefix token."""
    tokens = tokenizer.split(text)
    if text.startswith(tokenizer.decode([prefix_id])):
        return tokens
    return tokenizer.between_added(tokens, len(text))


def _sliding(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    repeated_bos_id = None if windowing.bos is False else tokenizer.added_bos_id
    for text in documents:
        tokens = tokenizer.encode(text, windowing.bos)
        yield WindowedText(text, tokens, list(sliding(tokens.ids, windowing.window, windowing.stride, repeated_bos_id)))


def _hf(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    text = "\n\n".join(documents)
    tokens, window = tokenizer.encode(text), windowing.window
    if windowing.stride < window:
        requests = list(sliding(tokens.ids, window, windowing.stride))
    else:  # the windows do not overlap, so the first token of each goes unscored
        starts = range(0, len(tokens), window)
        requests = [Request.next_tokens(tokens.ids[start : start + window], start=start) for start in starts]
    yield WindowedText(text, tokens, requests)


def _gptq(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    text = "\n\n".join(documents)
    tokens = tokenizer.encode(text)
    yield WindowedText(text, tokens, list(disjoint(tokens.ids, windowing.window)))


def _llama_cpp(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    text = "\n".join(documents).removesuffix("\n")  # it drops a file's last line end
    tokens, second_half = tokenizer.with_special_tokens_as_text.encode(text), windowing.window // 2 + 1
    yield WindowedText(text, tokens, list(disjoint(tokens.ids, windowing.window, second_half, tokenizer.added_bos_id)))


def _lm_eval(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    for text in documents:
        tokens = encode_as_lm_eval(tokenizer, text, tokenizer.prefix_id).after([tokenizer.prefix_id])
        yield WindowedText(text, tokens, list(rolling(tokens.ids, first=1, window=windowing.window)))


def _evaluate(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    for number, text in enumerate(documents, start=1):
        tokens = tokenizer.split(text).after([] if windowing.bos is False else [tokenizer.prefix_id])
        if len(tokens) > windowing.window:
            raise OnnxLossError(
                f"Text {number} has {len(tokens):,} tokens, and `evaluate` scores each text in one window of "
                f"{windowing.window:,}. Use --protocol sliding, or shorter texts (--unit line)."
            )
        if len(tokens) < 2:
            tell("left-out", "Texts with nothing to score have no perplexity, and are left out of the mean.")
        yield WindowedText(text, tokens, [Request.next_tokens(tokens.ids)])


def _run_clm(documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    remaining = iter(documents)
    while texts := list(itertools.islice(remaining, _RUN_CLM_DOCUMENTS)):
        text_starts = list(itertools.accumulate(map(len, texts), initial=0))
        tokens = join([tokenizer.encode(text).shifted(start) for text, start in zip(texts, text_starts, strict=False)])
        yield WindowedText("".join(texts), tokens, list(disjoint(tokens.ids, windowing.window)), set(text_starts) - {0})


def _chat(
    documents: Iterable[Conversation], tokenizer: Tokenizer, windowing: Windowing, turns: str
) -> Iterator[WindowedText]:
    for conversation in documents:
        chat = chat_tokens.encode(tokenizer, conversation, turns)
        requests = list(chat.requests(windowing, tokenizer.added_bos_id))
        notices = row_notices.flag(row_notices.NO_TURN, not requests)
        notices += row_notices.counted(row_notices.CUT_CONTEXT, requests[-1].start if requests else 0)
        yield WindowedText(chat.text, chat.tokens, requests, conversation=conversation, notices=notices)


def _ids(documents: Iterable[TokenIds], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    for index, padded in enumerate(documents):
        try:
            padded.check(tokenizer.facts)
        except BadRowError as error:  # it comes from Python, since a reader names a file's bad rows by their lines
            raise OnnxLossError(f"At index {index}, {error}.") from None
        row = padded.without_padding()
        requests = row.requests(windowing, tokenizer.added_bos_id)
        notices = row_notices.counted(row_notices.CUT_CONTEXT, requests[-1].start if requests and row.has_prompt else 0)
        yield WindowedText(*row.spelt(tokenizer), requests, notices=notices, is_decoded=True)


SLIDING = Protocol("sliding", _sliding, takes_stride=True, takes_bos=True, takes_detokenizing=True)
HF = Protocol("hf", _hf, WeightedWindowMean, takes_stride=True)
GPTQ = Protocol("gptq", _gptq, scores_all_text=False)
LLAMA_CPP = Protocol(
    "llama.cpp",
    _llama_cpp,
    stderr_units=(TOKEN,),
    default_window=512,
    scores_all_text=False,
    wikitext_form=WikiTextForm.RAW_FILE,
)
LM_EVAL = Protocol(
    "lm-eval",
    _lm_eval,
    sizes_as_lm_eval=True,
    takes_detokenizing=True,
    wikitext_form=WikiTextForm.ARTICLES,
    detokenizes_wikitext=True,
)
EVALUATE = Protocol(
    "evaluate", _evaluate, MeanOfPerplexities, takes_bos=True, wikitext_form=WikiTextForm.NON_EMPTY_ENTRIES
)
RUN_CLM = Protocol(
    "run-clm", _run_clm, stderr_units=(WINDOW, TOKEN), scores_all_text=False, wikitext_form=WikiTextForm.ENTRIES
)
# `sliding` over rows of ids. Those are seldom longer than a model takes, and should get the loss that PyTorch gives.
OF_IDS = Protocol(SLIDING.name, _ids, default_window=_WHOLE_CONTEXT, takes_stride=True, shortest_text="two ids")

_BY_NAME = {protocol.name: protocol for protocol in (SLIDING, HF, GPTQ, LLAMA_CPP, LM_EVAL, EVALUATE, RUN_CLM)}


def for_chat(turns: str) -> Protocol:
    """`sliding` over rendered conversations. A turn needs all that came before it, so the window is the widest."""
    return Protocol(
        SLIDING.name,
        functools.partial(_chat, turns=turns),
        default_window=_WHOLE_CONTEXT,
        takes_stride=True,
        scores_all_text=False,
        turns=turns,
    )


def by_name(name: str, turns: str | None = None, ids: bool = False) -> Protocol:
    """With `turns`, the documents are conversations, and with `ids` rows of ids."""
    check_choice("protocol", name, _BY_NAME)
    if turns is None and not ids:
        return _BY_NAME[name]
    if name != SLIDING.name:
        flag = "--ids" if ids else "--chat"
        raise OnnxLossError(f"The {name} protocol is defined for plain text. With {flag}, leave out --protocol.")
    return OF_IDS if turns is None else for_chat(turns)
