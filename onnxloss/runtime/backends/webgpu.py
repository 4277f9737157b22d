"""WebGPU, which reaches the GPU of a Mac through Metal, and others through Direct3D or Vulkan."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxloss.errors import MachineError, OnnxLossError, OutOfMemoryError, install_command
from onnxloss.graph.contract import AttentionLowering, BodySignature, Halves, Lowering
from onnxloss.options.models import RunOptions
from onnxloss.runtime.backends import others
from onnxloss.runtime.backends.backend import Backend, largest_tensor
from onnxloss.runtime.batch import AnyBatch

if TYPE_CHECKING:
    from onnxloss.runtime.session import Session

LEAST_LIMIT = 2**27  # bytes. Every WebGPU device takes a buffer of this size; see webgpu_buffers.py.
_FLOAT_BYTES = 4
_TOO_LARGE = re.compile("Too many storage buffers|exceeds the max|larger than the maximum|OUT_OF_DEVICE_MEMORY")


class WebGpu(others.Other):
    title = "WebGPU"
    weights_shortage = "the model's weights onto the GPU. Free some of its memory, or use --precision fp16"
    where = " on the GPU"
    about_fp16 = (
        "WebGPU adds up an fp16 product in fp16, so model.onnx is less exact there than elsewhere. Scoring with "
        "onnxloss adds in fp32. To deploy model.onnx itself on WebGPU, export in fp32."
    )

    def ensure_usable(self) -> None:
        if self.name not in others.installed():
            raise MachineError(f"WebGPU needs ONNX Runtime's plugin for it. Run: {install_command('webgpu')}")
        super().ensure_usable()

    def refuse_batch(self, batch: AnyBatch, signature: BodySignature, folder: Path, options: RunOptions) -> None:
        """As for a lack of memory, so that a batch of several texts is halved."""
        has_scores = signature.has_own_softmax or signature.has_own_attention_kernel
        numbers, subject = largest_tensor(batch, signature.widest_product, has_scores, folder)
        size = numbers * _FLOAT_BYTES
        if size > LEAST_LIMIT:
            from onnxloss.runtime.backends import webgpu_buffers

            if not webgpu_buffers.can_hold(math.ceil(size / LEAST_LIMIT) * LEAST_LIMIT, options):
                raise OutOfMemoryError(
                    f"{subject} needs a tensor of {size / 2**20:,.0f} MiB, which is more than one buffer of this GPU "
                    "holds. Use a smaller --window, or --provider cpu."
                )

    def most_logits(self) -> int:
        return LEAST_LIMIT // _FLOAT_BYTES

    def run_bodies(self, body: "Session", all_feeds: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        return [body.run_on_device(feeds, self.name, 0) for feeds in all_feeds]

    def load_error(self, error: Exception, options: RunOptions) -> OnnxLossError:
        if "Failed to get a WebGPU adapter" in str(error):
            return MachineError(
                "WebGPU finds no GPU. Install its driver, which on Linux must be one for Vulkan, or use --provider cpu."
            )
        return super().load_error(error, options)

    def run_error(self, error: Exception) -> OnnxLossError:
        if _TOO_LARGE.search(str(error)):
            return OutOfMemoryError("A tensor is larger than this GPU takes. Use a smaller --window or --batch-tokens.")
        return super().run_error(error)


WEBGPU: Backend = WebGpu(
    name="webgpu",
    lowering=Lowering(
        AttentionLowering.BOUNDED,
        tile_width=8192,  # at a width of 4,096, such a tile of weights just fits a buffer
        portable_weights=True,
        has_log_softmax=False,
        logic_in_floats=True,
        halves=Halves.WIDE_PRODUCTS,
        widens_in_each_run=True,
    ),
    batch_tokens=2048,
    row_tokens=256,
    max_padding=0.25,
    loss_slice=1024,
    logits_slice=128,
    buffer_bytes=LEAST_LIMIT,
)
