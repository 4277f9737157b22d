"""Whether this machine has the memory and the disk for an export, worked out before any slow work."""

import contextlib
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from onnxloss.errors import MachineError, OutOfMemoryError
from onnxloss.exporters.load.origin import Origin
from onnxloss.graph import precision
from onnxloss.notices import warn
from onnxloss.options.exporting import ExportOptions
from onnxloss.store import cache

if TYPE_CHECKING:
    from onnxloss.exporters.load.outline import Outline

_LIBRARY_BYTES = 600_000_000  # PyTorch, transformers and ONNX Runtime, once they have run
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    output: int
    scratch: int  # the first form of the folder, where that is only a step on the way
    memory: int  # what the system cannot page out
    memory_to_score: int  # the weights alone, on a CPU

    @classmethod
    def of(cls, outline: "Outline", options: ExportOptions) -> "Needs":
        stored = precision.named(options.precision)
        # A table that is only looked up stays on disk.
        multiplied = outline.parameter_count - (0 if outline.is_tied else outline.embedding_count)
        output = stored.bytes_on_disk(outline.parameter_count, multiplied, outline.embedding_count)
        memory_to_score = stored.bytes_in_memory * multiplied
        # The fp32 proof holds the head twice while it is cut into tiles. A later one may hold the converted weights.
        proof = 0 if stored.proof_bytes is None else memory_to_score + stored.proof_bytes
        first = precision.first_form(options)
        first_size = precision.named(first.precision).bytes_on_disk
        scratch = 0 if first == options else first_size(outline.parameter_count, multiplied, outline.embedding_count)
        return cls(output, scratch, _LIBRARY_BYTES + max(8 * outline.largest_matrix, proof), memory_to_score)


@dataclass(frozen=True)
class _DiskUse:
    purpose: str
    size: int
    folder: Path
    option: str  # that moves it


def ensure(outline: "Outline", origin: Origin, options: ExportOptions, folder: Path) -> None:
    """Refuses what cannot fit, and warns of what may not."""
    from huggingface_hub.constants import HF_HUB_CACHE

    needs = Needs.of(outline, options)
    stored_as = outline.quantised_as or options.precision
    title = f"Exporting {outline.parameter_count / 1e9:.2g} billion parameters in {stored_as}"
    _ensure_memory(title, needs, stored_as)
    download = 0 if _is_downloaded(origin) else outline.stored_bytes
    for_folder = "-o, or with ONNXLOSS_CACHE for the cache"
    parts = [
        _DiskUse("the folder", needs.output, folder.parent, for_folder),
        _DiskUse("a first copy of the weights, removed at the end", needs.scratch, folder.parent, for_folder),
        _DiskUse("rearranged weights, removed at the end", outline.rearranged_bytes, cache.root(), "ONNXLOSS_CACHE"),
        _DiskUse("the download", download, Path(HF_HUB_CACHE), "HF_HOME"),
    ]
    _ensure_disk(title, parts)


def memory_of_this_machine() -> tuple[int, int]:
    """The most that a process could ever have, and what is free now. Swap counts, and so does a container's limit."""
    import psutil

    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    with contextlib.suppress(RuntimeError):  # Windows tells of its swap only if its performance counters are on
        swap = psutil.swap_memory()
        total, free = total + swap.total, free + swap.free
    written = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.is_file()]
    limits = [int(limit) for limit in written if limit.isdecimal()]  # or it is "max"
    return min([total, *limits]), min([free, *limits])


def _ensure_memory(title: str, needs: Needs, stored_as: str) -> None:
    total, free = memory_of_this_machine()
    shortage = f"{title} needs at least {_in_gb(needs.memory)} of memory"
    if needs.memory > total:
        raise OutOfMemoryError(
            f"{shortage}, and this machine has {_in_gb(total)}. Export on a larger one. The folder can then be copied."
        )
    if needs.memory > free:
        warn(f"{shortage}, and only {_in_gb(free)} is free now. Close other programs, or the system may stop it.")
    if needs.memory_to_score > total:
        warn(
            f"This machine can export the model in {stored_as}, but its CPU cannot score with it: the weights take "
            f"{_in_gb(needs.memory_to_score)} of memory there, and it has {_in_gb(total)}. Score on a GPU or a larger "
            "machine. Or pass --precision bf16, which takes half of fp32's, or int8, which takes a quarter."
        )


def _ensure_disk(title: str, parts: list[_DiskUse]) -> None:
    """Parts that land on the same disk are added up."""
    by_disk: dict[int, list[_DiskUse]] = {}
    for part in parts:
        if part.size:
            part.folder.mkdir(parents=True, exist_ok=True)
            by_disk.setdefault(part.folder.stat().st_dev, []).append(part)
    for together in by_disk.values():
        first = together[0]
        needed, free = sum(part.size for part in together), shutil.disk_usage(first.folder).free
        if needed > free:
            listed = ", ".join(f"{_in_gb(part.size)} for {part.purpose}" for part in together)
            raise MachineError(
                f"{title} needs {_in_gb(needed)} of disk ({listed}), and {first.folder} has {_in_gb(free)} free. "
                f"Free some space, or choose another disk with {first.option}."
            )


def _is_downloaded(origin: Origin) -> bool:
    return origin.is_live or origin.checkpoint.weights.is_local or origin.checkpoint.weights.has_weights_here()


def _in_gb(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
