"""Each kernel against its formula in float64, over odd shapes and trees."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.slow
seeds = st.integers(0, 2**32)
many = settings(max_examples=60)


def normal(random, *shape, spread=1):
    return random.normal(0, spread, shape).astype(np.float32)


def forest(random, width):
    """Each column's subtree end and depth. Some are long chains, and some are bushes."""
    ends, depths, path, stay = (
        np.zeros(width, np.int64),
        np.zeros(width, np.int64),
        [],
        random.choice([0.5, 0.9, 0.99, 1]),
    )
    for column in range(width):
        path = path[: len(path) if random.random() < stay else random.integers(len(path) + 1)] + [column]
        ends[path], depths[column] = column + 1, len(path) - 1
    return ends, depths


def attention(queries, keys, values, scale, softcap, bias, sinks=None):
    """`bias` is [rows, heads, queries, keys], or broadcasts to that."""
    queries, keys, values = (torch.tensor(x).double().transpose(1, 2) for x in (queries, keys, values))
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = queries @ keys.mT * scale
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + torch.tensor(bias)
    if sinks is not None:
        scores = torch.cat([scores, torch.tensor(sinks).double()[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return (scores.softmax(-1)[..., : keys.shape[2]] @ values).transpose(1, 2).numpy()


def factors(random, width, key_count):
    rows, kv_heads, group = random.integers(1, 3), random.integers(1, 3), random.choice([1, 1, 2, 3, 7])
    size, value_size = random.choice([1, 5, 16, 23, 64, 80], 2)
    queries = normal(random, rows, width, kv_heads * group, size, spread=2)
    keys, values = (normal(random, rows, key_count, kv_heads, own) for own in (size, value_size))
    return queries, keys, values, float(np.float32(size**-0.5)), float(random.choice([0, 0, 2, 50]))


@many
@given(seeds)
def test_tree_attention(run, seed):
    random = np.random.default_rng(seed)
    width, capacity = random.choice([1, 2, 17, 49, 64, 131, 200]), random.choice([0, 0, 1, 70])
    queries, keys, values, scale, softcap = factors(random, width, capacity + width)
    rows, heads = len(queries), queries.shape[2]
    window, chunk = random.choice([0, 0, 1, 7, 60]), random.choice([0, 0, 0, 5, 50])
    sinks = normal(random, heads, spread=3) if random.random() < 0.3 else None
    past_starts, past_ends, past_depths = places = random.integers(width + 1, size=(3, rows, capacity))
    places[:2, :, : random.integers(capacity + 1)] = np.reshape([0, random.choice([0, width])], (2, 1, 1))
    ends, depths = np.stack([forest(random, width) for _ in range(rows)], axis=1)
    depths += past_depths.max(initial=0)

    columns = np.arange(width)
    in_batch = (columns <= columns[:, None]) & (columns[:, None] < ends[:, None])
    in_past = (past_starts[:, None] <= columns[:, None]) & (columns[:, None] < past_ends[:, None])
    visible = np.concatenate([in_past, in_batch], -1)
    own, other = depths[..., None], np.concatenate([past_depths, depths], -1)[:, None]
    visible &= (own - other < (window or np.inf)) & (own // (chunk or 10**9) == other // (chunk or 10**9))
    expected = attention(queries, keys, values, scale, softcap, np.where(visible, 0, -np.inf)[:, None], sinks)

    past = [*(x[:, :capacity].swapaxes(1, 2) for x in (keys, values)), places] if capacity else []
    new = [x[:, capacity:] for x in (keys, values)]
    (found,) = run("TreeAttention", queries, *new, [scale, softcap], ends, depths, [window, chunk], sinks, *past)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@many
@given(seeds)
def test_biased_attention(run, seed):
    random = np.random.default_rng(seed)
    width, key_count = random.choice([1, 3, 16, 50, 133], 2)
    queries, keys, values, scale, softcap = factors(random, width, key_count)
    whole = (len(queries), queries.shape[2], width)
    biases = [
        normal(random, *(random.choice([1, size]) for size in whole), key_count) for _ in range(random.integers(3))
    ]
    for bias in biases[:1]:  # a mask, under which some query may see nothing
        bias[random.random(bias.shape) < 0.4] = np.finfo(np.float32).min
    (found,) = run("BiasedAttention", queries, keys, values, [scale, softcap], *biases)
    expected = attention(queries, keys, values, scale, softcap, sum(biases, np.zeros(1)))
    np.testing.assert_allclose(found, expected, atol=1e-5)


STEPS = [
    lambda x: x,
    lambda x: torch.nn.functional.layer_norm(x, x.shape[1:], eps=0.25),
    lambda x: torch.nn.functional.rms_norm(x, x.shape[1:], eps=0.25),
    torch.nn.functional.gelu,
    lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    torch.nn.functional.silu,
]


@many
@given(seeds)
def test_activate(run, seed):
    random = np.random.default_rng(seed)
    tokens, width, step = random.choice([0, 1, 37]), random.choice([1, 16, 53]), random.integers(3, len(STEPS))
    x = normal(random, tokens, width, spread=random.choice([0.01, 2, 100]))
    bias, gated = (own if random.random() < 0.5 else None for own in (normal(random, width), normal(random, *x.shape)))
    expected = STEPS[step](torch.tensor(x.astype(float) + (0 if bias is None else bias))).numpy()
    np.testing.assert_allclose(
        run("Activate", x, [step], bias, gated)[0], expected * (1 if gated is None else gated), 1e-6, 2e-6
    )


@many
@given(seeds)
def test_round(run, seed):
    random = np.random.default_rng(seed)
    tokens, block, step = random.choice([0, 1, 5, 37]), 2 ** random.integers(6), random.integers(len(STEPS))
    width = block * random.choice([1, 3, 8, 21])
    x, factor = normal(random, tokens, width, spread=random.choice([1, 30])) + 1, normal(random, width)
    gated, shift = (own if random.random() < 0.5 else None for own in (normal(random, tokens, width), factor[::-1]))
    spiky = random.integers(width, size=random.integers(17))
    values, scales, exact = run("Round", x, factor, [step, block], [0.25], gated, shift, spiky)

    balanced = STEPS[step](torch.tensor(x).double()).numpy() * (1 if gated is None else gated) * factor
    balanced += 0 if shift is None else shift
    signs = np.array([[(-1) ** (row & column).bit_count() for column in range(block)] for row in range(block)])
    rotated = (balanced.reshape(-1, block) @ signs / block**0.5).reshape(tokens, width)
    np.testing.assert_allclose(exact, np.pad(balanced[:, spiky], ((0, 0), (0, 1)), constant_values=1), 1e-5, 2e-5)
    np.testing.assert_allclose(scales * 127, np.abs(rotated).max(axis=1), 1e-5, 2e-5)
    error = np.abs((values - 128.0) * scales[:, None] - rotated)
    assert (error <= 0.501 * scales[:, None] + 2e-5).all()


@many
@given(seeds)
def test_unround(run, seed):
    random = np.random.default_rng(seed)
    tokens, columns, count = random.choice([0, 1, 6, 67]), random.choice([1, 15, 16, 81]), random.choice([0, 1, 17])
    sums = random.integers(-(2**26), 2**26, (tokens, columns), np.int32)
    scales, column_scales = normal(random, tokens, spread=1e-4), normal(random, columns, spread=1e-4)
    offsets, exact, weights = normal(random, columns), normal(random, tokens, count), normal(random, count, columns)
    expected = sums * np.outer(scales.astype(float), column_scales) + (
        exact.astype(float) @ weights if count else offsets
    )
    (found,) = run("Unround", sums, scales, column_scales, *([None, exact, weights] if count else [offsets]))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@many
@given(seeds)
def test_the_heads_reductions(run, seed):
    random = np.random.default_rng(seed)
    positions, widths = random.choice([0, 1, 19]), random.choice([1, 7, 16, 65, 2048], random.integers(1, 5))
    logits = normal(random, positions, widths.sum(), spread=random.choice([0.1, 30])) + 100
    logits = logits.round() if random.random() < 0.3 else logits  # with ties
    logits[:, 1:][random.random(logits[:, 1:].shape) < random.choice([0, 0.3, 1])] = -np.inf
    tiles, wide = np.split(logits, widths.cumsum()[:-1], axis=1), logits.astype(float)
    for tile in tiles:
        largest, minus_log_sum = run("Summarise", tile)[0].astype(float).T
        np.testing.assert_array_equal(largest, tile.max(axis=1))
        np.testing.assert_allclose(largest - minus_log_sum, torch.tensor(tile).double().logsumexp(1), 0, 2e-6)

    largest = logits.max(axis=1, keepdims=True)
    z = ((wide - largest) * 0.5).clip(-1e3)
    moments = np.stack([(np.exp(z) * z**power).sum(axis=1) for power in range(3)], axis=1)
    np.testing.assert_allclose(run("Moments", largest, [0.5], *tiles)[0], moments, 5e-6, 1e-30)

    k = random.choice([1, random.integers(widths.sum()) + 1])
    order = np.argsort(-wide, axis=1, kind="stable")[:, :k]
    top_logits, top_ids = run("Top", [k], *tiles)
    assert top_ids.tolist() == order.tolist()
    np.testing.assert_array_equal(top_logits, np.take_along_axis(logits, order, axis=1))

    indices = random.integers(positions or 1, size=2 * positions)
    ids = random.integers(widths.sum(), size=(len(indices), 3))
    picked = logits[indices[:, None], ids]
    np.testing.assert_array_equal(run("Pick", indices, ids, *tiles)[0], picked)
    ranks = 1 + (logits[indices] > picked[:, :1]).sum(axis=1)
    np.testing.assert_array_equal(run("Ranks", indices, picked[:, :1], *tiles)[0], ranks)


def good_calls():
    """For each kernel, inputs that it takes."""
    random = np.random.default_rng(0)
    ends, depths = (np.tile(own, (2, 1)) for own in forest(random, 5))
    factors = [normal(random, 2, 5, heads, 3) for heads in (4, 2, 2)] + [np.float32([1, 0])]
    past = [normal(random, 2, 2, 7, 3), normal(random, 2, 2, 7, 3), random.integers(6, size=(3, 2, 7))]
    x, row, column = normal(random, 3, 8), normal(random, 8), normal(random, 3, 1)
    return {
        "TreeAttention": [*factors, ends, depths + 7, np.int64([3, 0]), normal(random, 4), *past],
        "BiasedAttention": [*factors, normal(random, 2, 1, 5, 5), normal(random, 1, 4, 1, 5)],
        "Activate": [x, np.int64([3]), row, x],
        "Round": [x, row, np.int64([1, 8]), np.float32([1e-5]), x, row, np.int64([0, 7])],
        "Unround": [x.astype(np.int32), column[:, 0], row, row, column, row[None]],
        "Summarise": [x],
        "Moments": [column + 9, np.float32([1]), x, x],
        "Ranks": [np.int64([0, 2, 2]), column, x, x],
        "Top": [np.int64([16]), x, x],
        "Pick": [np.int64([0, 2]), np.int64([[15], [0]]), x, x],
    }


def spoilt(array):
    """Each way to get one input wrong, and whether that must be an error."""
    yield None, False
    yield array[0], True
    if array.ndim < 4:
        yield array[None], True
    for axis in range(array.ndim):
        for size in (0, array.shape[axis] + 1, array.shape[axis] - 1):
            yield np.resize(array, [*array.shape[:axis], size, *array.shape[axis + 1 :]]), False
    if array.dtype == np.int64:
        yield np.full_like(array, -1), True
        yield np.full_like(array, 2**62), False
    elif array.dtype == np.float32:
        yield from ((np.full_like(array, odd), False) for odd in (np.nan, np.inf, -np.inf))


@pytest.mark.parametrize("name", good_calls())
def test_a_bad_input_is_an_error_and_never_a_crash(run, name):
    """Some of these are other good calls. The sanitizer ends the driver if one that is taken reads out of bounds."""
    inputs = good_calls()[name]
    assert all(np.isfinite(output).all() for output in run(name, *inputs))
    for index, array in enumerate(inputs):
        for other, must_fail in spoilt(array):
            try:
                run(name, *inputs[:index], other, *inputs[index + 1 :])
            except run.Error:
                continue
            assert not must_fail, (index, other)


@pytest.mark.parametrize(
    ("name", "index"), [("TreeAttention", 1), ("BiasedAttention", 0), ("Activate", 0), ("Round", 0), ("Summarise", 0)]
)
def test_a_nan_is_never_lost(run, name, index):
    """That is how damaged weights show."""
    inputs = good_calls()[name]
    inputs[index].flat[-2] = np.nan
    assert any(np.isnan(output).any() for output in run(name, *inputs))
