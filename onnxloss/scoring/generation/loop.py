"""Generate many texts side by side: with a cache where the model allows one, and else by running each whole again."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from onnxloss.errors import MachineError, OnnxLossError, OutOfMemoryError
from onnxloss.graph import precision
from onnxloss.notices import warn
from onnxloss.runtime.question import LOG_PROBS
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.engine import Engine, joined
from onnxloss.scoring.generation.cache import Cache
from onnxloss.scoring.generation.decoding import Decoding
from onnxloss.scoring.generation.text import Text
from onnxloss.scoring.request import check_ids

_AT_ONCE_WITHOUT_A_CACHE = 8
_TRIAL_LENGTHS = (70, 41)  # tokens; the second is a beginning of the first


def generate(engine: Engine, texts: Sequence[Text]) -> Iterator[int]:
    """Extend each text until it is finished. Yields the index of each as soon as it is."""
    for text in texts:
        check_ids(np.array(text.ids), engine.facts.input_vocab_size)
    index_of = {text: index for index, text in enumerate(texts)}
    yield from (index for text, index in index_of.items() if text.is_finished)
    # In this order, prompts with a common beginning are neighbours.
    waiting = deque(sorted((text for text in texts if not text.is_finished), key=lambda text: text.ids))
    if waiting:
        steps = _with_a_cache if can_cache(engine, waiting[0].ids) else _without_a_cache
        yield from (index_of[text] for text in steps(engine, waiting))


def _with_a_cache(engine: Engine, waiting: deque[Text]) -> Iterator[Text]:
    cache = Cache(engine.runner.with_past(), engine.layout.batch_tokens, waiting)
    while waiting or cache.unfinished:
        try:
            predictions = cache.predict()
        except (OutOfMemoryError, MemoryError):
            cache = cache.smaller()
            warn(f"Out of memory. Going on with at most {cache.most_texts} text(s) at a time.")
            continue
        yield from _extend(cache.texts, predictions)


def _without_a_cache(engine: Engine, waiting: deque[Text]) -> Iterator[Text]:
    texts: list[Text] = []
    while waiting or texts:
        while waiting and len(texts) < _AT_ONCE_WITHOUT_A_CACHE:
            texts.append(waiting.popleft())
        yield from _extend(texts, _predict_from_the_start(engine, texts))
        texts = [text for text in texts if not text.is_finished]


def _predict_from_the_start(engine: Engine, texts: Sequence[Text]) -> TargetValues:
    return joined(engine.answer([text.next_request() for text in texts], LOG_PROBS))


def _extend(texts: Sequence[Text], predictions: TargetValues) -> list[Text]:
    """Returns those that are now finished."""
    for text, log_probs, log_total in zip(texts, predictions["log_probs"], predictions["log_total"], strict=True):
        text.extend(log_probs, log_total)
    return [text for text in texts if text.is_finished]


def can_cache(engine: Engine, some_ids: list[int]) -> bool:
    """Packing, once proved, shows that tokens meet only in attention, and that their columns do not matter."""
    if not engine.runner.manifest.capabilities.packed:
        return False
    fault = _fault_on_device(engine, some_ids) if engine.runner.backend.is_device else None
    if fault is not None:
        warn(f"{engine.runner.backend.title} failed its trial with a cache, so it goes without, which is slow: {fault}")
    return fault is None


def _fault_on_device(engine: Engine, some_ids: list[int]) -> str | None:
    """A device has proved its usual body. The one with past state must predict the same."""
    lengths = [min(length, engine.facts.context_length or length) for length in _TRIAL_LENGTHS]
    texts = [Text(np.resize(some_ids, length).tolist(), 1, Decoding(), lambda _: True) for length in lengths]
    expected = _predict_from_the_start(engine, texts)["log_probs"]
    try:
        found = Cache(engine.runner.with_past(), engine.layout.batch_tokens, deque(texts)).predict()["log_probs"]
    except MachineError:
        raise
    except OnnxLossError as error:
        return str(error)
    is_possible = np.isfinite(expected)
    gap = (np.exp(expected[is_possible]) * np.abs(found[is_possible] - expected[is_possible])).sum() / len(texts)
    allowed = precision.of(engine.runner.manifest).against_itself.value
    return None if gap <= allowed else f"its predictions move by {gap:.2g} nats."
