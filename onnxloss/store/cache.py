"""The cache.

`exports/` holds folders that were made on the way to a score, `lowered/` the runner's graphs, `proofs/` the verdicts
on devices, and `tokenizers/` those that a saved base has lent to a model.
"""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from onnxloss.store import staging
from onnxloss.store.manifest import MANIFEST_FILE


def root() -> Path:
    """The same documented place on every system."""
    if chosen := os.environ.get("ONNXLOSS_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxloss"


def digest(*parts: object) -> str:
    """A short name for some values, from their `repr`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(files: Iterable[Path]) -> str:
    """A digest that changes when any of the files does, without reading them."""
    statuses = ((file.name, file.stat()) for file in sorted(files))
    return digest([(name, status.st_size, status.st_mtime_ns) for name, status in statuses])


def exports() -> list[Path]:
    """The finished folders. One whose name begins with a dot is still being written."""
    return sorted(path.parent for path in root().glob(f"exports/[!.]*/{MANIFEST_FILE}"))


def size_in_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def remove(folder: Path) -> None:
    with staging.lock(folder):
        staging.refuse_if_in_use(folder)  # or half of it would go, and the rest would pass for a whole export
        shutil.rmtree(folder)


def clear() -> None:
    for folder in exports():
        remove(folder)
    for file in (*root().glob("lowered/*"), *root().glob("proofs/*")):
        file.unlink(missing_ok=True)
    shutil.rmtree(root() / "tokenizers", ignore_errors=True)


def scratch() -> Path | None:
    """The cache, for large temporary files, since /tmp is often in memory. None if it is read-only."""
    with contextlib.suppress(OSError):
        root().mkdir(parents=True, exist_ok=True)
    return root() if os.access(root(), os.W_OK) else None
