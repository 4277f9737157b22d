"""Which ONNX Runtime is installed, and what the CPU offers it."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError, first_line, install_command
from onnxloss.version import RUNTIMES, installed

CPU_INFO_FILE = Path("/proc/cpuinfo")


def wheels() -> dict[str, str]:
    """The installed ONNX Runtime distributions, with their versions."""
    return installed(*RUNTIMES)


@functools.cache
def runtime() -> Any:
    """The onnxruntime module."""
    found = wheels()
    if len(found) > 1:
        raise OnnxLossError(
            f"{' and '.join(found)} are installed together and overwrite each other. "
            f"Run: pip uninstall -y {' '.join(found)}, then {install_command('cpu')}, or [gpu] for CUDA."
        )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise OnnxLossError(
            f"ONNX Runtime is not installed ({first_line(error)}). Run: {install_command('cpu')}, "
            "or [gpu] for CUDA, or [runtime] to score without torch."
        ) from error
    return onnxruntime


def is_old() -> bool:
    """onnxruntime-training ended at 1.19, before the weights folder that we rely on."""
    return _release() < (1, 22)


def has_linear_attention() -> bool:
    return _release() >= (1, 26)


def has_wrong_int8_products() -> bool:
    """Before 1.25, the kernel for Intel's AMX gets some rows wrong, depending on the shapes and the thread count."""
    return _release() < (1, 25) and CPU_INFO_FILE.exists() and "amx_int8" in CPU_INFO_FILE.read_text()


def _release() -> tuple[int, int]:
    major, minor = runtime().__version__.split(".")[:2]
    return int(major), int(minor)


@functools.cache
def processor() -> list[str]:
    """Its vector instructions, as NumPy names them."""
    return list(np.show_config(mode="dicts")["SIMD Extensions"].get("found", []))


@functools.cache
def every_feature() -> frozenset[str]:
    """With those that this build of NumPy takes for granted."""
    return frozenset([*np.show_config(mode="dicts")["SIMD Extensions"].get("baseline", []), *processor()])


def has_avx512() -> bool:
    found = processor()
    return "AVX512F" in found or "X86_V4" in found  # NumPy's names before and since 2.4


@functools.cache
def cores() -> int:
    """The machine's physical cores, or fewer if the process's affinity or its container's quota allows fewer."""
    import loky
    import psutil

    return min(loky.cpu_count(), psutil.cpu_count(logical=False) or loky.cpu_count())
