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
from onnxloss.exporters.load.origin import Origin
from onnxloss.jobs import inputs, train_setup
from onnxloss.jobs.export import exporting
from onnxloss.jobs.train_setup import Setup
from onnxloss.options.group import keywords_of
from onnxloss.options.jobs import TrainJob
from onnxloss.options.reading import ReadOptions
from onnxloss.options.training import TrainSettings
from onnxloss.progress import status
from onnxloss.scoring.perplexity.totals import exp
from onnxloss.store import staging
from onnxloss.store.manifest import read_manifest, write_manifest
from onnxloss.training import loop, range_test
from onnxloss.training.range_test import RangeTest
from onnxloss.training.trainer import Trainer
from onnxloss.training.training_data import TrainingData


@dataclass(frozen=True)
class Trained:
    output: Path
    losses: list[float]  # one for each step
    held_out_before: float | None  # a perplexity, or for a classifier its loss
    held_out_after: float | None
    skipped_batches: int
    resumed_from: int  # the number of steps that an earlier try had done
    seconds: float
    notices: list[notices.Notice]
    task: str


@dataclass(frozen=True)
class _Call(TrainJob):
    model: Any
    corpus: Any  # texts, conversations, labelled rows, or an iterable of dict batches
    _: dataclasses.KW_ONLY
    field: str | None = None  # of a labelled row, the one that holds its text

    @property
    def data(self) -> Any:
        if self.label_field is None or inputs.files_behind(self.corpus):
            return self.corpus
        return inputs.of_rows(self.corpus, self.part(ReadOptions))


@dataclass(frozen=True)
class _TrainCall(_Call):
    output: str | Path


@dataclass(frozen=True, kw_only=True)
class _FindLrCall(_Call):
    plot: str | Path | None = None


@keywords_of(_TrainCall)
def train(job: _TrainCall) -> Trained:
    """Fine-tune on texts, on conversations with `chat=True`, on dicts with a `label_field`, or on dict batches."""
    started, output, origin = time.perf_counter(), Path(job.output), Origin.of(job.model, job)
    if not origin.is_live and origin.path.resolve() == output.resolve():
        raise OnnxLossError(f"{output} is the model that training starts from. Choose another -o.")
    staging.own_files(output)  # refuses somebody else's folder before the work
    setup = train_setup.load(job.model, job.data, job)
    work_folder = output.resolve().with_name(f"{output.resolve().name}.checkpoints")
    with staging.lock(work_folder.with_suffix(".training")):  # writing the work folder takes the lock of its own name
        train_setup.write_work_folder(setup, work_folder)
        trainer = Trainer(work_folder, setup.run.threads)
        history = loop.History(**trainer.notes)
        resumed_from = len(history.losses)
        try:
            data = train_setup.read_data(setup, work_folder)
            _train(trainer, data, setup.settings, history, job.progress)
        except OnnxLossError:
            if not history.losses:  # the data is at fault, and there is nothing to resume
                shutil.rmtree(work_folder)
            raise
        held_out_after = _held_out_figure(trainer, data)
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
        task=read_manifest(output).model.task,
    )


@keywords_of(_FindLrCall)
def find_lr(job: _FindLrCall) -> RangeTest:
    """Run a learning-rate range test on a throwaway copy of the weights."""
    job.warn_of_unused(("lr", "warmup", "schedule", "held_out", "save_every"), "on the range test")
    steps, plot = job.steps or range_test.DEFAULT_STEPS, Path(job.plot) if job.plot else None
    setup = train_setup.load(job.model, job.data, dataclasses.replace(job, steps=steps, held_out=0))
    with tempfile.TemporaryDirectory() as scratch:
        work_folder = Path(scratch) / "work"
        train_setup.write_work_folder(setup, work_folder)
        data = train_setup.read_data(setup, work_folder)
        return range_test.run(Trainer(work_folder, setup.run.threads), data.batches, steps, plot, job.progress)


def _train(
    trainer: Trainer, data: TrainingData, settings: TrainSettings, history: loop.History, show_progress: bool
) -> None:
    if history.losses:
        status.info("Resuming after step %d.", len(history.losses))
    else:
        history.held_out_before = _held_out_figure(trainer, data)
    loop.run(trainer, data.batches, dataclasses.replace(settings, steps=data.step_count), history, show_progress)
    if data.step_count is not None and len(history.losses) < data.step_count:
        notices.tell("fewer-steps", f"The batches ran out after {len(history.losses)} of {data.step_count} steps.")
    if data.batches.skipped_count:
        notices.warn(f"Skipped {data.batches.skipped_count} batch(es) with no target.")


def _held_out_figure(trainer: Trainer, data: TrainingData) -> float | None:
    if not data.held_out:
        return None
    loss = trainer.evaluate(data.held_out)
    return exp(loss) if data.batches.task.predicts_text else loss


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
