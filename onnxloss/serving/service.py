"""A model that stays loaded, and one request's dealings with it."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import psutil

from onnxloss.scoring.generation.loop import can_cache
from onnxloss.scoring.model import Model
from onnxloss.serving import errors, limits
from onnxloss.serving.errors import HttpError
from onnxloss.serving.metrics import Metrics
from onnxloss.serving.work.cached_step import Cache
from onnxloss.serving.work.plain_step import PlainStep
from onnxloss.serving.work.queries import Query, Step, Ticket
from onnxloss.serving.work.scheduler import Scheduler
from onnxloss.store import model_config
from onnxloss.store.manifest import WEIGHTS_FILE

_STEPS_IN_A_BATCH = 4  # a step gives each thread this share of --batch-tokens
_SMALLEST_DEFAULT_CACHE, _LARGEST_DEFAULT_CACHE = 2**28, 2**32


class Service:
    def __init__(self, model: Model, name: str, cache_bytes: int | None = None, max_length: int | None = None) -> None:
        """It loads the weights, and starts a thread. `close` ends that."""
        self.model, self.name, self.metrics = model, name, Metrics()
        context_length = model.engine.facts.context_length or limits.DEFAULT_MAX_LENGTH
        self.max_length = max_length or min(context_length, limits.DEFAULT_MAX_LENGTH)
        self.cache_bytes = _default_cache_bytes(model) if cache_bytes is None else cache_bytes
        self.started = int(time.time())
        self.end_ids = _end_ids(model)
        runner = model.engine.runner
        step_tokens = max(model.engine.layout.batch_tokens // _STEPS_IN_A_BATCH, 1) * runner.batches_at_once
        new_step: Callable[[int], Step]
        if self.cache_bytes and can_cache(model.engine, list(range(min(model.engine.facts.input_vocab_size, 100)))):
            runner = runner.with_past()
            new_step = Cache(runner, self.metrics, self.cache_bytes, step_tokens).new_step
        else:
            self.cache_bytes = 0
            new_step = functools.partial(PlainStep, runner, self.metrics)
        runner.open()
        self.scheduler = Scheduler(new_step, step_tokens)
        self._held_bytes: dict[Visit, int] = {}
        self._lock = threading.Lock()
        self.metrics.in_flight.set_function(lambda: len(self._held_bytes))

    def close(self) -> None:
        self.scheduler.close()

    @contextlib.contextmanager
    def visit(self) -> Iterator["Visit"]:
        """A place in the queue."""
        with self._lock:
            if len(self._held_bytes) >= limits.REQUESTS:
                raise _busy(f"{limits.REQUESTS} requests")
            self._held_bytes[visit := Visit(self)] = 0
        try:
            yield visit
        finally:
            with self._lock:
                del self._held_bytes[visit]

    def hold(self, visit: "Visit", more_bytes: int) -> None:
        """Before a request takes this much more memory."""
        with self._lock:
            self._held_bytes[visit] += more_bytes
            own, total = self._held_bytes[visit], sum(self._held_bytes.values())
            if limits.SMALL_BYTES < own < total and total > limits.QUEUE_BYTES:
                raise _busy(f"{limits.QUEUE_BYTES >> 20:,} MB of requests and replies")


class Visit:
    def __init__(self, service: Service) -> None:
        self.service, self.tokenizer = service, service.model.tokenizer
        self._ticket = Ticket([])

    def answer(self, queries: Sequence[Query]) -> None:
        """Wait until all are over. A visit does so once."""
        for query in queries:
            query.request.check_ids(self.service.model.engine.facts)
        self.service.metrics.tokens_asked.inc(sum(query.request.size for query in queries))
        self._ticket.waiting = list(queries)
        self.service.scheduler.submit(self._ticket)
        try:
            self._ticket.done.result()
        except BaseException as error:
            raise errors.for_the_client(error, is_its_fault=False) from None
        finally:
            self._ticket = Ticket([])

    def abandon(self) -> None:
        """From another thread."""
        self._ticket.done.cancel()

    def hold_for_reply(self, log_probs: int, objects: int) -> None:
        """Before it is computed. `objects` are those that Python will hold for it."""
        limits.refuse_past(limits.LOG_PROBS, log_probs, "log-probabilities", "Ask for fewer, or send it in parts")
        self.service.hold(self, log_probs * limits.BYTES_OF_A_LOG_PROB + objects * limits.BYTES_OF_AN_OBJECT)


def _end_ids(model: Model) -> list[int]:
    """Those that end a generated text: the tokenizer's EOS, and any that the generation config names."""
    named = model_config.generation_settings([model.folder]).get("eos_token_id")
    listed = [model.engine.facts.eos_token_id, *(named if isinstance(named, list) else [named])]
    return [token_id for token_id in listed if isinstance(token_id, int)]


def _busy(what: str) -> HttpError:
    return HttpError(f"The queue is full, with {what}. Try again soon.", status=429, code="queue_full")


def _default_cache_bytes(model: Model) -> int:
    """A token's keys and values grow with the model."""
    weights = model.folder / WEIGHTS_FILE
    wanted = 2 * weights.stat().st_size if weights.exists() else 0
    wanted = min(max(wanted, _SMALLEST_DEFAULT_CACHE), _LARGEST_DEFAULT_CACHE)
    return min(wanted, psutil.virtual_memory().available // 4)
