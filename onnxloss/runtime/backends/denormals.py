"""Count floats below 1e-38, the denormal ones, as zero while a session runs on an x86 CPU.

Attention gives many such shares, to masked keys and to unwanted ones. They cannot move a loss, and an Intel processor
takes ten times as long over a product that is full of them. ONNX Runtime has a setting for its own threads. But the
caller's thread computes too, and that setting would change the caller's arithmetic for good.
"""

import contextlib
import ctypes
import platform
import sys
from collections.abc import Iterator

CAN_FLUSH = sys.platform == "linux" and platform.machine() == "x86_64"

_Environment = ctypes.c_uint32 * 8  # C's fenv_t, whose last word is the MXCSR register
_FLUSH_RESULTS_AND_INPUTS = 0x8040  # its bits FTZ and DAZ
_libm = ctypes.CDLL("libm.so.6") if CAN_FLUSH else None


@contextlib.contextmanager
def flushed() -> Iterator[None]:
    """Count denormals as zero on the calling thread, and restore its own setting afterwards."""
    if _libm is None:
        yield
        return
    before = _Environment()
    _libm.fegetenv(before)
    try:
        _libm.fesetenv(_Environment(*before[:-1], before[-1] | _FLUSH_RESULTS_AND_INPUTS))
        yield
    finally:
        _libm.fesetenv(before)
