"""What is installed, and what is wrong with it."""

import importlib.util
import platform
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxloss.errors import OnnxLossError, install_command
from onnxloss.options.models import RunOptions
from onnxloss.runtime import installation, kernel_library
from onnxloss.runtime.backends import cuda_driver, others
from onnxloss.runtime.backends.cuda import CUDA, CudaUnusableError
from onnxloss.store import cache
from onnxloss.version import library_versions

# For each feature: the extra that brings it, then the modules that it needs.
_EXTRAS = {
    "Export and check": ("cpu", "torch", "transformers", "onnxscript"),
    "lm-eval": ("eval", "lm_eval"),
    "Ray": ("ray", "ray"),
    "Parquet": ("parquet", "pyarrow"),
}
_TRIAL_TOLERANCES = {"fp32": 1e-3, "fp16": 0.05}  # nats, between a token's loss on CUDA and on the CPU
_TRIAL_LENGTHS = (2100, 200, 9, 5)  # one text that is long enough for every causal kernel, and some short ones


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
        features["Own CPU kernels"] = kernel_library.describe()
    except OnnxLossError as error:
        problems.append(str(error))
    else:
        obstacle = cuda_driver.obstacle() or _try_cuda()
        features["CUDA"] = "ready" if obstacle is None else f"no: {obstacle}"
        if obstacle is not None and cuda_driver.CUDA_NAME in providers:
            problems.append(str(CudaUnusableError(obstacle)))
        features["Other providers"] = ", ".join(others.installed()) or "none"
    for feature, (extra, *modules) in _EXTRAS.items():
        ready = all(importlib.util.find_spec(name) for name in modules)
        features[feature] = "ready" if ready else f"no: run {install_command(extra)}"
    versions = {"python": platform.python_version(), **library_versions()}
    return Findings(versions, providers, features, str(cache.root()), problems)


def _try_cuda() -> str | None:
    """Score a small model there and on the CPU. Some libraries, such as cuDNN, load only when a kernel needs them."""
    for precision, tolerance in _TRIAL_TOLERANCES.items():
        try:
            on_cpu, on_cuda = _trial_losses(precision, [RunOptions(), RunOptions(provider=CUDA.name)])
        except CudaUnusableError as error:
            return error.reason
        except OnnxLossError as error:
            return f"a small {precision} model failed on it. {str(error).rstrip('.')}"
        difference = np.abs(on_cuda - on_cpu).max()
        if difference > tolerance:
            return (
                f"a small {precision} model's losses differ from the CPU's by up to {difference:.2g}. "
                "Use --provider cpu, and please report this with the versions above"
            )
    return None


def _trial_losses(precision: str, runs: list[RunOptions]) -> list[np.ndarray]:
    from onnxloss.checks.parity import trial_model
    from onnxloss.graph.precision.fp16 import halves
    from onnxloss.jobs.export import folders
    from onnxloss.runtime.runner import Runner
    from onnxloss.scoring.engine import Engine
    from onnxloss.scoring.request import Request

    random = np.random.default_rng(0)
    requests = [Request.next_tokens(random.integers(0, trial_model.VOCABULARY, length)) for length in _TRIAL_LENGTHS]
    core, manifest = trial_model.core(), trial_model.manifest(precision)
    with tempfile.TemporaryDirectory() as folder:
        folders.write_graphs(
            Path(folder), halves.narrow(core, halves.matrices(core)) if precision == "fp16" else core, manifest
        )
        answers = [Engine(Runner(Path(folder), manifest, run)).answer(requests) for run in runs]
    return [np.concatenate([answer["loss"] for answer in run_answers]) for run_answers in answers]
