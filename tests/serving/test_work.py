"""The scheduler and its cache, without HTTP."""

import contextlib
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxloss.errors import OnnxLossError, OutOfMemoryError
from onnxloss.graph.contract import Reduction
from onnxloss.options.models import RunOptions
from onnxloss.runtime.backends.others import OTHER
from onnxloss.runtime.question import LOSS, Question
from onnxloss.runtime.runner import Runner
from onnxloss.scoring.request import Request
from onnxloss.serving.metrics import Metrics
from onnxloss.serving.work.cached_step import Cache
from onnxloss.serving.work.queries import Query, Ticket
from onnxloss.serving.work.scheduler import Scheduler
from support import truth

QUESTIONS = [LOSS, Question(Reduction.RANKED, 3), Question(Reduction.DISTRIBUTION, 2, temperature=0.5)]


@pytest.fixture(scope="module", params=["gpt2", "mistral", "mistral in standard operators"])
def made_and_runner(request):
    made = request.getfixturevalue(request.param.split()[0])
    tuned_for = OTHER if "standard" in request.param else None
    runner = Runner(made.folder, made.model.manifest, RunOptions(threads=2), tuned_for)
    return made, Runner(made.folder, made.model.manifest, runner.options, runner.backend.with_lowering(with_past=True))


@pytest.fixture(scope="module")
def runner(gpt2):
    plain = Runner(gpt2.folder, gpt2.model.manifest, RunOptions())
    return Runner(gpt2.folder, gpt2.model.manifest, plain.options, plain.backend.with_lowering(with_past=True))


@contextlib.contextmanager
def working(runner, cache_bytes=2**24, step_tokens=256):
    """Gives the cache, and a function that submits tickets so that one step finds them all."""
    cache = Cache(runner, Metrics(), cache_bytes, step_tokens)
    scheduler = Scheduler(cache.new_step, step_tokens)

    def submit(*query_lists):
        tickets = list(map(Ticket, query_lists))
        with scheduler._changed:
            for ticket in tickets:
                scheduler.submit(ticket)
        return tickets

    with contextlib.closing(scheduler):
        yield cache, submit


def wait(tickets):
    for ticket in tickets:
        ticket.done.result(timeout=60)


def scoring(ids, question=LOSS):
    return Query(Request.next_tokens(np.array(ids)), question)


def count(cache, name):
    return cache.metrics.registry.get_sample_value(f"onnxloss_{name}_total")


def assert_right(made, query):
    request, question = query.request, query.question
    logits = truth.logits(made.torch, request.ids)[request.positions]
    own = np.arange(len(logits)), request.targets
    np.testing.assert_allclose(query.values["loss"], -logits.log_softmax(-1)[own], atol=1e-4)
    if question is not LOSS:
        expected = (logits / question.temperature).log_softmax(-1)
        np.testing.assert_allclose(query.values["log_prob"], expected[own], atol=2e-4)
        np.testing.assert_allclose(query.values["top_log_probs"], expected.topk(question.top_k).values, atol=2e-4)


@settings(max_examples=12)
@given(st.integers(0, 2**32))
def test_an_answer_depends_on_nothing_that_is_in_flight_or_cached(made_and_runner, seed):
    made, runner = made_and_runner
    random = np.random.default_rng(seed)
    seen = [random.integers(3, 300, 150)]

    def some_query():
        earlier = seen[random.integers(len(seen))]
        ids = np.concatenate(
            [earlier[: random.integers(len(earlier) + 1)], random.integers(3, 6, random.choice([1, 3, 90]))]
        )
        seen.append(ids := ids[: random.choice([2, 160, 160, 160])])
        positions = np.flatnonzero(random.random(len(ids)) < random.choice([0.2, 1]))
        positions = positions if len(positions) else np.array([0])
        targets = np.where(random.random(len(positions)) < 0.9, np.append(ids, 7)[positions + 1], 8)
        return Query(Request(ids, positions, targets), QUESTIONS[random.integers(3)])

    cache_bytes = random.choice([1, 10**5, 10**7])
    with working(runner, cache_bytes, step_tokens=random.choice([8, 100, 400])) as (cache, submit):
        queries = [[[some_query() for _ in range(random.integers(1, 4))] for _ in range(3)] for _ in range(3)]
        for together in queries:
            wait(submit(*together))
    assert cache.tree.bytes <= cache_bytes
    for query in (query for together in queries for ticket in together for query in ticket):
        assert_right(made, query)


def test_nothing_is_computed_twice(runner):
    prefix = list(range(10, 110))
    texts = [[*prefix, 5, 6, 7], [*prefix, 8, 9], [*prefix, 5, 3, 4]]
    with working(runner) as (cache, submit):
        wait(submit([scoring(texts[0])], [scoring(texts[1])]))
        assert (count(cache, "batches"), count(cache, "tokens_computed")) == (1, 100 + 2 + 1)
        assert count(cache, "targets_computed") == 99 + 3 + 2
        wait(submit(list(map(scoring, texts))))
        assert (count(cache, "tokens_computed"), count(cache, "targets_computed")) == (104, 106)
        wait(submit([scoring(texts[0], QUESTIONS[1])]))  # another question needs only the head
        assert (count(cache, "tokens_computed"), count(cache, "targets_computed")) == (104, 106 + 102)


def test_texts_that_are_larger_than_the_cache_are_read_once(runner):
    with working(runner, cache_bytes=1, step_tokens=32) as (cache, submit):
        wait(submit(*([scoring(range(start, start + 150))] for start in (3, 4, 5))))
    assert count(cache, "tokens_computed") == 3 * 149


@pytest.mark.parametrize("cache_bytes", [1, 2**24])
def test_a_short_request_passes_long_ones(runner, cache_bytes):
    order = []
    with working(runner, cache_bytes, step_tokens=64) as (_, submit):
        long = [[scoring(range(start, start + 150)) for start in range(first, first + 9)] for first in (3, 30)]
        short = Query(
            Request.next_tokens(np.arange(200, 210)), LOSS, lambda _: order.extend(q.is_over for q in long[0])
        )
        wait(submit(*long, [short]))
    assert order and not any(order)


def test_a_request_of_a_few_steps_does_not_wait_for_a_long_one_that_fills_the_cache(gpt2, runner):
    def go_on(_):
        steps.append(brief.is_over)
        return Request.next_tokens(np.arange(3, 5 + len(steps))) if len(steps) < 100 else None

    steps, brief = [], scoring(range(200, 290))
    with working(runner, cache_bytes=1, step_tokens=32) as (_, submit):
        wait(submit([Query(Request.next_tokens(np.arange(3, 5)), LOSS, go_on, growth=100)], [brief]))
    assert steps.index(True) < 6
    assert_right(gpt2, brief)


def test_a_cancelled_request_stops_being_computed(runner):
    has_begun, may_go_on = threading.Event(), threading.Event()

    def pause(_):
        has_begun.set()
        may_go_on.wait(60)

    with working(runner, step_tokens=64) as (cache, submit):
        first = Query(Request.next_tokens(np.arange(3, 9)), LOSS, pause)
        (ticket,) = submit([first, *(scoring(range(start, start + 150)) for start in range(20, 60))])
        assert has_begun.wait(60) and ticket.done.cancel()
        may_go_on.set()
        wait(submit([scoring([1, 2, 3])]))
    assert count(cache, "tokens_computed") < 100 and not cache.bookings.queries


@pytest.mark.parametrize("fault", ["nan", "error"])
def test_a_row_that_fails_takes_no_other_with_it(gpt2, runner, monkeypatch, fault):
    run_bodies = runner.run_bodies

    def spoilt(batches):
        all_states = run_bodies(batches)
        if any((batch.input_ids == 299).any() for batch in batches):
            if fault == "error":
                raise OnnxLossError("It broke.")
            all_states[0].head_inputs["hidden"][:] = np.nan
        return all_states

    monkeypatch.setattr(runner, "run_bodies", spoilt)
    good = [scoring([5, 6, 7, 8]), scoring([5, 6, 9, 9]), scoring([5, 6, 7, 10, 11])]
    with working(runner) as (_, submit):
        first, bad, last = submit([good[0]], [scoring([5, 6, 7, 299, 4])], [good[1]])
        wait([first, last, *submit([good[2]])])
        assert isinstance(bad.done.exception(), OnnxLossError)
    for query in good:
        assert_right(gpt2, query)


def test_a_shortage_of_memory_shrinks_only_the_steps_that_meet_it(gpt2, runner, monkeypatch):
    run_bodies, widest = runner.run_bodies, [40]

    def scarce(batches):
        if sum(batch.token_count for batch in batches) > widest[0]:
            raise OutOfMemoryError("Out of memory.")
        return run_bodies(batches)

    monkeypatch.setattr(runner, "run_bodies", scarce)
    with working(runner) as (cache, submit):
        wait(submit([query := scoring(range(3, 153))]))
        widest[0], batches = 1000, count(cache, "batches")
        wait(submit([scoring(range(4, 154))]))
        assert count(cache, "batches") == batches + 1
    assert_right(gpt2, query)
