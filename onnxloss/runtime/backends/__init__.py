"""One backend for each place where a model can run."""

import re

from onnxloss.options.models import RunOptions
from onnxloss.runtime.backends.backend import Backend
from onnxloss.runtime.backends.cpu import CPU
from onnxloss.runtime.backends.cuda import CUDA
from onnxloss.runtime.backends.others import OTHER, unknown_provider
from onnxloss.runtime.backends.webgpu import WEBGPU

_BY_NAME: dict[str, Backend] = {backend.name: backend for backend in (CPU, CUDA, WEBGPU)}


def of(options: RunOptions) -> Backend:
    """Tuned for this machine. A provider with no backend of its own gets the general one."""
    if not isinstance(options.provider, str) or not re.fullmatch(r"[a-z0-9_]+|cuda:\d+", options.provider):
        raise unknown_provider(options.provider)
    return _BY_NAME.get(options.provider.partition(":")[0], OTHER).tuned_for(options)
