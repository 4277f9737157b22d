"""The CPU, on which ONNX Runtime runs every operator."""

import contextlib
from typing import Any

from onnxloss.errors import MachineError, OnnxLossError, first_line
from onnxloss.graph import precision
from onnxloss.graph.contract import AttentionLowering, Lowering
from onnxloss.options.models import RunOptions
from onnxloss.runtime import installation, kernel_library
from onnxloss.runtime.backends import denormals, placement
from onnxloss.runtime.backends.backend import Backend
from onnxloss.store.manifest import Manifest


class Cpu(Backend):
    is_device = False
    is_exact = True

    def tuned_for(self, options: RunOptions) -> Backend:
        if options.provider_options:
            raise OnnxLossError("The CPU takes no --provider-option. Name its --provider, or leave it out.")
        return self.with_lowering(
            uneven_rows=installation.has_avx512(),
            linear_attention=installation.has_linear_attention(),
            own_kernels=kernel_library.find() is not None,
        )

    def ensure_usable(self) -> None:
        installation.runtime()

    def refuse_model(self, manifest: Manifest) -> None:
        if precision.of(manifest).multiplies_int8 and installation.has_wrong_int8_products():
            raise MachineError(
                "This ONNX Runtime can get int8 products wrong on this processor, which has AMX. "
                'Run: pip install "onnxruntime>=1.25", or use a model in fp32.'
            )

    def thread_count(self, options: RunOptions) -> int:
        """All the threads that compute at one time."""
        return options.threads or installation.cores()

    def arithmetic(self) -> contextlib.AbstractContextManager:
        return denormals.flushed()

    def open(self, graph: bytes | str, settings: Any, options: RunOptions, is_head: bool) -> Any:
        if denormals.CAN_FLUSH:
            settings.add_session_config_entry("session.set_denormal_as_zero", "1")
        if (library := kernel_library.find()) is not None:
            settings.register_custom_ops_library(str(library.path))
        return installation.runtime().InferenceSession(
            graph, settings, providers=[placement.CPU_NAME], enable_fallback=0
        )

    def load_error(self, error: Exception, options: RunOptions) -> OnnxLossError:
        return OnnxLossError(f"ONNX Runtime could not load the model: {first_line(error)}")

    def run_error(self, error: Exception) -> OnnxLossError:
        return OnnxLossError(f"ONNX Runtime could not run the model: {first_line(error)}")


CPU = Cpu(
    name="cpu",
    lowering=Lowering(AttentionLowering.BLOCKS, tile_width=2048, has_bf16=True),
    batch_tokens=1024,
    row_tokens=None,  # attention in blocks costs only what is visible, so one wide row is free
    max_padding=0.04,
    loss_slice=256,  # 128 and 1,024 are 5% slower
    logits_slice=128,
)
