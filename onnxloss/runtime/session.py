"""Open and run ONNX Runtime sessions. A GPU never turns into the CPU unannounced."""

import contextlib
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError, first_line, install_command, warn
from onnxloss.progress import is_verbose
from onnxloss.runtime import installation
from onnxloss.runtime.providers import CPU, Provider, RunOptions, unusable

_LOG_WARNINGS, _LOG_ONLY_FATAL = 2, 4
_HEAVY_OPERATOR = re.compile("MatMul|Gemm|Attention|Softmax|Normalization|Conv|Gelu")
_OUT_OF_MEMORY = re.compile("out of memory|failed to allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE)
_GPU_LIBRARY = re.compile("CUDA|cuDNN|cublas")


class OutOfMemoryError(OnnxLossError):
    """A smaller batch may fit."""


@dataclass(frozen=True)
class SerialisedGraph:
    """A graph without its large weights, which are in files under `folder` or in `arrays`."""

    content: bytes
    folder: Path
    arrays: Mapping[str, np.ndarray]


class Session:
    def __init__(
        self,
        graph: Path | SerialisedGraph,
        options: RunOptions,
        in_written_order: bool = False,
        takes_turns: bool = False,
    ) -> None:
        """Nodes run depth first, unless `in_written_order`. The order decides how long each value stays in memory.

        Idle threads spin, since waking one is slow. A session that `takes_turns` with another puts its threads to
        sleep after each run instead, or they would hold the cores that the other needs.
        """
        options.ensure_usable()
        self._provider, self._device = options.find_provider(), options.device
        ort = installation.runtime()
        settings = ort.SessionOptions()
        settings.log_severity_level = _LOG_WARNINGS if is_verbose() else _LOG_ONLY_FATAL
        settings.intra_op_num_threads = options.threads or 0
        settings.enable_mem_pattern = False  # it plans a block for each shape, and shapes keep changing
        if takes_turns:
            settings.add_session_config_entry("session.force_spinning_stop", "1")
        if in_written_order:
            settings.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        if isinstance(graph, SerialisedGraph):
            folder_key = "session.model_external_initializers_file_folder_path"
            settings.add_session_config_entry(folder_key, str(graph.folder))
            # Kept here, since ONNX Runtime may go on reading the arrays.
            self._lent_weights = [ort.OrtValue.ortvalue_from_numpy(array) for array in graph.arrays.values()]
            if self._lent_weights:
                settings.add_external_initializers(list(graph.arrays), self._lent_weights)
        source = graph.content if isinstance(graph, SerialisedGraph) else str(graph)
        self._session = _open(source, settings, options)
        self.inputs = {value.name: value for value in self._session.get_inputs()}
        self.outputs = [value.name for value in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Run on those of `feeds` that the graph takes."""
        with _translated_errors():
            results = self._session.run(None, {name: feeds[name] for name in self.inputs})
        return dict(zip(self.outputs, results, strict=True))

    def run_on_device(self, feeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Like `run`, but the results stay on the provider's device, where another session can take them."""
        with _translated_errors():
            binding = self._session.io_binding()
            for name in self.inputs:
                binding.bind_cpu_input(name, feeds[name])
            for name in self.outputs:
                binding.bind_output(name, self._provider.name, self._device)
            self._session.run_with_iobinding(binding)
        return dict(zip(self.outputs, binding.get_outputs(), strict=True))


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise OutOfMemoryError(
                "Out of memory. Use a smaller --batch-tokens or --window, or --precision fp16."
            ) from error
        raise OnnxLossError(f"ONNX Runtime could not run the model: {first_line(error)}") from error


def _open(source: bytes | str, settings: Any, options: RunOptions) -> Any:
    ort, provider = installation.runtime(), options.find_provider()
    wanted: list[Any] = [(provider.runtime_name, provider.settings(options))]
    if provider.is_gpu:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints advice, and standard output may be JSON
            ort.preload_dlls()
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        wanted.append(CPU.runtime_name)  # for shape arithmetic
    try:
        session = ort.InferenceSession(source, settings, providers=wanted, enable_fallback=0)
    except Exception as error:
        if provider.is_gpu and _GPU_LIBRARY.search(str(error)):
            raise _gpu_failed(provider, first_line(error)) from error
        raise OnnxLossError(f"ONNX Runtime could not load the model: {first_line(error)}") from error
    if provider.is_gpu:
        if provider.runtime_name not in session.get_providers():
            raise _gpu_failed(provider, "its libraries did not load, or there is no such GPU")
        _warn_of_heavy_nodes_on_cpu(session, provider)
    return session


def _warn_of_heavy_nodes_on_cpu(session: Any, provider: Provider) -> None:
    counts: Counter[str] = Counter()
    for part in session.get_provider_graph_assignment_info():
        if part.ep_name == CPU.runtime_name:
            counts.update(node.op_type for node in part.get_nodes() if _HEAVY_OPERATOR.search(node.op_type))
    if counts:
        listed = ", ".join(f"{count} {op_type}" for op_type, count in counts.most_common())
        warn(f"{provider.title} has no kernel for these nodes, so they run on the CPU: {listed}. Try fp32 or fp16.")


def _gpu_failed(provider: Provider, cause: str) -> OnnxLossError:
    fix = f"{install_command('gpu')} brings the libraries, and `onnxloss doctor` checks the rest"
    return unusable(provider, f"{cause}. {fix}")
