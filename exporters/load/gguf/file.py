"""A GGUF model's metadata and tensors, as the `gguf` package reads them. The tensors stay in the mapped files."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.store import cache
from onnxloss.store.gguf_location import GgufLocation

Kind = gguf.GGMLQuantizationType
FLOAT_KINDS = (Kind.F32, Kind.F16, Kind.BF16)


@dataclass(frozen=True)
class StoredTensor:
    kind: Kind
    shape: tuple[int, ...]  # in PyTorch's order, so that a row is the last axis
    data: np.ndarray


@dataclass(frozen=True)
class GgufFile:
    """Of all the parts of a split model together."""

    title: str
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    size: int

    @property
    def is_quantised(self) -> bool:
        return any(tensor.kind not in FLOAT_KINDS for tensor in self.tensors.values())

    @property
    def format(self) -> str:
        """A name such as Q4_K_M stands for a mix of types. Where the file gives none, the commonest type serves."""
        counts = Counter[str]()
        for tensor in self.tensors.values():
            counts[tensor.kind.name] += math.prod(tensor.shape)
        names = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
        stated = names.get(self.metadata.get("general.file_type", -1))
        is_stale = not stated or (stated in (kind.name for kind in FLOAT_KINDS)) == self.is_quantised
        return f"GGUF {counts.most_common(1)[0][0] if is_stale else stated}"

    def cannot_read(self, reason: str, fix: str = "Give the model that it was made from.") -> OnnxLossError:
        return OnnxLossError(f"{self.title} cannot be read: {reason}. {fix}")


def read(location: GgufLocation) -> GgufFile:
    parts = tuple(location.parts())
    return _read(str(location), parts, cache.stamp(parts))


def forget() -> None:
    """Windows cannot replace a file while it is mapped."""
    _read.cache_clear()


@functools.lru_cache(maxsize=1)  # one export asks three times, and a large vocabulary takes seconds
def _read(title: str, parts: tuple[Path, ...], stamp: str) -> GgufFile:
    all_metadata, all_tensors = zip(*map(_read_part, parts), strict=True)
    tensors = {name: tensor for own in all_tensors for name, tensor in own.items()}
    file = GgufFile(title, all_metadata[0], tensors, sum(path.stat().st_size for path in parts))
    stated = (file.metadata.get("split.count") or 1, file.metadata.get("split.tensors.count", len(tensors)))
    if stated != (len(parts), sum(map(len, all_tensors))):
        raise file.cannot_read(
            f"it is split into {stated[0]} part(s) with {stated[1]} tensors, and {len(parts)} with {len(tensors)} were "
            "found",
            "Put all its parts in one folder, under their own names, which end as -00001-of-00003.gguf does.",
        )
    return file


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        """The package's own gives fewer numbers at the end of a file, and is much slower."""
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), int(offset))


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    try:
        reader = _Reader(path, "c")  # PyTorch takes no array that is read-only
        if reader.byte_order != "I":
            raise ValueError("it is for a big-endian machine")
        metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    except EOFError:
        raise OnnxLossError(f"{path} is truncated. Download or copy it again.") from None
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
        if "GGMLQuantizationType" in str(error):
            number = str(error).partition(" is not")[0].removeprefix("np.uint32(").removesuffix(")")
            raise OnnxLossError(
                f"{path} has a tensor of type {number}, which the gguf package does not know. Run `pip install "
                "--upgrade gguf`, or give a file of another type."
            ) from error
        raise OnnxLossError(f"{path} is not a whole GGUF file ({first_line(error)}). Download it again.") from error
    except OSError as error:
        raise OnnxLossError(f"Cannot read {path}: {error.strerror}.") from error
    return metadata, {
        tensor.name: StoredTensor(tensor.tensor_type, tuple(tensor.shape.tolist()[::-1]), tensor.data)
        for tensor in reader.tensors
    }
