"""Open and run ONNX Runtime sessions. Another provider never turns into the CPU unannounced."""

import contextlib
import io
import queue
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.errors import MachineError, OnnxLossError, first_line, install_command, raise_if_out_of_memory
from onnxloss.progress import is_verbose
from onnxloss.runtime import installation
from onnxloss.runtime.backends import denormals, placement, plugins
from onnxloss.runtime.providers import CudaUnusableError, RunOptions

_LOG_WARNINGS, _LOG_ONLY_FATAL = 2, 4
_TRY_THE_CPU = "Try --provider cpu. It said:"
_LONGEST_CAUSE = 600  # characters
_CUDA_LIBRARY = re.compile("CUDA|cuDNN|cublas")
_MISSING_LIBRARY = re.compile("cuDNN is unavailable|Failed to load|cannot open shared object", re.IGNORECASE)
_BEFORE_THE_CAUSE = re.compile(r"Status Message: |\[ONNXRuntimeError\] : \d+ : \w+ : ")
_PLACE_IN_CODE = re.compile(r"\S+\.(cc|h|cu):\d+ ([^()]*\([^()]*\) )?")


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
        is_head: bool = False,
        takes_turns: bool = False,
        keeps_float_products: bool = False,
    ) -> None:
        """Nodes run depth first, but a head's in written order, which decides how long each tile stays in memory.

        Idle threads spin, since waking one is slow. A session that `takes_turns` with another puts its threads to
        sleep after each run instead, or they would hold the cores that the other needs.

        ONNX Runtime turns a product with a dequantised weight into one that rounds its input to int8, unless another
        node reads that weight too. A head has lost the other reader, so it then needs `keeps_float_products`.
        """
        options.ensure_usable()
        self._provider, self._device = options.find_provider(), options.device
        ort = installation.runtime()
        settings = ort.SessionOptions()
        settings.log_severity_level = _LOG_WARNINGS if is_verbose() else _LOG_ONLY_FATAL
        self._threads = options.thread_count if self._provider.is_cpu else options.threads or 0
        settings.intra_op_num_threads = self._threads
        settings.enable_mem_pattern = False  # it plans a block for each shape, and shapes keep changing
        flushes = denormals.CAN_FLUSH and self._provider.is_cpu
        self._arithmetic = denormals.flushed if flushes else contextlib.nullcontext
        if flushes:
            settings.add_session_config_entry("session.set_denormal_as_zero", "1")
        if takes_turns:
            settings.add_session_config_entry("session.force_spinning_stop", "1")
        if keeps_float_products:
            settings.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        if options.maps_weights:
            settings.add_session_config_entry("session.disable_prepacking", "1")
            # The level above this one would hold a float32 copy of each fp16 weight.
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        if is_head or options.maps_weights:  # depth first, a CPU widens every fp16 weight before it uses one
            settings.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        if isinstance(graph, SerialisedGraph):
            folder_key = "session.model_external_initializers_file_folder_path"
            settings.add_session_config_entry(folder_key, str(graph.folder))
            # Kept here, since ONNX Runtime may go on reading the arrays.
            self._lent_weights = [ort.OrtValue.ortvalue_from_numpy(array) for array in graph.arrays.values()]
            if self._lent_weights:
                settings.add_external_initializers(list(graph.arrays), self._lent_weights)
        source = graph.content if isinstance(graph, SerialisedGraph) else str(graph)
        with self._arithmetic():  # undoes what the first session does to this thread
            self._session = _open(source, settings, options)
        if not self._provider.is_cpu:
            placement.report(self._session, self._provider, is_head)
        self.inputs = {value.name: value for value in self._session.get_inputs()}
        self.outputs = [value.name for value in self._session.get_outputs()]

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Run on those of `feeds` that the graph takes."""
        with self._translated_errors(), self._arithmetic():
            results = self._session.run(None, {name: feeds[name] for name in self.inputs})
        return dict(zip(self.outputs, results, strict=True))

    def run_together(self, all_feeds: Sequence[Mapping[str, Any]]) -> list[dict[str, np.ndarray]]:
        """Several runs at once, on a CPU session. Put the largest first.

        The caller does the first, and the session's own threads one each of the others. Those of them that are left
        over, or finish early, help with the products of the runs that go on. So no thread is added.
        """
        first, *others = all_feeds
        if not others or self._threads == 1:  # a process may have lost cores since it planned the runs
            return [self.run(feeds) for feeds in all_feeds]
        # These threads only wait. Ctrl-C cannot interrupt them, so no run outlives its inputs or the interpreter.
        with ThreadPoolExecutor(len(others)) as waiters:
            other_results = waiters.map(self._run_on_own_thread, others)
            return [self.run(first), *other_results]

    def _run_on_own_thread(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        # The callback gets (results, user data, error text). `put` keeps the first, and takes the others as its `block`
        # and `timeout`, which it ignores. A callback in Python could lose the interpreter's lock halfway, and a session
        # that closed just then would wait for it for ever.
        finished: queue.SimpleQueue[list[np.ndarray]] = queue.SimpleQueue()
        with self._translated_errors():
            self._session.run_async(self.outputs, {name: feeds[name] for name in self.inputs}, finished.put, None)
        results = finished.get()
        if not results:  # it failed, and an ordinary run raises the error
            return self.run(feeds)
        return dict(zip(self.outputs, results, strict=True))

    def run_on_device(self, feeds: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Like `run`, but the results stay on the provider's device, where another session can take them."""
        with self._translated_errors():
            binding = self._session.io_binding()
            for name in self.inputs:
                binding.bind_cpu_input(name, feeds[name])
            for name in self.outputs:
                binding.bind_output(name, self._provider.name, self._device)
            self._session.run_with_iobinding(binding)
        return dict(zip(self.outputs, binding.get_outputs(), strict=True))

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            where = " on the GPU" if self._provider.is_cuda else ""
            raise_if_out_of_memory(
                error, f"Out of memory{where}. Use a smaller --batch-tokens or --window, or a lower --precision."
            )
            if self._provider.is_cuda and _MISSING_LIBRARY.search(str(error)):  # cuDNN loads at its first use
                raise _cuda_failed(_cause(error)) from error
            if not self._provider.is_cpu:
                raise OnnxLossError(
                    f"{self._provider.title} could not run the model. {_TRY_THE_CPU} {_cause(error)}"
                ) from error
            raise OnnxLossError(f"ONNX Runtime could not run the model: {first_line(error)}") from error


def _open(source: bytes | str, settings: Any, options: RunOptions) -> Any:
    ort, provider = installation.runtime(), options.find_provider()
    try:
        runtime_name, wanted = _add_provider(settings, options)
        with contextlib.nullcontext() if provider.is_cpu else contextlib.redirect_stdout(io.StringIO()):
            session = ort.InferenceSession(source, settings, providers=wanted, enable_fallback=0)
    except OnnxLossError:
        raise
    except Exception as error:
        raise _load_failed(error, options) from error
    if provider.is_cpu:
        return session
    if runtime_name not in session.get_providers():
        if provider.is_cuda:
            raise _cuda_failed("its libraries did not load, or there is no such GPU")
        raise MachineError(f"{provider.title} did not start. Check its libraries and options; --verbose shows its log.")
    return session


def _add_provider(settings: Any, options: RunOptions) -> tuple[str, list[Any] | None]:
    """Returns ONNX Runtime's name for the provider, and the session's `providers`."""
    ort, provider = installation.runtime(), options.find_provider()
    if provider.is_cpu:
        return placement.CPU_NAME, [placement.CPU_NAME]
    ort.set_default_logger_severity(settings.log_severity_level)  # providers log there too
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if not provider.is_cuda:
        return plugins.add_to_session(provider.name, options.provider_settings(), settings)
    with contextlib.redirect_stdout(io.StringIO()):  # it prints advice, and standard output may be JSON
        ort.preload_dlls()
    settings.add_session_config_entry("session.use_device_allocator_for_initializers", "1")  # with no rounding up
    # The CPU does the arithmetic on shapes.
    return installation.CUDA_NAME, [(installation.CUDA_NAME, options.provider_settings()), placement.CPU_NAME]


def _load_failed(error: Exception, options: RunOptions) -> OnnxLossError:
    provider = options.find_provider()
    if provider.is_cuda:
        shortage = "the model's weights onto the GPU. Free some of its memory, or use a lower --precision"
    else:
        shortage = "the model's weights. Free some memory, or use a folder that was exported in int8"
    raise_if_out_of_memory(error, f"Out of memory while loading {shortage}.")
    if provider.is_cpu:
        return OnnxLossError(f"ONNX Runtime could not load the model: {first_line(error)}")
    if provider.is_cuda and "Invalid device" in str(error):
        return CudaUnusableError(f"there is no GPU {options.device}. They count from 0, and `nvidia-smi -L` lists them")
    if options.provider_options and "option" in str(error).lower():
        return MachineError(f"{provider.title} refused a --provider-option: {_cause(error)}")
    if provider.is_cuda and _CUDA_LIBRARY.search(str(error)):
        return _cuda_failed(_cause(error))
    return OnnxLossError(f"{provider.title} could not load the model. {_TRY_THE_CPU} {_cause(error)}")


def _cause(error: Exception) -> str:
    """A provider's error comes at the end of the names of each node and C++ function that it passed through."""
    innermost = _BEFORE_THE_CAUSE.split(str(error))[-1]
    return " ".join(_PLACE_IN_CODE.sub("", innermost).split())[:_LONGEST_CAUSE]


def _cuda_failed(cause: str) -> CudaUnusableError:
    return CudaUnusableError(f"{cause.rstrip('.')}. {install_command('gpu')} brings the libraries")
