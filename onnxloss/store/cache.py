"""Where exports that were made on the way to a score are kept."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from onnxloss.store import manifest, staging


def root() -> Path:
    if chosen := os.environ.get("ONNXLOSS_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxloss"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def stamp(files: Iterable[Path]) -> str:
    """A digest that changes when any of the files does, without reading them."""
    return digest([(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in sorted(files)])


def exports() -> list[Path]:
    return sorted(path.parent for path in root().glob(f"exports/[!.]*/{manifest.MANIFEST}"))


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def remove(folder: Path) -> None:
    with staging.lock(folder):
        shutil.rmtree(folder)


def clear() -> None:
    for folder in exports():
        remove(folder)
    for graph in root().glob("lowered/*.onnx"):
        graph.unlink(missing_ok=True)
