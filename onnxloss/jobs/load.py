"""From whatever a user calls a model to a folder that can be scored."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices, progress
from onnxloss.checks.devices import proof
from onnxloss.errors import InUseError, OnnxLossError
from onnxloss.exporters.load.origin import Origin
from onnxloss.graph import precision
from onnxloss.jobs import source_state
from onnxloss.notices import warn
from onnxloss.options.exporting import ExportOptions
from onnxloss.options.group import Permissions, keywords_of
from onnxloss.options.models import LoadOptions, RunOptions
from onnxloss.progress import status
from onnxloss.runtime import backends
from onnxloss.scoring import tasks
from onnxloss.scoring.model import Model
from onnxloss.store import cache, layouts, staging
from onnxloss.store.manifest import MANIFEST_FILE, QUANTISED, Manifest, read_manifest

# Part of each cached folder's name. Raise it when earlier releases' exports may be wrong: every cached model is then
# exported again.
_CACHE_GENERATION = "0.8.0"
NO_TF32 = "--tf32 has no effect on a CPU, which multiplies in full fp32, or on any provider but CUDA."


@dataclass(frozen=True)
class _OfModel:
    model: Any


@dataclass(frozen=True)
class _LoadCall(Permissions, LoadOptions, _OfModel):
    provider: str = "cpu"


@keywords_of(_LoadCall)
def load(call: _LoadCall) -> Model:
    """Load an exported folder. Anything else is exported, or attached, into the cache once."""
    return load_model(call.model, call.part(LoadOptions))


def load_model(model: Any, options: LoadOptions, runs_elsewhere: bool = False) -> Model:
    """A model that `runs_elsewhere`, on a cluster's workers, needs only a CPU on this machine."""
    here = options.run.on_cpu() if runs_elsewhere else options.run
    loaded = Model(find_folder(model, options, here), options.run, proof.proved)
    notices.repeat(loaded.manifest.notices)
    if backends.of(here).is_device:
        loaded.open()  # which proves it
    if options.tf32 and not backends.of(options.run).takes_tf32:
        warn(NO_TF32)
    return loaded


def find_folder(model: Any, options: LoadOptions, run: RunOptions) -> Path:
    """The exported folder for a folder, an ONNX file, a Hub name, a checkpoint or a live PyTorch model."""
    backend = backends.of(run)
    backend.ensure_usable()
    # Somebody else's graph may run on a GPU alone. A provider that may round more coarsely is no judge of it.
    self_check = dataclasses.replace(run, tf32=False) if backend.is_exact else run.on_cpu()
    options = dataclasses.replace(options, **vars(self_check), device=None)
    if options.precision is not None:
        precision.for_export(options.precision)
    if isinstance(model, Model):
        model = model.folder
    origin = Origin.of(model, options)
    if origin.is_live:
        return _exported(origin, options)

    folder = layouts.our_folder(origin.path)
    onnx_file = None if folder else layouts.onnx_file(origin.path)
    if folder is None and onnx_file is None:
        return _exported(origin, options)
    if origin.base is not None:
        raise OnnxLossError(f"--base names the model under an adapter, and {model} is ONNX already. Leave it out.")
    if folder is not None and options.tokenizer is not None:
        raise OnnxLossError(f"{folder} has its own tokenizer.json. Replace that file to use another.")
    if onnx_file is not None:
        folder = _attached(onnx_file, options)
    assert folder is not None
    return _checked(folder, options)


def _checked(folder: Path, options: LoadOptions) -> Path:
    """`folder`, unless it has another task or precision than was asked for."""
    manifest = read_manifest(folder)
    task, stored, wanted = manifest.model.task, manifest.options.precision, options.precision
    if options.task is not None and options.task != task:
        raise tasks.named(task).is_not(options.task, "This")
    if stored == QUANTISED:
        precision.refuse_for_quantised_source(wanted, manifest.precision)
    elif wanted not in (None, stored):
        raise OnnxLossError(
            f"This model is stored in {stored}. For {wanted}, export its source with --precision {wanted}."
        )
    return folder


def _attached(file: Path, options: LoadOptions) -> Path:
    def write(folder: Path) -> None:
        from onnxloss.jobs.export import attach

        attach.write(file, folder, options, options.run)

    def is_stale(stored: Manifest) -> bool:
        return source_state.has_changed(stored.source)

    tokenizer_name, tokenizer_state = source_state.of_tokenizer(options.tokenizer, options.trust_remote_code)
    state = (source_state.of_onnx_file(file), tokenizer_state, options.trust_remote_code)
    return _Entry(file.stem, (file.absolute(), tokenizer_name), state, is_stale).find_or_make(write)


def _exported(origin: Origin, options: LoadOptions) -> Path:
    stored_as, tokenizer = options.precision or ExportOptions.precision, options.tokenizer

    def write(folder: Path) -> None:
        from onnxloss.jobs.export import exporting

        on_cpu = vars(options.run.on_cpu())  # a device proves itself later, and has plainer lowerings to try
        exporting.write(options.part(exporting.Export, origin=origin, precision=stored_as, **on_cpu), folder)

    def is_stale(stored: Manifest) -> bool:
        return source_state.has_tokenizer_now(stored, origin)

    if origin.is_live:
        name, model_state = source_state.of_live_model(origin.model, with_own_tokenizer=tokenizer is None)
    else:
        name, model_state = source_state.of_named_model(origin)
    tokenizer_name, tokenizer_state = source_state.of_tokenizer(tokenizer, options.trust_remote_code)
    entry = _Entry(f"{Path(name).name}-{stored_as}", (name, tokenizer_name), (model_state, tokenizer_state), is_stale)
    # An export that was told its task cannot stand for one that must find it. The other way round, it can.
    if origin.task is not None and not (entry.is_usable() and read_manifest(entry.folder).model.task == origin.task):
        entry = dataclasses.replace(entry, identity=(entry.identity, origin.task))
    return _checked(entry.find_or_make(write), options)


@dataclass(frozen=True)
class _Entry:
    """The cache has one folder for each `identity`. When its source's `state` changes, a new one replaces the old."""

    label: str
    identity: object
    state: object
    is_stale: Callable[[Manifest], bool]  # for what `state` cannot show

    @property
    def folder(self) -> Path:
        return cache.root() / "exports" / f"{self._prefix}-{cache.digest(self.state, _CACHE_GENERATION)[:8]}"

    def is_usable(self) -> bool:
        """One that was allowed past a refusal needs the same word. Without it, the export runs, and refuses again."""
        if not (self.folder / MANIFEST_FILE).exists():
            return False
        stored = read_manifest(self.folder)
        words = {notice.kind for notice in stored.notices}.intersection(notices.WORDS)
        return words <= notices.allowed() and not self.is_stale(stored)

    def find_or_make(self, write: Callable[[Path], None]) -> Path:
        folder = self.folder
        if self.is_usable():  # with no lock, so the cache may be read-only
            return folder
        try:
            with staging.lock(folder.with_name(self._prefix)):
                if not self.is_usable():  # another process may have made it meanwhile
                    status.info("Preparing %s in the cache, once: %s", self.label.removesuffix("-fp32"), folder)
                    with progress.stages(status.isEnabledFor(logging.INFO)), staging.staged_folder(folder) as staged:
                        write(staged)
                    for stale in set(folder.parent.glob(f"{self._prefix}-*")) - {folder}:
                        with contextlib.suppress(InUseError):  # it goes with the next change, or with `cache clear`
                            cache.remove(stale)
        except OSError as error:
            raise staging.cannot_write(folder, error) from error
        return folder

    @property
    def _prefix(self) -> str:
        safe_label = re.sub(r"[^A-Za-z0-9_-]", "_", self.label)[:60]
        return f"{safe_label}-{cache.digest(self.identity)[:8]}"
