"""Fine-tune in onnxruntime-training, and end with an ordinary exported folder."""

import dataclasses
import itertools
import json
import logging
import math
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError, require, require_torch
from onnxloss.graph.training import AdamW
from onnxloss.jobs import export
from onnxloss.runtime.session import RunOptions
from onnxloss.scoring import tensors
from onnxloss.scoring.model import as_documents
from onnxloss.scoring.tensors import Tensors
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.scoring.totals import exp
from onnxloss.store import layouts, manifest, staging
from onnxloss.store.manifest import ExportOptions
from onnxloss.training import artifacts, data, loop, range_test
from onnxloss.training.loop import Settings
from onnxloss.training.trainer import LAST, Trainer

status = logging.getLogger("onnxloss.status")
_DEFAULT_BLOCK = 128
_HELD_OUT_BLOCKS = 64
_RUN = "run.json"


@dataclass(frozen=True)
class Trained:
    output: Path
    losses: list[float]  # one for each step
    held_out_before: float | None  # perplexity
    held_out_after: float | None
    skipped_batches: int
    resumed_from: int
    seconds: float


@dataclass(frozen=True)
class _Start:
    """A model and data that have passed every check that needs no export."""

    model: Any
    tokenizer: Any
    trainable: list[str]
    fingerprint: str
    given: Iterable[Any]
    is_text: bool
    settings: Settings
    run: RunOptions


def train(
    model: Any,
    corpus: Any,
    output: str | Path,
    *,
    tokenizer: Any = None,
    provider: str = "cpu",
    threads: int | None = None,
    trust_remote_code: bool = False,
    progress: bool = False,
    **settings: Any,
) -> Trained:
    """Fine-tune on texts, or on an iterable of dict batches. docs/training.md lists the settings."""
    output, began = Path(output), time.perf_counter()
    if isinstance(model, str | Path) and Path(model).resolve() == output.resolve():
        raise OnnxLossError(f"{output} is the model that training starts from. Choose another -o.")
    staging.own_files(output)
    start = _start(model, corpus, _settings(settings), RunOptions(provider, threads), tokenizer, trust_remote_code)
    work = output.resolve().with_name(f"{output.resolve().name}.checkpoints")
    with staging.lock(work / _RUN):
        _prepare(start, work)
        trainer = Trainer(work, threads)
        done = loop.Progress(**trainer.notes or {})
        try:
            source, held_out, steps = _data(start, work)
            if resumed := len(done.losses):
                status.info("Resuming after step %d.", resumed)
            elif held_out:
                done.held_out_before = exp(trainer.evaluate(held_out))
            loop.run(trainer, source, dataclasses.replace(start.settings, steps=steps), done, progress)
        except OnnxLossError:
            if not done.losses:  # the data is at fault, and there is nothing to resume
                shutil.rmtree(work)
            raise
        if steps is not None and len(done.losses) < steps:
            status.warning("The batches ran out after %d of %d steps.", len(done.losses), steps)
        if source.skipped:
            status.warning("Skipped %d batch(es) with no target.", source.skipped)
        after = exp(trainer.evaluate(held_out)) if held_out else None
        arrays = {name: parameter.data.copy() for name, parameter in trainer.parameters().items()}
        del trainer
        _publish(start, arrays, output)
        shutil.rmtree(work)
    seconds = time.perf_counter() - began
    return Trained(output, done.losses, done.held_out_before, after, source.skipped, resumed, seconds)


def find_lr(
    model: Any,
    corpus: Any,
    *,
    plot: str | Path | None = None,
    tokenizer: Any = None,
    provider: str = "cpu",
    threads: int | None = None,
    trust_remote_code: bool = False,
    progress: bool = False,
    **settings: Any,
) -> range_test.RangeTest:
    """Run a learning-rate range test on a throwaway copy of the weights."""
    if plot is not None:
        require("plot", "The plot", "matplotlib")
    chosen = _settings({**settings, "steps": settings.get("steps") or range_test.STEPS, "held_out": 0})
    start = _start(model, corpus, chosen, RunOptions(provider, threads), tokenizer, trust_remote_code)
    with tempfile.TemporaryDirectory() as scratch:
        _prepare(start, work := Path(scratch) / "work")
        source, _, steps = _data(start, work)
        return range_test.run(Trainer(work, threads), source, steps or 0, Path(plot) if plot else None, progress)


def _settings(given: dict[str, Any]) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings)]
    if unknown := sorted(given.keys() - set(known)):
        raise OnnxLossError(f"Training has no setting {unknown[0]!r}. It has: {', '.join(known)}.")
    return Settings(**given)


def _start(model: Any, corpus: Any, settings: Settings, run: RunOptions, tokenizer: Any, trust: bool) -> _Start:
    if run.kind != "cpu":
        raise OnnxLossError("Training runs on the CPU only: the train extra is the CPU wheel. Use --provider cpu.")
    artifacts.require_runtime()
    require_torch("Training")
    given, is_text = _peek(corpus)
    from onnxloss.exporters import source, weights
    from onnxloss.exporters import tokenizer as tokenizers
    from onnxloss.exporters.quiet import quiet

    patterns = [settings.trainable] if isinstance(settings.trainable, str) else list(settings.trainable or ())
    with quiet():
        words = tokenizers.load(source.Origin(model, None, trust), tokenizer)
        if isinstance(model, str | Path) and (folder := layouts.our_folder(Path(model))):
            record = manifest.read(folder)
            patterns = patterns or record.trainable
            if (model := weights.rebuild(folder, record)) is None:
                raise OnnxLossError(f"{folder} does not hold all of its source's fp32 weights. Train from that source.")
        model = source.load(source.Origin(model, None, trust))
    if is_text and words is None:
        raise OnnxLossError("The model has no tokenizer, so it cannot train on text. Pass --tokenizer.")
    context = source.context(model)
    if context is not None and (settings.block or 0) > context:
        raise OnnxLossError(f"A block of {settings.block:,} is past the model's context. Use {context:,} or less.")
    settings = dataclasses.replace(settings, block=settings.block or min(_DEFAULT_BLOCK, context or _DEFAULT_BLOCK))
    trainable = export.trainable_parameters(model, patterns)
    return _Start(model, words, trainable, source.fingerprint(model), given, is_text, settings, run)


def _peek(corpus: Any) -> tuple[Iterable[Any], bool]:
    """The corpus, still whole, and whether it is text."""
    given = as_documents(corpus)
    remaining = iter(given)
    first = next((item for item in remaining if not isinstance(item, str) or item.strip()), None)
    if first is None:
        raise OnnxLossError("The corpus is empty. Give some text, or batches with input_ids.")
    if isinstance(first, str):
        return [first, *remaining], True
    return itertools.chain([first], remaining) if isinstance(given, Iterator) else given, False


def _prepare(start: _Start, work: Path) -> None:
    """Export into `work` and add the training files, unless an earlier try of this very run did."""
    settings = {name: value for name, value in vars(start.settings).items() if name not in ("save_every", "trainable")}
    identity = {"model": start.fingerprint, "trainable": start.trainable, **settings}
    if (work / _RUN).exists():
        before = json.loads((work / _RUN).read_text())
        if not (changed := [name for name in identity if identity[name] != before.get(name)]):
            return
        if (work / LAST).exists():
            raise OnnxLossError(
                f"{work} holds a run with another {', '.join(changed)}. Remove it to start again, or choose another -o."
            )
    with staging.staged_folder(work) as folder:
        export.write(export.Job(start.model, ExportOptions(), start.run, start.tokenizer), folder)
        record = manifest.read(folder)
        optimizer = AdamW(start.settings.weight_decay, start.settings.clip)
        artifacts.write(folder, record, folder, start.trainable, optimizer, shared=True)
        (folder / _RUN).write_text(json.dumps(identity))
        manifest.write(folder, record)


def _data(start: _Start, work: Path) -> tuple[data.Steps, list[Tensors], int | None]:
    """The steps' batches, the held-out ones, and how many steps there will be, if that is known."""
    settings, facts = start.settings, manifest.read(work).model
    if not start.is_text:
        source = data.Steps(start.given, facts, settings.accumulate, repeat=settings.steps is not None)
        if settings.steps is not None or not isinstance(start.given, Sized):
            return source, [], settings.steps
        counter = data.Steps(start.given, facts, settings.accumulate, repeat=False)
        return source, [], sum(1 for _ in iter(counter.take, [])) or None
    words = Tokenizer(work / manifest.TOKENIZER, facts)
    blocks = data.Blocks(
        start.given, words, facts.eos_token_id, settings.block or 0, settings.held_out, _HELD_OUT_BLOCKS
    )
    source = data.Steps(blocks.batches(settings.batch_size, settings.seed), facts, settings.accumulate, repeat=False)
    held_out = [tensors.read({"input_ids": block}, facts) for block in blocks.held_out]
    one_pass = math.ceil(len(blocks.train) / settings.batch_size / settings.accumulate)
    return source, held_out, settings.steps or one_pass


def _publish(start: _Start, arrays: dict[str, Any], output: Path) -> None:
    from onnxloss.exporters import weights
    from onnxloss.exporters.quiet import quiet

    weights.assign(start.model, arrays)
    with staging.staged_folder(output) as folder:
        export.write(export.Job(start.model, ExportOptions(), start.run, start.tokenizer), folder)
        with quiet():
            weights.save(start.model, folder)
        record = manifest.read(folder)
        source = dataclasses.replace(record.source, name=None, revision=None)
        manifest.write(folder, dataclasses.replace(record, source=source))
