"""From whatever a user calls a model to a folder that can be scored."""

import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError, check_choice, require_torch
from onnxloss.runtime.session import RunOptions
from onnxloss.scoring.model import Model
from onnxloss.store import cache, hub, layouts, manifest, staging
from onnxloss.store.manifest import ExportOptions
from onnxloss.version import VERSION

status = logging.getLogger("onnxloss.status")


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
    if device is not None and provider != "cuda":
        raise OnnxLossError('device picks a GPU, so it needs provider="cuda".')
    run = RunOptions(provider if device is None else f"cuda:{device}", threads, batch_tokens, tf32)
    loaded = Model(resolve(model, run, precision, tokenizer, trust_remote_code), run)
    return loaded.open() if run.kind == "cuda" else loaded  # only a session shows that the GPU works


def resolve(
    model: Any, run: RunOptions, precision: str | None = None, tokenizer: Any = None, trust_remote_code: bool = False
) -> Path:
    run.ensure_usable()
    if precision is not None:
        check_choice("precision", precision, manifest.PRECISIONS)
    if isinstance(model, Model):
        model = model.folder
    if isinstance(model, str | Path):
        if (folder := layouts.our_folder(Path(model))) is not None:
            if tokenizer is not None:
                raise OnnxLossError(f"{folder} has its own tokenizer.json. Replace that file to use another.")
            return _in_precision(folder, precision)
        if (file := layouts.onnx_file(Path(model))) is not None:
            return _in_precision(_attached(file, run, tokenizer), precision)
    return _exported(model, run, precision or "fp32", tokenizer, trust_remote_code)


def _in_precision(folder: Path, precision: str | None) -> Path:
    if precision not in (None, stored := manifest.read(folder).options.precision):
        raise OnnxLossError(
            f"This model is stored in {stored}. For {precision}, export its source with --precision {precision}."
        )
    return folder


def _attached(file: Path, run: RunOptions, tokenizer: Any) -> Path:
    def write(folder: Path) -> None:
        from onnxloss.jobs import attach

        attach.write(file, folder, tokenizer, run)

    state = cache.stamp(entry for home in layouts.homes(file) for entry in layouts.model_files(home))
    return _cached(file.stem, (file.absolute(), str(tokenizer)), (state, _state(tokenizer)), write)


def _exported(model: Any, run: RunOptions, precision: str, tokenizer: Any, trust_remote_code: bool) -> Path:
    if isinstance(model, str | Path):
        name = str(Path(model).resolve()) if Path(model).is_dir() else str(model)
        state: object = hub.commit(name) or (hub.config_file(name) and _state(name))
    else:
        require_torch("Exporting")
        from onnxloss.exporters import source

        loaded = source.load(source.Origin(model))
        name, state = type(model).__name__, (source.fingerprint(loaded), str(getattr(model, "config", model)))
        name += f"-{cache.digest(state)[:8]}"  # two live models of one class must not evict each other

    def write(folder: Path) -> None:
        from onnxloss.jobs import export

        export.write(export.Job(model, ExportOptions(precision), run, tokenizer, None, trust_remote_code), folder)

    words = (
        tokenizer if isinstance(tokenizer, str | Path | None) else cache.digest(sorted(tokenizer.get_vocab().items()))
    )
    return _cached(f"{Path(name).name}-{precision}", (name, str(words)), (state, _state(tokenizer)), write)


def _state(name: Any) -> str | None:
    if not isinstance(name, str | Path) or not Path(name).exists():
        return None
    return cache.stamp(layouts.model_files(Path(name)) if Path(name).is_dir() else [Path(name)])


def _cached(label: str, identity: object, state: object, write: Callable[[Path], None]) -> Path:
    """One entry for each `identity`. When its source's `state` changes, a new entry replaces the old."""
    family = f"{re.sub(r'[^A-Za-z0-9_-]', '_', label)[:60]}-{cache.digest(identity)[:8]}"
    folder = cache.root() / "exports" / f"{family}-{cache.digest(state, VERSION)[:8]}"
    with staging.lock(folder.with_name(family)):
        if not (folder / manifest.MANIFEST).exists():
            status.info("Preparing %s in the cache, once: %s", label, folder)
            with staging.staged_folder(folder) as staged:
                write(staged)
            for stale in set(folder.parent.glob(f"{family}-*")) - {folder}:
                cache.remove(stale)
    return folder
