"""What the NVIDIA driver offers, and what stands between ONNX Runtime and a GPU."""

import ctypes
import functools
import os
import re

from onnxloss.errors import install_command
from onnxloss.runtime import installation

CUDA_NAME = "CUDAExecutionProvider"
_COMPUTE_CAPABILITY_MAJOR = 75  # as cuda.h numbers it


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


def gpu_name(index: int) -> str:
    """Empty if there is no such GPU."""
    driver, device, name = _driver(), ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver is not None and driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), index) == 0:
        driver.cuDeviceGetName(name, len(name), device)
    return name.value.decode(errors="replace")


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


def obstacle() -> str | None:
    """Why CUDA cannot work here, with the fix; None if nothing is known to be in its way."""
    if CUDA_NAME not in installation.runtime().get_available_providers():
        present = " ".join(installation.wheels()) or "onnxruntime"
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
