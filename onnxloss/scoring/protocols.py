"""The definitions of perplexity. Each turns documents into requests, and nothing more."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from onnxloss.errors import OnnxLossError, check_choice, check_count, warn
from onnxloss.scoring.request import Request, rolling, sliding, starting_with
from onnxloss.scoring.tokenizer import Tokenizer

_DEFAULT_WINDOW_CAP = 2048
_RUN_CLM_ROWS = 1000


@dataclass(frozen=True)
class Windows:
    window: int
    stride: int
    bos: bool | None = None  # None leaves it to the protocol


@dataclass(frozen=True)
class Piece:
    """A text as the protocol sees it, and the requests that score it."""

    text: str
    requests: list[Request]


def _sliding(documents: Iterable[str], tokenizer: Tokenizer, w: Windows) -> Iterator[Piece]:
    for text in documents:
        tokens = tokenizer.encode(text)
        tokens = tokens.after(tokenizer.prefix) if w.bos else tokens
        yield Piece(text, list(sliding(tokens.ids, w.window, w.stride, tokenizer.added_bos)))


def _hf(documents: Iterable[str], tokenizer: Tokenizer, w: Windows) -> Iterator[Piece]:
    ids = tokenizer.encode(text := "\n\n".join(documents)).ids
    if w.stride < w.window:
        yield Piece(text, list(sliding(ids, w.window, w.stride)))
    else:
        yield Piece(text, [Request(ids[start : start + w.window]) for start in range(0, len(ids), w.window)])


def _gptq(documents: Iterable[str], tokenizer: Tokenizer, w: Windows) -> Iterator[Piece]:
    ids = tokenizer.encode(text := "\n\n".join(documents)).ids
    yield Piece(text, [Request(chunk) for chunk in _chunks(ids, w.window)])


def _llama_cpp(documents: Iterable[str], tokenizer: Tokenizer, w: Windows) -> Iterator[Piece]:
    text = "\n".join(documents).removesuffix("\n")  # it drops a file's last line end
    chunks = _chunks(tokenizer.encode(text).ids, w.window)
    if (bos := tokenizer.added_bos) is not None:
        chunks = [starting_with(bos, chunk[1:]) for chunk in chunks]
    yield Piece(text, [Request(chunk, w.window // 2 + 1) for chunk in chunks])


def _lm_eval(documents: Iterable[str], tokenizer: Tokenizer, w: Windows) -> Iterator[Piece]:
    for text in documents:
        ids = starting_with(tokenizer.prefix, tokenizer.encode(text).ids)
        yield Piece(text, list(rolling(ids, 1, w.window)))


def _evaluate(documents: Iterable[str], tokenizer: Tokenizer, w: Windows) -> Iterator[Piece]:
    for number, text in enumerate(documents, start=1):
        ids = tokenizer.encode(text, special=False).ids
        ids = ids if w.bos is False else starting_with(tokenizer.prefix, ids)
        if len(ids) > w.window:
            raise OnnxLossError(
                f"Text {number} has {len(ids):,} tokens, and `evaluate` scores each text in one window of "
                f"{w.window:,}. Use --protocol sliding, or shorter texts (--unit line)."
            )
        if len(ids) < 2:
            warn("Texts with nothing to score have no perplexity, and are left out of the mean.")
        yield Piece(text, [Request(ids)])


def _run_clm(documents: Iterable[str], tokenizer: Tokenizer, w: Windows) -> Iterator[Piece]:
    remaining = iter(documents)
    while rows := list(itertools.islice(remaining, _RUN_CLM_ROWS)):
        ids = np.concatenate([tokenizer.encode(row).ids for row in rows])
        yield Piece("".join(rows), [Request(block) for block in _chunks(ids, w.window)])


def _chunks(ids: np.ndarray, size: int) -> list[np.ndarray]:
    return [ids[start : start + size] for start in range(0, len(ids) - size + 1, size)]


@dataclass(frozen=True)
class Protocol:
    pieces: Callable[[Iterable[str], Tokenizer, Windows], Iterator[Piece]]
    window: int = _DEFAULT_WINDOW_CAP
    strided: bool = False
    takes_bos: bool = False
    covers_text: bool = True  # False where it leaves part of the text unscored


PROTOCOLS = {
    "sliding": Protocol(_sliding, strided=True, takes_bos=True),
    "hf": Protocol(_hf, strided=True),
    "gptq": Protocol(_gptq, covers_text=False),
    "llama.cpp": Protocol(_llama_cpp, window=512, covers_text=False),
    "lm-eval": Protocol(_lm_eval),
    "evaluate": Protocol(_evaluate, takes_bos=True),
    "run-clm": Protocol(_run_clm, covers_text=False),
}


def windows(name: str, context: int | None, window: int | None, stride: int | None, bos: bool | None = None) -> Windows:
    """Fill in the protocol's defaults, and refuse what it would ignore."""
    check_choice("protocol", name, PROTOCOLS)
    check_count("window", window, least=2)
    check_count("stride", stride)
    protocol = PROTOCOLS[name]
    window = int(window or min(protocol.window, context or protocol.window))
    if context is not None and window > context:
        raise OnnxLossError(f"A window of {window:,} is past the model's context. Use {context:,} or less.")
    if stride is not None and stride > window:
        raise OnnxLossError(f"A stride of {stride:,} would skip text. Use the window, {window:,}, or less.")
    if not protocol.strided and stride not in (None, window):
        raise OnnxLossError(f"The {name} protocol has no stride. Leave it out, or use --protocol sliding.")
    if bos is not None and not protocol.takes_bos:
        raise OnnxLossError(f"The {name} protocol decides about BOS itself. Leave out --bos and --no-bos.")
    return Windows(window, int(stride or (window // 2 if protocol.strided else window)), bos)
