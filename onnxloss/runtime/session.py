"""Open and run ONNX Runtime sessions."""

import contextlib
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError, raise_if_out_of_memory
from onnxloss.options.models import MappedWeights, RunOptions
from onnxloss.progress import is_verbose
from onnxloss.runtime import backends, installation
from onnxloss.runtime.backends.backend import Backend

_LOG_WARNINGS, _LOG_ONLY_FATAL = 2, 4


@dataclass(frozen=True)
class SerialisedGraph:
    """A graph without its large weights, which are in files under `folder` or in `arrays`."""

    content: bytes
    folder: Path
    arrays: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Input:
    type: str
    shape: list[int | str | None]


class _Held:
    """A session, or a value on a device. Any thread may drop it, so it is freed in the backend's turn."""

    def __init__(self, item: Any, backend: Backend) -> None:
        self.item, self.turn = item, backend.turn()

    def __del__(self) -> None:
        with self.turn:
            del self.item


class Session:
    def __init__(
        self,
        graph: Path | SerialisedGraph,
        options: RunOptions,
        is_head: bool = False,
        takes_turns: bool = False,
        keeps_float_products: bool = False,
        unfused: bool = False,
    ) -> None:
        """Nodes run depth first, but a head's in written order, which decides how long each tile stays in memory.

        Idle threads spin, since waking one is slow. A session that `takes_turns` with another puts its threads to
        sleep after each run instead, or they would hold the cores that the other needs.

        ONNX Runtime turns a product with a dequantised weight into one that rounds its input to int8, unless another
        node reads that weight too. A head has lost the other reader, so it then needs `keeps_float_products`.
        """
        self.options, self._backend = options, backends.of(options)
        self._backend.ensure_usable()
        ort = installation.runtime()
        settings = ort.SessionOptions()
        settings.log_severity_level = _LOG_WARNINGS if is_verbose() else _LOG_ONLY_FATAL
        self._threads = self._backend.thread_count(options)
        settings.intra_op_num_threads = self._threads
        settings.enable_mem_pattern = False  # it plans a block for each shape, and shapes keep changing
        if takes_turns:
            settings.add_session_config_entry("session.force_spinning_stop", "1")
        if keeps_float_products:
            settings.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        maps_weights = isinstance(options, MappedWeights)
        if maps_weights:
            settings.add_session_config_entry("session.disable_prepacking", "1")
            # The level above this one would hold a float32 copy of each fp16 weight.
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        if unfused:
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        if is_head or maps_weights:  # depth first, a CPU widens every fp16 weight before it uses one
            settings.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        if isinstance(graph, SerialisedGraph):
            folder_key = "session.model_external_initializers_file_folder_path"
            settings.add_session_config_entry(folder_key, str(graph.folder))
            # Kept here, since ONNX Runtime may go on reading the arrays.
            self._lent_weights = [ort.OrtValue.ortvalue_from_numpy(array) for array in graph.arrays.values()]
            if self._lent_weights:
                settings.add_external_initializers(list(graph.arrays), self._lent_weights)
        source = graph.content if isinstance(graph, SerialisedGraph) else str(graph)
        shortage = f"Out of memory while loading {self._backend.weights_shortage}."
        with self._guarded(shortage, lambda error: self._backend.load_error(error, options)):
            self._held = _Held(self._backend.open(source, settings, options, is_head), self._backend)
        # The description of an input would keep its session alive.
        self.inputs = {value.name: Input(value.type, value.shape) for value in self._session.get_inputs()}
        self.outputs = [value.name for value in self._session.get_outputs()]

    @property
    def _session(self) -> Any:
        return self._held.item

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Run on those of `feeds` that the graph takes."""
        with self._running():
            results = self._session.run(None, {name: _item(feeds[name]) for name in self.inputs})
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
        with self._running():
            self._session.run_async(self.outputs, {name: feeds[name] for name in self.inputs}, finished.put, None)
        results = finished.get()
        if not results:  # it failed, and an ordinary run raises the error
            return self.run(feeds)
        return dict(zip(self.outputs, results, strict=True))

    def run_on_device(self, feeds: Mapping[str, np.ndarray], device_type: str, device: int) -> dict[str, Any]:
        """Like `run`, but the results stay on a device, where another session can take them."""
        with self._running():
            binding = self._session.io_binding()
            for name in self.inputs:
                binding.bind_cpu_input(name, feeds[name])
            for name in self.outputs:
                binding.bind_output(name, device_type, device)
            self._session.run_with_iobinding(binding)
            results = [_Held(value, self._backend) for value in binding.get_outputs()]
            del binding
        return dict(zip(self.outputs, results, strict=True))

    def _running(self) -> contextlib.AbstractContextManager:
        advice = "Use a smaller --batch-tokens or --window, or a lower --precision."
        return self._guarded(f"Out of memory{self._backend.where}. {advice}", self._backend.run_error)

    @contextlib.contextmanager
    def _guarded(self, shortage: str, translate: Callable[[Exception], OnnxLossError]) -> Iterator[None]:
        """With the backend's arithmetic, which also undoes what opening a session does to this thread."""
        try:
            with self._backend.turn(), self._backend.arithmetic():
                yield
        except OnnxLossError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise_if_out_of_memory(error, shortage)
            raise translate(error) from error


def _item(fed: Any) -> Any:
    return fed.item if isinstance(fed, _Held) else fed


def on_the_host(result: Any) -> np.ndarray:
    if not isinstance(result, _Held):
        return result
    with result.turn:
        return result.item.numpy()
