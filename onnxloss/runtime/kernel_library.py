"""Load our kernels, and choose their instruction set. Without them, ONNX Runtime's own operators do the work."""

import ctypes
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.kernels import build
from onnxloss.runtime import installation

VARIABLE = "ONNXLOSS_KERNELS"
_OFF = "off"
# The best first. Each needs one of these sets of features, as NumPy names them since 2.4 and before.
_NEEDS = {
    "avx512": ({"X86_V4"}, {"AVX512_SKX"}),
    "avx2": ({"X86_V3"}, {"AVX2", "FMA3"}),
    "neon": ({"ASIMD"},),
}
_TO_BUILD = "Install GCC or Clang, or run `pip install ziglang`. Then run `python -m onnxloss.kernels.build`"


@dataclass(frozen=True)
class Library:
    path: Path
    instruction_set: str
    handle: ctypes.CDLL  # keeps it loaded, with its choice, between sessions


def find() -> Library | None:
    found = _load()
    return found if isinstance(found, Library) else None


def describe() -> str:
    """For `doctor`."""
    found = _load()
    return found.instruction_set if isinstance(found, Library) else f"no: {found}"


def instruction_sets() -> list[str]:
    """Those that this processor has."""
    features = installation.every_feature()
    return [name for name, needs in _NEEDS.items() if any(need <= features for need in needs)]


@functools.cache
def _load() -> Library | str:
    """Or why there is none."""
    asked, usable = os.environ.get(VARIABLE, "").lower(), instruction_sets()
    if asked not in ("", _OFF, *usable):
        raise OnnxLossError(
            f"{VARIABLE} is {asked!r}. On this processor, set it to one of: {', '.join([_OFF, *usable])}."
        )
    if asked == _OFF:
        return f"{VARIABLE} is {_OFF}"
    if not usable:
        return "they need a processor with AVX2, or with 64-bit Arm's NEON"
    path, failure = build.SOURCES / build.library_name(), build.SOURCES / build.FAILURE_FILE
    if not path.exists() and failure.exists():
        return f"they were not built, because {failure.read_text(encoding='utf-8')}. {_TO_BUILD}"
    if not path.exists():
        return "they have not been built from these sources. Run `python -m onnxloss.kernels.build`"
    try:
        handle = ctypes.CDLL(str(path))
    except OSError as error:
        return f"they do not load: {first_line(error)}. {_TO_BUILD}"
    name = asked or usable[0]
    return Library(path, name, handle) if handle.onnxloss_use(name.encode()) else f"they lack {name}. {_TO_BUILD}"
