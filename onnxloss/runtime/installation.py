"""Which ONNX Runtime is installed, what the CPU offers it, and what stands between it and a GPU."""

import ctypes
import functools
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError, first_line, install_command
from onnxloss.version import RUNTIMES, installed

CUDA_NAME = "CUDAExecutionProvider"
CPU_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")  # where `docker --cpus` and Kubernetes put their limit
CPU_INFO_FILE = Path("/proc/cpuinfo")
_COMPUTE_CAPABILITY_MAJOR = 75  # as cuda.h numbers it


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
def has_avx512() -> bool:
    found = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    return "AVX512F" in found or "X86_V4" in found  # NumPy's names before and since 2.4


def cores() -> int:
    """The machine's physical cores, or fewer if the process's affinity or its container's quota allows fewer."""
    import psutil

    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if CPU_QUOTA_FILE.exists():
        quota, period = CPU_QUOTA_FILE.read_text().split()
        if quota != "max":
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the NVIDIA driver runs, or None without a driver."""
    driver = _driver()
    if driver is None:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10  # 12040 is 12.4


@functools.cache
def gpu_generation(index: int) -> int:
    """The major compute capability of a GPU: 8 for an A100, 9 for an H100. It is 0 if there is no such GPU."""
    driver, device, major = _driver(), ctypes.c_int(), ctypes.c_int()
    if driver is not None and driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), index) == 0:
        driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, device)
    return major.value


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None


def wheel_cuda_version() -> int | None:
    """The major CUDA version that the installed wheel was built for."""
    try:
        from onnxruntime.capi import build_and_package_info
    except ImportError:
        return None
    major = re.match(r"\d+", str(getattr(build_and_package_info, "cuda_version", "")))
    return int(major[0]) if major else None


def cuda_obstacle() -> str | None:
    """Why CUDA cannot work here, with the fix; None if nothing is known to be in its way."""
    if CUDA_NAME not in runtime().get_available_providers():
        present = " ".join(wheels()) or "onnxruntime"
        return (
            f"the installed {present} has no CUDA provider. "
            f"Run: pip uninstall -y {present}, then {install_command('gpu')}"
        )
    driver = driver_version()
    if driver is None:
        return (
            "onnxruntime-gpu is installed, but there is no NVIDIA driver. Install one (in a container, "
            "pass --gpus all), or use --provider cpu"
        )
    needed = wheel_cuda_version()
    if needed is not None and driver[0] < needed:
        return (
            f"onnxruntime-gpu was built for CUDA {needed}, and the driver runs up to CUDA "
            f"{driver[0]}.{driver[1]}. Upgrade the driver, or install an onnxruntime-gpu built for CUDA {driver[0]}"
        )
    return None
