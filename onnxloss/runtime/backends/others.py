"""Any provider with no backend of its own: one that is built into the installed ONNX Runtime, or a plugin.

A plugin is a package `onnxruntime-ep-NAME`, whose module has `get_library_path` and `get_ep_name`.
"""

import contextlib
import dataclasses
import functools
import importlib
import pkgutil
import threading
from typing import Any

from onnxloss import version
from onnxloss.errors import MachineError, OnnxLossError, first_line
from onnxloss.graph.contract import AttentionLowering, Halves, Lowering
from onnxloss.notices import warn
from onnxloss.options.models import RunOptions
from onnxloss.runtime import installation
from onnxloss.runtime.backends.backend import Backend

_ONE_AT_A_TIME = threading.RLock()
_PLUGIN_PREFIX = "onnxruntime_ep_"
_SUFFIX = "ExecutionProvider"
_RENAMED = {"dml": "directml"}
_DEVICE_OPTION = "device_type"
# On a CPU that has bfloat16, the OpenVINO plugin would compute a float32 model in it.
_PLUGIN_DEFAULTS = {"openvino": {"load_config": '{"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}'}}
_WITHOUT_A_DEVICE = {
    "openvino": "It takes only Intel's. On another CPU, install onnxruntime-openvino in place of onnxruntime."
}


def installed() -> list[str]:
    """Their names, as in --provider."""
    plugins = [name for _, name, _ in pkgutil.iter_modules() if name.startswith(_PLUGIN_PREFIX)]
    names = {*_built_in(), *(module.removeprefix(_PLUGIN_PREFIX) for module in plugins)}
    return sorted(names - {"cpu", "cuda"})


def unknown_provider(name: object) -> OnnxLossError:
    choices = ", ".join(["cpu", "cuda", "cuda:N for GPU N", *installed()])
    return OnnxLossError(
        f"Unknown provider {name!r}. Choose one of: {choices}. For another, install its ONNX Runtime wheel or its "
        "plugin, such as onnxruntime-ep-openvino."
    )


class Other(Backend):
    def tuned_for(self, options: RunOptions) -> Backend:
        return dataclasses.replace(self, name=options.provider)

    def ensure_usable(self) -> None:
        if self.name not in installed():
            raise unknown_provider(self.name)
        super().ensure_usable()

    def turn(self) -> contextlib.AbstractContextManager:
        """WebGPU crashes if two threads use it at once, even through two sessions. DirectML forbids that too."""
        return _ONE_AT_A_TIME

    def describe_device(self, options: RunOptions) -> object:
        return super().describe_device(options), version.installed(f"onnxruntime-ep-{self.name}")

    def add_to(self, settings: Any, options: RunOptions) -> tuple[str, list[Any] | None]:
        given = options.provider_settings
        if self.name in _built_in():
            runtime_name = _built_in()[self.name]
            return runtime_name, [(runtime_name, given), f"CPU{_SUFFIX}"]
        runtime_name = _register_plugin(self.name)
        device = _choose_device(self.name, runtime_name, given.pop(_DEVICE_OPTION, None))
        settings.add_provider_for_devices([device], _PLUGIN_DEFAULTS.get(self.name, {}) | given)
        return runtime_name, None


OTHER = Other(
    name="other",  # replaced by each one's own
    lowering=Lowering(
        AttentionLowering.WHOLE_ROWS,
        tile_width=16384,
        standard_operators=True,
        portable_weights=True,
        halves=Halves.WIDE_LOGITS,
    ),
    batch_tokens=2048,
    row_tokens=256,
    max_padding=0.25,
    loss_slice=512,
    logits_slice=128,
)


def _built_in() -> dict[str, str]:
    """ONNX Runtime's name for each. It lists a plugin too once that is registered."""
    available = installation.runtime().get_available_providers()
    names = {runtime_name.removesuffix(_SUFFIX).lower(): runtime_name for runtime_name in available}
    return {_RENAMED.get(name, name): runtime_name for name, runtime_name in names.items() if name not in _registered}


_registered: set[str] = set()


@functools.cache
def _register_plugin(name: str) -> str:
    _registered.add(name)
    try:
        plugin = importlib.import_module(_PLUGIN_PREFIX + name)
        installation.runtime().register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        raise MachineError(
            f"The {name} plugin did not load: {first_line(error)}. Install versions of it and of onnxruntime that "
            "are made for each other."
        ) from error
    return str(plugin.get_ep_name())


def _choose_device(name: str, runtime_name: str, wanted: str | None) -> Any:
    """A device goes by its kind: CPU, GPU or NPU."""
    devices = [device for device in installation.runtime().get_ep_devices() if device.ep_name == runtime_name]
    kinds = [device.device.type.name for device in devices]
    if not devices:
        fix = _WITHOUT_A_DEVICE.get(name, "Install the driver of its hardware, or use --provider cpu.")
        raise MachineError(f"The {name} plugin finds no device on this machine. {fix}")
    choices = f"Choose with --provider-option {_DEVICE_OPTION}={' or '.join(dict.fromkeys(kinds))}."
    if wanted is None:
        if len(devices) > 1:
            warn(f"The {name} plugin has several devices, and runs on its first, a {kinds[0]}. {choices}")
        return devices[0]
    if wanted.upper() not in kinds:
        raise MachineError(f"The {name} plugin has no device {wanted!r}. {choices}")
    return devices[kinds.index(wanted.upper())]
