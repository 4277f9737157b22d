"""Work out in NumPy, from a device's own log-probabilities, all else that its head gives.

The losses are compared with the truth elsewhere. This ties ranks, entropy and the rest to those, in any precision.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxloss.graph.contract import Reduction
from onnxloss.runtime.question import LOG_PROBS, Question
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.request import Request

_NEAR = 2e-3  # nats. Two logits that are nearer than this may come in either order.
_TOP_K = 5


def wrong_outputs(engine: Engine, requests: Sequence[Request]) -> Iterator[str]:
    """The names of those that are. Each head reads the same hidden states."""
    runner, vocab_size = engine.runner, engine.facts.vocab_size
    parts = [part for request in requests for part in request.parts()]
    _, states = next(engine.run_batches(parts, runner.run_bodies))
    targets = np.arange(min(len(states.target_ids), runner.slice_size(Reduction.LOG_PROBS)))
    whole = runner.run_head(states, targets, LOG_PROBS)
    log_probs = whole["log_probs"].astype(np.float64)
    probabilities = np.exp(log_probs)

    def of(ids: np.ndarray) -> np.ndarray:
        """NaN for an id that is none of the model's."""
        columns = ids.reshape(len(targets), -1)
        found = np.take_along_axis(log_probs, columns.clip(0, vocab_size - 1), axis=1)
        return np.where((columns >= 0) & (columns < vocab_size), found, np.nan)

    def near(found: np.ndarray, expected: np.ndarray) -> bool:
        return np.allclose(found.reshape(expected.shape), expected, rtol=0, atol=_NEAR)

    own = of(states.target_ids[targets])
    best = -np.sort(-log_probs, axis=1)[:, :_TOP_K]
    lowest_rank, highest_rank = 1 + (log_probs > own + _NEAR).sum(axis=1), (log_probs >= own - _NEAR).sum(axis=1)
    odd_ids = (np.arange(vocab_size) % 2).astype(np.float32)[:, None]
    candidates = np.stack([np.arange(len(targets)) % vocab_size, vocab_size - 1 - states.target_ids[targets]], axis=1)
    finite_log_probs = np.maximum(log_probs, -1e30)
    entropy = -(probabilities * finite_log_probs).sum(axis=1)
    variance = (probabilities * np.square(finite_log_probs + entropy[:, None])).sum(axis=1)
    is_right = {
        "loss": lambda loss: near(loss, -own),
        "greedy": lambda greedy: np.where(greedy, lowest_rank == 1, highest_rank > 1).all(),
        "rank": lambda rank: ((lowest_rank <= rank) & (rank <= highest_rank)).all(),
        "log_prob": lambda found: near(found, own),
        "entropy": lambda found: near(found, entropy),
        "variance": lambda found: near(np.sqrt(found), np.sqrt(variance)),
        "argmax": lambda ids: near(of(ids), best[:, :1]),
        "top_ids": lambda ids: near(of(ids), best),
        "top_log_probs": lambda found: near(found, best),
        "candidate_log_probs": lambda found: near(found, of(candidates)),
        "set_log_probs": lambda found: near(np.exp(found), probabilities @ odd_ids),
    }
    if not near(probabilities.sum(axis=1), np.ones(len(targets))) or not is_right["loss"](whole["loss"]):
        yield "loss"
    for reduction in (reduction for reduction in Reduction if reduction is not Reduction.LOG_PROBS):
        question = Question(reduction, best.shape[1], odd_ids, candidate_ids=candidates)
        runner.close_other_heads()
        yield from (
            name for name, found in runner.run_head(states, targets, question).items() if not is_right[name](found)
        )
