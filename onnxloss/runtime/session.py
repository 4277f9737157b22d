"""Open and run ONNX Runtime sessions. CUDA never turns into the CPU unannounced."""

import contextlib
import io
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError, check_count, first_line, install_command, warn
from onnxloss.progress import is_verbose
from onnxloss.runtime import installation

_CUDA = "CUDAExecutionProvider"
_CPU = "CPUExecutionProvider"
_HEAVY = re.compile("MatMul|Gemm|Attention|Softmax|Normalization|Conv|Gelu")
_OUT_OF_MEMORY = re.compile("out of memory|failed to allocate memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE)


class OutOfMemoryError(OnnxLossError):
    """A smaller batch may fit."""


@dataclass(frozen=True)
class RunOptions:
    """Where and how a model runs."""

    provider: str = "cpu"  # cpu, cuda or cuda:N
    threads: int | None = None
    batch_tokens: int | None = None
    tf32: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.provider, str) or not re.fullmatch(r"cpu|cuda(:\d+)?", self.provider):
            raise OnnxLossError(f"Unknown provider {self.provider!r}. Choose cpu, cuda, or cuda:N for GPU N.")
        check_count("threads", self.threads)
        check_count("batch_tokens", self.batch_tokens)

    @property
    def kind(self) -> str:
        return self.provider.partition(":")[0]

    @property
    def device(self) -> int:
        return int(self.provider.partition(":")[2] or 0)

    def ensure_usable(self) -> None:
        """Fail before any slow work if this provider cannot run."""
        installation.runtime()
        if self.kind == "cuda" and (obstacle := installation.cuda_obstacle()):
            raise OnnxLossError(f"CUDA is not usable: {obstacle}.")


@dataclass(frozen=True)
class Graph:
    """A serialised graph, and where its weights are: in files under `folder`, or in `arrays`."""

    content: bytes
    folder: Path
    arrays: Mapping[str, np.ndarray]


class Session:
    def __init__(self, graph: Path | Graph, options: RunOptions) -> None:
        options.ensure_usable()
        ort = installation.runtime()
        settings = ort.SessionOptions()
        settings.log_severity_level = 2 if is_verbose() else 4
        settings.intra_op_num_threads = options.threads or 0
        settings.enable_mem_pattern = False  # it plans a block for each shape, and shapes keep changing
        if isinstance(graph, Graph):
            folder_key = "session.model_external_initializers_file_folder_path"
            settings.add_session_config_entry(folder_key, str(graph.folder))
            self._lent = [ort.OrtValue.ortvalue_from_numpy(array) for array in graph.arrays.values()]
            if self._lent:
                settings.add_external_initializers(list(graph.arrays), self._lent)
        source = graph.content if isinstance(graph, Graph) else str(graph)
        if options.kind == "cuda":
            self._session = _open_on_cuda(ort, source, settings, options)
        else:
            self._session = _open(ort, source, settings, [_CPU])
        self.inputs = {value.name: value for value in self._session.get_inputs()}
        self.outputs = [value.name for value in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Run on those of `feeds` that the graph takes."""
        try:
            results = self._session.run(None, {name: feeds[name] for name in self.inputs})
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            if _OUT_OF_MEMORY.search(str(error)):
                raise OutOfMemoryError(
                    "Out of memory. Use a smaller --batch-tokens or --window, or --precision fp16."
                ) from error
            raise OnnxLossError(f"ONNX Runtime could not run the model: {first_line(error)}") from error
        return dict(zip(self.outputs, results, strict=True))


def _open(ort: Any, source: bytes | str, settings: Any, providers: list[Any]) -> Any:
    try:
        return ort.InferenceSession(source, settings, providers=providers, enable_fallback=0)
    except Exception as error:
        if len(providers) > 1 and re.search("CUDA|cuDNN|cublas", str(error)):
            raise _cuda_failed(first_line(error)) from error
        raise OnnxLossError(f"ONNX Runtime could not load the model: {first_line(error)}") from error


def _open_on_cuda(ort: Any, source: bytes | str, settings: Any, options: RunOptions) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints advice, and standard output may be JSON
        ort.preload_dlls()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    cuda = {"device_id": str(options.device), "use_tf32": str(int(options.tf32))}
    session = _open(ort, source, settings, [(_CUDA, cuda), _CPU])
    if _CUDA not in session.get_providers():
        raise _cuda_failed("its libraries did not load, or there is no such GPU")
    on_cpu = Counter(
        node.op_type
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == _CPU
        for node in part.get_nodes()
        if _HEAVY.search(node.op_type)
    )
    if on_cpu:
        listed = ", ".join(f"{count} {op_type}" for op_type, count in on_cpu.most_common())
        warn(f"CUDA has no kernel for these nodes, so they run on the CPU: {listed}. Try fp32 or fp16.")
    return session


def _cuda_failed(reason: str) -> OnnxLossError:
    return OnnxLossError(
        f"CUDA is not usable: {reason}. {install_command('gpu')} brings the libraries, and "
        "`onnxloss doctor` checks the rest."
    )
