"""Fine-tune in onnxruntime-training, and end with an ordinary exported folder.

A run works in OUTPUT.checkpoints/, which jobs/train_setup.py fills, and removes it once the output is written.
"""

import dataclasses
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss import notices
from onnxloss.errors import OnnxLossError
from onnxloss.jobs import train_setup
from onnxloss.jobs.export import exporting
from onnxloss.jobs.load import LoadOptions
from onnxloss.jobs.train_setup import Setup
from onnxloss.progress import status
from onnxloss.runtime.providers import RunOptions
from onnxloss.scoring.perplexity.totals import exp
from onnxloss.store import staging
from onnxloss.store.manifest import read_manifest, write_manifest
from onnxloss.training import loop, range_test
from onnxloss.training.range_test import RangeTest
from onnxloss.training.settings import TrainSettings
from onnxloss.training.trainer import Trainer
from onnxloss.training.training_data import TrainingData


@dataclass(frozen=True)
class TrainJob:
    model: Any
    corpus: Any  # texts, conversations, or an iterable of dict batches
    settings: TrainSettings
    loading: LoadOptions
    show_progress: bool = False


@dataclass(frozen=True)
class Trained:
    output: Path
    losses: list[float]  # one for each step
    held_out_before: float | None  # perplexity
    held_out_after: float | None
    skipped_batches: int
    resumed_from: int  # the number of steps that an earlier try had done
    seconds: float
    notices: list[notices.Notice]


@notices.gathers
def train(
    model: Any,
    corpus: Any,
    output: str | Path,
    *,
    tokenizer: Any = None,
    provider: str = "cpu",
    threads: int | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | Path | None = None,
    progress: bool = False,
    allow: notices.Words = None,
    **settings: Any,
) -> Trained:
    """Fine-tune on texts, on conversations with `chat=True`, or on an iterable of dict batches.

    docs/training.md lists the settings.
    """
    loading = LoadOptions(RunOptions(provider, threads), None, tokenizer, trust_remote_code, revision, subfolder, base)
    return run(TrainJob(model, corpus, TrainSettings.from_keywords(settings), loading, progress), Path(output))


@notices.gathers
def find_lr(
    model: Any,
    corpus: Any,
    *,
    plot: str | Path | None = None,
    tokenizer: Any = None,
    provider: str = "cpu",
    threads: int | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | Path | None = None,
    progress: bool = False,
    allow: notices.Words = None,
    **settings: Any,
) -> RangeTest:
    """Run a learning-rate range test on a throwaway copy of the weights."""
    loading = LoadOptions(RunOptions(provider, threads), None, tokenizer, trust_remote_code, revision, subfolder, base)
    job = TrainJob(model, corpus, TrainSettings.from_keywords(settings), loading, progress)
    return run_range_test(job, Path(plot) if plot else None)


def run(job: TrainJob, output: Path) -> Trained:
    started = time.perf_counter()
    origin = job.loading.origin(job.model)
    if not origin.is_live and origin.path.resolve() == output.resolve():
        raise OnnxLossError(f"{output} is the model that training starts from. Choose another -o.")
    staging.own_files(output)  # refuses somebody else's folder before the work
    setup = train_setup.load(job.model, job.corpus, job.settings, job.loading)
    work_folder = output.resolve().with_name(f"{output.resolve().name}.checkpoints")
    with staging.lock(work_folder.with_suffix(".training")):  # writing the work folder takes the lock of its own name
        train_setup.write_work_folder(setup, work_folder)
        trainer = Trainer(work_folder, setup.run.threads)
        history = loop.History(**trainer.notes)
        resumed_from = len(history.losses)
        try:
            data = train_setup.read_data(setup, work_folder)
            _train(trainer, data, setup.settings, history, job.show_progress)
        except OnnxLossError:
            if not history.losses:  # the data is at fault, and there is nothing to resume
                shutil.rmtree(work_folder)
            raise
        held_out_after = _held_out_perplexity(trainer, data)
        trained_weights = trainer.trained_weights()
        del trainer  # its weights, gradients and moments go before the export
        _write_output(setup, trained_weights, output)
        shutil.rmtree(work_folder)
    return Trained(
        output=output,
        losses=history.losses,
        held_out_before=history.held_out_before,
        held_out_after=held_out_after,
        skipped_batches=data.batches.skipped_count,
        resumed_from=resumed_from,
        seconds=time.perf_counter() - started,
        notices=notices.so_far(),
    )


def run_range_test(job: TrainJob, plot: Path | None) -> RangeTest:
    job.settings.warn_of_unused(("lr", "warmup", "schedule", "held_out", "save_every"), "on the range test")
    steps = job.settings.steps or range_test.DEFAULT_STEPS
    settings = dataclasses.replace(job.settings, steps=steps, held_out=0)
    setup = train_setup.load(job.model, job.corpus, settings, job.loading)
    with tempfile.TemporaryDirectory() as scratch:
        work_folder = Path(scratch) / "work"
        train_setup.write_work_folder(setup, work_folder)
        data = train_setup.read_data(setup, work_folder)
        return range_test.run(Trainer(work_folder, setup.run.threads), data.batches, steps, plot, job.show_progress)


def _train(
    trainer: Trainer, data: TrainingData, settings: TrainSettings, history: loop.History, show_progress: bool
) -> None:
    if history.losses:
        status.info("Resuming after step %d.", len(history.losses))
    else:
        history.held_out_before = _held_out_perplexity(trainer, data)
    loop.run(trainer, data.batches, dataclasses.replace(settings, steps=data.step_count), history, show_progress)
    if data.step_count is not None and len(history.losses) < data.step_count:
        notices.tell("fewer-steps", f"The batches ran out after {len(history.losses)} of {data.step_count} steps.")
    if data.batches.skipped_count:
        notices.warn(f"Skipped {data.batches.skipped_count} batch(es) with no target.")


def _held_out_perplexity(trainer: Trainer, data: TrainingData) -> float | None:
    return exp(trainer.evaluate(data.held_out)) if data.held_out else None


def _write_output(setup: Setup, trained_weights: dict[str, np.ndarray], output: Path) -> None:
    """Put the weights back into PyTorch, and export that. The folder is then its own source for `check`."""
    from onnxloss.exporters.load import parameters
    from onnxloss.exporters.quiet import quiet

    parameters.assign(setup.model, trained_weights)
    with staging.staged_folder(output) as folder:
        exporting.write(setup.export_job(), folder)
        with quiet():
            parameters.save(setup.model, folder)
        manifest = read_manifest(folder)
        source = dataclasses.replace(manifest.source, name=None, revision=None, live=False)
        write_manifest(folder, dataclasses.replace(manifest, source=source))
