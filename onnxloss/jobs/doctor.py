"""What is installed, and what is wrong with it."""

import importlib.util
import platform
from dataclasses import dataclass

from onnxloss.errors import OnnxLossError, install_command
from onnxloss.runtime import installation
from onnxloss.runtime.providers import CUDA, RunOptions
from onnxloss.store import cache
from onnxloss.version import library_versions

# For each feature: the extra that brings it, then the modules that it needs.
_EXTRAS = {
    "Export and check": ("cpu", "torch", "transformers", "onnxscript"),
    "lm-eval": ("eval", "lm_eval"),
    "Ray": ("ray", "ray"),
    "Parquet": ("parquet", "pyarrow"),
    "Plots": ("plot", "matplotlib"),
}


@dataclass(frozen=True)
class Findings:
    versions: dict[str, str]
    providers: list[str]
    features: dict[str, str]
    cache: str
    problems: list[str]


def diagnose() -> Findings:
    providers, problems, features = [], [], {}
    try:
        providers = installation.runtime().get_available_providers()
    except OnnxLossError as error:
        problems.append(str(error))
    else:
        obstacle = CUDA.obstacle() or _try_cuda()
        features["CUDA"] = "ready" if obstacle is None else f"no: {obstacle}"
        if obstacle is not None and "onnxruntime-gpu" in installation.wheels():
            problems.append(f"CUDA is not usable: {obstacle}.")
    for feature, (extra, *modules) in _EXTRAS.items():
        ready = all(importlib.util.find_spec(name) for name in modules)
        features[feature] = "ready" if ready else f"no: run {install_command(extra)}"
    versions = {"python": platform.python_version(), **library_versions()}
    return Findings(versions, providers, features, str(cache.root()), problems)


def _try_cuda() -> str | None:
    """Open a session, since only that shows whether the libraries load and a GPU answers."""
    import onnx_ir as ir

    from onnxloss.graph import loss
    from onnxloss.runtime.session import SerialisedGraph, Session

    small_graph = loss.stand_alone(loss.LossOptions(), "float32", int32=False)
    content = ir.to_proto(small_graph).SerializeToString()
    try:
        Session(SerialisedGraph(content, cache.root(), {}), RunOptions(CUDA.name))
    except OnnxLossError as error:
        reason = str(error).removeprefix("CUDA is not usable: ")
        return reason.partition(", and `onnxloss doctor`")[0]  # the user is running it already
    return None
