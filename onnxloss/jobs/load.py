"""From whatever a user calls a model to a folder that can be scored."""

import dataclasses
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices, stages
from onnxloss.errors import OnnxLossError, check_choice
from onnxloss.exporters.load.origin import Origin
from onnxloss.jobs import source_state
from onnxloss.notices import warn
from onnxloss.progress import status
from onnxloss.runtime.providers import CUDA, RunOptions, option_pairs
from onnxloss.scoring.model import Model
from onnxloss.store import cache, layouts, staging
from onnxloss.store.manifest import MANIFEST_FILE, PRECISIONS, ExportOptions, Manifest, read_manifest, wrong_task

# Part of each cached folder's name. Raise it when earlier releases' exports may be wrong: every cached model is then
# exported again.
_CACHE_GENERATION = "0.7.0"
NO_TF32 = "--tf32 has no effect on a CPU, which multiplies in full fp32, or on any provider but CUDA."


@dataclass(frozen=True)
class LoadOptions:
    """How to run a model, and how to prepare one that is not an exported folder yet."""

    run: RunOptions
    precision: str | None = None
    tokenizer: Any = None  # in place of the model's own
    trust_remote_code: bool = False
    revision: str | None = None  # of a model on the Hub
    subfolder: str | None = None
    base: str | Path | None = None  # for an adapter, in place of the model that it names
    task: str | None = None  # None leaves it to the checkpoint

    def origin(self, model: Any) -> Origin:
        return Origin.of(model, self.revision, self.subfolder, self.base, self.trust_remote_code, self.task)

    def without_place(self) -> "LoadOptions":
        """For another model than the one that the revision, the subfolder and the base are meant for."""
        return dataclasses.replace(self, revision=None, subfolder=None, base=None)

    @classmethod
    def from_keywords(
        cls,
        provider: str = "cpu",
        device: int | None = None,
        threads: int | None = None,
        batch_tokens: int | None = None,
        tf32: bool = False,
        precision: str | None = None,
        tokenizer: Any = None,
        trust_remote_code: bool = False,
        revision: str | None = None,
        provider_options: Mapping[str, object] | None = None,
        subfolder: str | None = None,
        base: str | Path | None = None,
        task: str | None = None,
    ) -> "LoadOptions":
        """The keywords are those of `load`."""
        if device is not None:
            if provider != CUDA.name:
                raise OnnxLossError('device picks a GPU, so it needs provider="cuda".')
            provider = f"{provider}:{device}"
        run = RunOptions(provider, threads, batch_tokens, tf32, option_pairs(provider_options))
        return cls(run, precision, tokenizer, trust_remote_code, revision, subfolder, base, task)


@notices.gathers
def load(
    model: Any,
    provider: str = "cpu",
    *,
    device: int | None = None,
    threads: int | None = None,
    batch_tokens: int | None = None,
    tf32: bool = False,
    precision: str | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | Path | None = None,
    provider_options: Mapping[str, object] | None = None,
    task: str | None = None,
    allow: notices.Words = None,
) -> Model:
    """Load an exported folder. Anything else is exported, or attached, into the cache once."""
    options = LoadOptions.from_keywords(
        provider,
        device,
        threads,
        batch_tokens,
        tf32,
        precision,
        tokenizer,
        trust_remote_code,
        revision,
        provider_options,
        subfolder,
        base,
        task,
    )
    return load_model(model, options)


def load_model(model: Any, options: LoadOptions, runs_elsewhere: bool = False) -> Model:
    """A model that `runs_elsewhere`, on a cluster's workers, needs only a CPU on this machine."""
    here = dataclasses.replace(options, run=options.run.on_cpu()) if runs_elsewhere else options
    loaded = Model(find_folder(model, here), options.run)
    notices.repeat(loaded.manifest.notices)
    if not here.run.find_provider().is_cpu:
        loaded.open()  # only a session shows that the provider works
    if options.run.tf32 and options.run.name != CUDA.name:
        warn(NO_TF32)
    return loaded


def find_folder(model: Any, options: LoadOptions) -> Path:
    """The exported folder for a folder, an ONNX file, a Hub name, a checkpoint or a live PyTorch model."""
    options.run.ensure_usable()
    if options.precision is not None:
        check_choice("precision", options.precision, PRECISIONS)
    if isinstance(model, Model):
        model = model.folder
    origin = options.origin(model)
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
        raise wrong_task("This", task, options.task)
    if wanted not in (None, stored):
        raise OnnxLossError(
            f"This model is stored in {stored}. For {wanted}, export its source with --precision {wanted}."
        )
    return folder


def _attached(file: Path, options: LoadOptions) -> Path:
    def write(folder: Path) -> None:
        from onnxloss.jobs.export import attach

        attach.write(file, folder, options.tokenizer, _for_self_check(options.run), options.trust_remote_code)

    def is_stale(stored: Manifest) -> bool:
        return source_state.has_changed(stored.source)

    tokenizer_name, tokenizer_state = source_state.of_tokenizer(options.tokenizer, options.trust_remote_code)
    state = (source_state.of_onnx_file(file), tokenizer_state, options.trust_remote_code)
    return _Entry(file.stem, (file.absolute(), tokenizer_name), state, is_stale).find_or_make(write)


def _exported(origin: Origin, options: LoadOptions) -> Path:
    precision, tokenizer = options.precision or "fp32", options.tokenizer

    def write(folder: Path) -> None:
        from onnxloss.jobs.export import exporting

        job = exporting.ExportJob(origin, ExportOptions(precision), _for_self_check(options.run), tokenizer)
        exporting.write(job, folder)

    def is_stale(stored: Manifest) -> bool:
        return source_state.has_tokenizer_now(stored, origin)

    if origin.is_live:
        name, model_state = source_state.of_live_model(origin.model, with_own_tokenizer=tokenizer is None)
    else:
        name, model_state = source_state.of_named_model(origin)
    tokenizer_name, tokenizer_state = source_state.of_tokenizer(tokenizer, options.trust_remote_code)
    entry = _Entry(f"{Path(name).name}-{precision}", (name, tokenizer_name), (model_state, tokenizer_state), is_stale)
    # An export that was told its task cannot stand for one that must find it. The other way round, it can.
    if origin.task is not None and not (entry.is_usable() and read_manifest(entry.folder).model.task == origin.task):
        entry = dataclasses.replace(entry, identity=(entry.identity, origin.task))
    return _checked(entry.find_or_make(write), options)


def _for_self_check(run: RunOptions) -> RunOptions:
    """CUDA must equal PyTorch. Another provider may round more coarsely, and that is what its user wants to measure."""
    return dataclasses.replace(run, tf32=False) if run.name == CUDA.name else run.on_cpu()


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
                    status.info("Preparing %s in the cache, once: %s", self.label, folder)
                    with stages.shown(status.isEnabledFor(logging.INFO)), staging.staged_folder(folder) as staged:
                        write(staged)
                    for stale in set(folder.parent.glob(f"{self._prefix}-*")) - {folder}:
                        cache.remove(stale)
        except OSError as error:
            raise staging.cannot_write(folder, error) from error
        return folder

    @property
    def _prefix(self) -> str:
        safe_label = re.sub(r"[^A-Za-z0-9_-]", "_", self.label)[:60]
        return f"{safe_label}-{cache.digest(self.identity)[:8]}"
