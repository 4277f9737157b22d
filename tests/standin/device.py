"""What the stand-in has been asked for. Only a process that runs on it can import this."""

import ctypes

_library = ctypes.CDLL("libcudart.so.13")
_library.standin_launches_of.restype = ctypes.c_long
_COUNTERS = ("launches", "bad_launches", "syncs", "uploaded_bytes", "downloaded_bytes", "held_bytes", "peak_bytes")
# A part of the names of each kind of kernel.
_KERNELS = {"flash": "flash_fwd", "memory-efficient": "attention_kernel_batched", "unfused": "attention_softmax"}


def reset():
    """Count from 0 again. The memory that is held stays, and is the new peak."""
    _library.standin_reset()


def counters():
    values = (ctypes.c_long * len(_COUNTERS)).in_dll(_library, "standin_counters")
    return dict(zip(_COUNTERS, values, strict=True))


def launches_of(part_of_name):
    return _library.standin_launches_of(part_of_name.encode())


def attention_kernels():
    return sorted(kind for kind, part in _KERNELS.items() if launches_of(part))
