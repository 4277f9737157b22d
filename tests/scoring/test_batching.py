"""Order, budget and neighbours change no score."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxloss
from onnxloss.errors import OutOfMemoryError
from onnxloss.runtime.backends.cpu import CPU
from onnxloss.runtime.backends.cuda import CUDA
from onnxloss.scoring import batching
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.request import Request
from onnxloss.scoring.tasks import causal
from support import truth

# Few distinct ids, so that prefixes, and whole requests, are often shared.
REQUESTS = st.lists(st.tuples(st.lists(st.integers(3, 5), min_size=1, max_size=40), st.integers(1, 12)), max_size=14)


def engine(made, batch_tokens, provider=CPU):
    result = Engine(made.model.engine.runner)
    result.layout = batching.Layout.of(made.model.manifest, provider, batch_tokens)
    return result


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
@given(drawn=REQUESTS, batch_tokens=st.sampled_from([1, 16, 100, 1024]), provider=st.sampled_from([CPU, CUDA]))
def test_every_request_gets_pytorchs_answer(exported, name, drawn, batch_tokens, provider):
    made = exported(name, add_bos=True) if name == "mistral" else exported(name)
    requests = [Request.next_tokens(np.array(ids), first) for ids, first in drawn]
    for (ids, first), answer in zip(drawn, engine(made, batch_tokens, provider).answer(requests), strict=True):
        np.testing.assert_allclose(answer["loss"], truth.losses(made.torch, ids)[first - 1 :], atol=2e-5)


def test_a_long_context_is_computed_once(mistral):
    random = np.random.default_rng(0)
    context = random.integers(3, 300, 150)
    requests = [Request.next_tokens(np.concatenate([context, [index, 7, 8, 9]]), 150) for index in range(300)]
    packer = engine(mistral, 256)
    assert [planned.batch.input_ids.shape for planned in causal.TASK.plan(requests, packer.layout)] == [
        (1, 150 + 300 * 3)
    ]
    for request, answer in list(zip(requests, packer.answer(requests), strict=True))[::50]:
        np.testing.assert_allclose(answer["loss"], truth.losses(mistral.torch, request.ids)[149:], atol=2e-5)


@pytest.mark.parametrize("packed", [True, False])
def test_mixed_lengths_are_hardly_padded(packed):
    random = np.random.default_rng(0)
    requests = [Request.next_tokens(random.integers(0, 50_000, length)) for length in random.integers(2, 400, 200)]
    layout = batching.Layout(batch_tokens=1024, row_tokens=1024, max_padding=0.04, packed=packed)
    fed = sum(planned.batch.input_ids.size for planned in causal.TASK.plan(requests, layout))
    assert fed < 1.04 * sum(request.target_count for request in requests)


def test_threads_share_one_model(gpt2):
    model = onnxloss.load(gpt2.folder)
    texts = [f"the cat sat {'on the mat ' * count}" for count in range(16)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda text: model.score([text, text + "!"])[0].nll, texts))
    assert found == pytest.approx([truth.losses(gpt2.torch, gpt2.words(t).input_ids).sum() for t in texts], abs=1e-3)


def test_out_of_memory_shrinks_the_batch_with_a_notice(gpt2):
    def small_device(batches, reduction):
        if sum(batch.input_ids.size for batch in batches) > 200:
            raise OutOfMemoryError("Out of memory.")
        return gpt2.model.engine.runner.run(batches, reduction)

    requests = [Request.next_tokens(np.random.default_rng(seed).integers(3, 300, 60)) for seed in range(12)]
    with pytest.warns(onnxloss.OnnxLossWarning, match="--batch-tokens"):
        answers = engine(gpt2, 1024).answer(requests, run_batches=small_device)
    for request, answer in zip(requests, answers, strict=True):
        np.testing.assert_allclose(answer["loss"], truth.losses(gpt2.torch, request.ids), atol=2e-5)
