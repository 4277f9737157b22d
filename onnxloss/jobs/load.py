"""From whatever a user calls a model to a folder that can be scored."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError, check_choice, require_torch
from onnxloss.progress import status
from onnxloss.runtime.providers import CUDA, RunOptions
from onnxloss.scoring.model import Model
from onnxloss.store import cache, hub, layouts, staging
from onnxloss.store.manifest import MANIFEST_FILE, PRECISIONS, ExportOptions, read_manifest

# Part of each cached folder's name. Raise it only when earlier releases' exports may be wrong: every cached model is
# then exported again, and an unfinished `score` run on one is refused, since its model has changed.
_CACHE_GENERATION = "0.1.1"


@dataclass(frozen=True)
class LoadOptions:
    """How to run a model, and how to prepare one that is not an exported folder yet."""

    run: RunOptions
    precision: str | None = None
    tokenizer: Any = None  # in place of the model's own
    trust_remote_code: bool = False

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
    ) -> "LoadOptions":
        """The keywords are those of `load`."""
        if device is not None:
            if provider != CUDA.name:
                raise OnnxLossError('device picks a GPU, so it needs provider="cuda".')
            provider = f"{provider}:{device}"
        return cls(RunOptions(provider, threads, batch_tokens, tf32), precision, tokenizer, trust_remote_code)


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
) -> Model:
    """Load an exported folder. Anything else is exported, or attached, into the cache once."""
    options = LoadOptions.from_keywords(
        provider, device, threads, batch_tokens, tf32, precision, tokenizer, trust_remote_code
    )
    return load_model(model, options)


def load_model(model: Any, options: LoadOptions) -> Model:
    loaded = Model(find_folder(model, options), options.run)
    if loaded.engine.runner.provider.is_gpu:
        loaded.open()  # only a session shows that the GPU works
    return loaded


def find_folder(model: Any, options: LoadOptions) -> Path:
    """The exported folder for a folder, an ONNX file, a Hub name, a checkpoint or a live PyTorch model."""
    options.run.ensure_usable()
    if options.precision is not None:
        check_choice("precision", options.precision, PRECISIONS)
    if isinstance(model, Model):
        model = model.folder
    if not isinstance(model, str | Path):
        return _exported(model, options)

    folder = layouts.our_folder(Path(model))
    if folder is not None and options.tokenizer is not None:
        raise OnnxLossError(f"{folder} has its own tokenizer.json. Replace that file to use another.")
    if folder is None:
        onnx_file = layouts.onnx_file(Path(model))
        if onnx_file is None:
            return _exported(model, options)
        folder = _attached(onnx_file, options)
    _refuse_other_precision(folder, options.precision)
    return folder


def _refuse_other_precision(folder: Path, wanted: str | None) -> None:
    stored = read_manifest(folder).options.precision
    if wanted not in (None, stored):
        raise OnnxLossError(
            f"This model is stored in {stored}. For {wanted}, export its source with --precision {wanted}."
        )


def _attached(file: Path, options: LoadOptions) -> Path:
    def write(folder: Path) -> None:
        from onnxloss.jobs import attach

        attach.write(file, folder, options.tokenizer, options.run)

    model_files = [entry for folder in layouts.folders_beside(file) for entry in layouts.model_files(folder)]
    identity = (file.absolute(), str(options.tokenizer))
    state = (cache.stamp(model_files), _stamp_if_local(options.tokenizer))
    return _cached(file.stem, identity, state, write)


def _exported(model: Any, options: LoadOptions) -> Path:
    precision, tokenizer = options.precision or "fp32", options.tokenizer

    def write(folder: Path) -> None:
        from onnxloss.jobs import export

        job = export.ExportJob(
            model, ExportOptions(precision), options.run, tokenizer, trust_remote_code=options.trust_remote_code
        )
        export.write(job, folder)

    name, model_state = _describe_named(model) if isinstance(model, str | Path) else _describe_live(model)
    if isinstance(tokenizer, str | Path | None):
        tokenizer_name = str(tokenizer)
    else:
        tokenizer_name = cache.digest(sorted(tokenizer.get_vocab().items()))
    label = f"{Path(name).name}-{precision}"
    return _cached(label, (name, tokenizer_name), (model_state, _stamp_if_local(tokenizer)), write)


def _describe_named(model: str | Path) -> tuple[str, object]:
    """A model's name, and a value that changes when it does."""
    if not Path(model).is_dir():
        return str(model), hub.commit(str(model))
    folder = str(Path(model).resolve())
    hub.config_file(folder)  # refuses a folder that holds no model
    return folder, _stamp_if_local(folder)


def _describe_live(model: Any) -> tuple[str, object]:
    """The same for a PyTorch module. Its state is in its name, or two of one class would evict each other."""
    require_torch("Exporting")
    from onnxloss.exporters import inspection, loading

    fingerprint = inspection.fingerprint(loading.load(loading.Origin(model)))
    state = (fingerprint, str(getattr(model, "config", model)))
    return f"{type(model).__name__}-{cache.digest(state)[:8]}", state


def _stamp_if_local(name: Any) -> str | None:
    if not isinstance(name, str | Path) or not Path(name).exists():
        return None
    path = Path(name)
    return cache.stamp(layouts.model_files(path) if path.is_dir() else [path])


def _cached(label: str, identity: object, state: object, write: Callable[[Path], None]) -> Path:
    """One folder for each `identity`. When its source's `state` changes, a new folder replaces the old."""
    safe_label = re.sub(r"[^A-Za-z0-9_-]", "_", label)[:60]
    prefix = f"{safe_label}-{cache.digest(identity)[:8]}"
    folder = cache.root() / "exports" / f"{prefix}-{cache.digest(state, _CACHE_GENERATION)[:8]}"
    with staging.lock(folder.with_name(prefix)):
        if not (folder / MANIFEST_FILE).exists():
            status.info("Preparing %s in the cache, once: %s", label, folder)
            with staging.staged_folder(folder) as staged:
                write(staged)
            for stale in set(folder.parent.glob(f"{prefix}-*")) - {folder}:
                cache.remove(stale)
    return folder
