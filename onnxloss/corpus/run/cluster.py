"""Score chunks on Ray Data, with one loaded model for each actor."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from onnxloss import grouping, notices, progress
from onnxloss.corpus.figures import dumps, loads
from onnxloss.corpus.read.fields import size_in_memory
from onnxloss.corpus.run import chunk_scoring
from onnxloss.corpus.run.chunk_scoring import ScoredChunks
from onnxloss.corpus.run.chunks import Bundle, Chunk
from onnxloss.corpus.spec import ScoreSpec
from onnxloss.errors import OnnxLossError, first_line, require
from onnxloss.scoring.model import Model

_CHUNKS_IN_MEMORY = 2048  # the driver sends this many, and waits for them before it reads more
_BYTES_IN_MEMORY = 2**30  # or as many as have this much in their fields


class _Worker:
    """Takes each chunk's bundles as a pickle, and gives back JSON: its `figures` and `notices`, or an `error`."""

    def __init__(self, make_model: Callable[[], Model], spec: ScoreSpec, allowed: frozenset[str]) -> None:
        self._make_model, self._spec, self._allowed = make_model, spec, allowed
        self._model: Model | None = None

    def __call__(self, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        replies = [dumps(self._score(pickle.loads(bundles))) for bundles in columns["bundles"]]
        return {"index": columns["index"], "reply": np.array(replies, object)}

    def _score(self, bundles: list[Bundle]) -> dict[str, Any]:
        try:
            with notices.gathering(self._allowed):
                if self._model is None:
                    self._model = self._make_model().open()  # each worker's device proves itself
                prepared = chunk_scoring.prepare(self._model, self._spec, bundles)
                figures = chunk_scoring.score(self._model, self._spec, prepared)
                return {"figures": figures, "notices": list(map(vars, notices.so_far()))}
        except OnnxLossError as error:  # as data, so that it reaches the user without Ray's traceback
            return {"error": str(error)}


def score(
    address: str, model: Model, spec: ScoreSpec, chunks: Iterable[Chunk], advance: progress.Advance
) -> ScoredChunks:
    """Score chunks in order. Ray restarts a worker that dies, and runs its chunk again."""
    require("ray", "--ray", "ray", "pyarrow")
    runner = model.engine.runner
    threads, on_gpu = runner.options.threads or 1, runner.backend.gpus > 0
    worker_options = dataclasses.replace(runner.options, provider=runner.backend.name, threads=threads)  # Ray picks N
    make_model = functools.partial(Model, model.folder, worker_options, model.prove)
    remaining = iter(chunks)
    with _connected(address) as ray:
        worker_count = _room_for_workers(ray.cluster_resources(), threads, on_gpu)
        while sent := _next_chunks(remaining):
            items = [{"index": index, "bundles": pickle.dumps(chunk.bundles)} for index, chunk in enumerate(sent)]
            replies = ray.data.from_items(items, override_num_blocks=len(items)).map_batches(
                _Worker,
                fn_constructor_args=(make_model, spec, notices.allowed()),
                batch_size=1,  # one chunk; with GPUs, Ray insists on a number
                compute=ray.data.ActorPoolStrategy(size=min(worker_count, len(items))),
                num_cpus=threads,
                num_gpus=int(on_gpu),
            )
            for item in replies.iter_rows():
                reply = loads(item["reply"])
                if "error" in reply:
                    raise OnnxLossError(f"On a Ray worker: {reply['error']}")
                notices.repeat(notices.Notice(**notice) for notice in reply["notices"])
                advance(len(reply["figures"]))
                yield sent[item["index"]], reply["figures"]


def _next_chunks(remaining: Iterator[Chunk]) -> list[Chunk]:
    def size(chunk: Chunk) -> int:
        return sum(size_in_memory(record.fields) for record in chunk.records)

    return next(grouping.by_size(itertools.islice(remaining, _CHUNKS_IN_MEMORY), size, _BYTES_IN_MEMORY), [])


def _room_for_workers(resources: dict[str, float], threads: int, on_gpu: bool) -> int:
    count = int(resources.get("GPU", 0) if on_gpu else resources.get("CPU", 0) // threads)
    if not count:
        need = "a GPU" if on_gpu else f"{threads} CPU(s)"
        raise OnnxLossError(f"The Ray cluster has no room for a worker with {need}. Add nodes, or lower --threads.")
    return count


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    """Yields the `ray` module, connected and quiet."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    verbose = progress.is_verbose()
    if not verbose:
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    import ray

    # Ray reports a dead worker on standard output, where the results go.
    with contextlib.redirect_stdout(sys.stderr):
        local_settings = {"include_dashboard": False} if address == "local" else {}
        try:
            ray.init(address, log_to_driver=verbose, logging_level="info" if verbose else "error", **local_settings)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise OnnxLossError(
                f"Cannot reach Ray at {address}: {first_line(error)} Check it, or use local."
            ) from error
        settings = ray.data.DataContext.get_current()
        settings.execution_options.preserve_order = True
        settings.enable_progress_bars = False
        settings.print_on_execution_start = False
        if not verbose:
            logging.getLogger("ray.data").setLevel(logging.ERROR)
        try:
            yield ray
        finally:
            ray.shutdown()
