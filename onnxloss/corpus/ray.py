"""Scoring on Ray Data, with one session for each actor."""

import contextlib
import itertools
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss import progress
from onnxloss.corpus import chunks
from onnxloss.corpus.chunks import Chunk, Figures, Task
from onnxloss.errors import OnnxLossError, first_line, require
from onnxloss.runtime.session import RunOptions
from onnxloss.scoring import rows
from onnxloss.scoring.model import Model

_WAVE = 2048  # chunks in the driver's memory at a time


class _Worker:
    def __init__(self, folder: Path, options: RunOptions, task: Task) -> None:
        self._arguments, self._task = (folder, options), task
        self._model: Model | None = None

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, Any]:
        return {"index": batch["index"], "result": np.array([self._score(x) for x in batch["pairs"]], object)}

    def _score(self, pairs: str) -> str:
        try:
            self._model = model = self._model or Model(*self._arguments)
            limit = model.manifest.model.context
            prepared = rows.prepare(model.tokenizer, limit, json.loads(pairs), self._task.options)
            return json.dumps(chunks.score(model, self._task, prepared))
        except OnnxLossError as error:  # as data, so that it reaches the user without Ray's traceback
            return json.dumps(str(error))


def score_on_cluster(
    address: str, model: Model, task: Task, source: Iterable[Chunk], advance: progress.Advance
) -> Iterator[tuple[Chunk, Figures]]:
    """Score chunks in order. Ray restarts a worker that dies, and runs its chunk again."""
    require("ray", "--ray", "ray", "pyarrow")
    run = model.engine.runner.options
    threads = run.threads or 1
    options = RunOptions(run.kind, threads, run.batch_tokens, run.tf32)
    remaining = iter(source)
    with _connected(address) as ray:
        gpus = int(run.kind == "cuda")
        resources = ray.cluster_resources()
        actors = int(resources.get("GPU", 0) if gpus else resources.get("CPU", 0) // threads)
        if not actors:
            need = "a GPU" if gpus else f"{threads} CPU(s)"
            raise OnnxLossError(f"The Ray cluster has no room for a worker with {need}. Add nodes, or lower --threads.")
        while wave := list(itertools.islice(remaining, _WAVE)):
            items = [{"index": index, "pairs": json.dumps(chunk.pairs)} for index, chunk in enumerate(wave)]
            scored = ray.data.from_items(items, override_num_blocks=len(items)).map_batches(
                _Worker,
                fn_constructor_args=(model.folder, options, task),
                batch_size=None,
                compute=ray.data.ActorPoolStrategy(size=min(actors, len(items))),
                num_cpus=threads,
                num_gpus=gpus,
            )
            for row in scored.iter_rows():
                if isinstance(figures := json.loads(row["result"]), str):
                    raise OnnxLossError(f"On a Ray worker: {figures}")
                advance(len(figures))
                yield wave[row["index"]], figures


@contextlib.contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    verbose = progress.is_verbose()
    if not verbose:
        os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    import ray

    # Ray reports a dead worker on standard output, where the rows go.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            local = {"include_dashboard": False} if address == "local" else {}
            ray.init(address, log_to_driver=verbose, logging_level="info" if verbose else "error", **local)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise OnnxLossError(
                f"Cannot reach Ray at {address}: {first_line(error)} Check it, or use local."
            ) from error
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = context.print_on_execution_start = False
        if not verbose:
            logging.getLogger("ray.data").setLevel(logging.ERROR)
        try:
            yield ray
        finally:
            ray.shutdown()
