"""Rows of many blocks: long texts, and trees of texts that branch anywhere."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxloss
from onnxloss.graph.contract import Span
from onnxloss.runtime import blocks
from onnxloss.scoring import batching
from onnxloss.scoring.request import Request
from onnxloss.scoring.tasks import causal
from support import tiny, truth

CONTEXT = 900
MODELS = {
    "full attention": ("llama", {}),
    "a window of several blocks, beside full attention": ("gemma2", {"sliding_window": 300}),
    "a window within a block": ("mistral", {"sliding_window": 50}),
    "chunks": ("llama4_text", {"attention_chunk_size": 200}),
}


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    @functools.cache
    def make(name):
        model_type, changes = MODELS[name]
        model = tiny.model(model_type, max_position_embeddings=CONTEXT, **changes)
        return model, onnxloss.load(onnxloss.export(model, tmp_path_factory.mktemp("long") / "model"))

    return make


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(0, 600), st.integers(2, 300)), min_size=1, max_size=5))
def test_texts_that_branch_from_one_stem(long_model, name, branches):
    model, loaded = long_model(name)
    random = np.random.default_rng(0)
    stem = random.integers(3, 300, CONTEXT)
    rows = [stem, *(np.concatenate([stem[:shared], random.integers(3, 300, own)]) for shared, own in branches)]
    for ids, answer in zip(rows, loaded.engine.answer([Request.next_tokens(ids) for ids in rows]), strict=True):
        np.testing.assert_allclose(answer["loss"], truth.losses(model, ids), atol=5e-5)


@pytest.mark.parametrize("span", [Span(), Span(window=4096), Span(chunk=8192)])
def test_the_masks_of_one_text_grow_with_its_length_and_not_its_square(span):
    layout = batching.Layout(batch_tokens=1024, row_tokens=1024, max_padding=0, packed=True)
    (planned,) = causal.TASK.plan([Request.next_tokens(np.zeros(32_768, np.int32))], layout)
    size = sum(array.nbytes for arrays in blocks.block_inputs(planned.batch, span).values() for array in arrays)
    assert size < 32_768 * 4 * 3 * blocks.BLOCK_SIZE
