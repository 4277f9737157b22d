"""NVIDIA's GPUs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from onnxloss.errors import MachineError, OnnxLossError, install_command
from onnxloss.graph.contract import AttentionLowering, BodySignature, Halves, Lowering
from onnxloss.options.models import RunOptions
from onnxloss.runtime import installation
from onnxloss.runtime.backends import cuda_driver, placement
from onnxloss.runtime.backends.backend import Backend, cause_of, largest_tensor
from onnxloss.runtime.batch import AnyBatch
from onnxloss.version import installed

if TYPE_CHECKING:
    from onnxloss.runtime.session import Session

# The bits of the `sdpa_kernel` option. cuDNN's attention is left out, since it builds a plan for each exact shape.
_FLASH, _MEMORY_EFFICIENT, _UNFUSED = 1, 2, 16
_FIRST_GENERATION_WITH_FLASH = 8
_SET_BY_OUR_FLAGS = {"device_id": "--provider cuda:N", "use_tf32": "--tf32"}
_MOST_NUMBERS = 2**31 - 1
_LIBRARY_PACKAGES = ("nvidia-cublas", "nvidia-cublas-cu12", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
_LIBRARY = re.compile("CUDA|cuDNN|cublas")
_MISSING_LIBRARY = re.compile("cuDNN is unavailable|Failed to load|cannot open shared object", re.IGNORECASE)
_QUANTISED_PRODUCT = re.compile("MatMulInteger|MatMulNBits|QuantizeMatMul|QLinearMatMul|QGemm|QAttention")


class CudaUnusableError(MachineError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"CUDA is not usable: {self.reason}."


class Cuda(Backend):
    title = "CUDA"
    is_exact = takes_tf32 = keeps_memory = True
    gpus = 1
    weights_shortage = "the model's weights onto the GPU. Free some of its memory, or use a lower --precision"
    where = " on the GPU"

    def tuned_for(self, options: RunOptions) -> Backend:
        for key in options.provider_settings.keys() & _SET_BY_OUR_FLAGS:
            raise OnnxLossError(f"Use {_SET_BY_OUR_FLAGS[key]} in place of the provider option {key}.")
        kernels = _settings(options)["sdpa_kernel"]
        allows_flash = kernels.isdecimal() and int(kernels) & _FLASH
        has_flash = cuda_driver.gpu_generation(_gpu(options)) >= _FIRST_GENERATION_WITH_FLASH
        return CUDA if allows_flash and has_flash else CUDA_WITHOUT_FLASH

    def ensure_usable(self) -> None:
        if (obstacle := cuda_driver.obstacle()) is not None:
            raise CudaUnusableError(obstacle)
        super().ensure_usable()

    def with_standard_operators(self) -> Self:
        return self.with_lowering(attention=AttentionLowering.BOUNDED, standard_operators=True, stay_in_fp16=False)

    def describe_device(self, options: RunOptions) -> object:
        gpu = cuda_driver.gpu_name(_gpu(options)), cuda_driver.gpu_generation(_gpu(options))
        return gpu, cuda_driver.driver_version(), installation.runtime().__version__, installed(*_LIBRARY_PACKAGES)

    def refuse_batch(self, batch: AnyBatch, signature: BodySignature, folder: Path, options: RunOptions) -> None:
        """The kernels count in 32 bits. On a larger tensor, some of them skip part of their work without an error."""
        largest, subject = largest_tensor(batch, signature.widest_product, signature.has_own_softmax, folder)
        if largest > _MOST_NUMBERS:
            raise OnnxLossError(
                f"{subject} needs a tensor of {largest:,} numbers. CUDA's kernels take at most {_MOST_NUMBERS:,}. "
                "Use a smaller --window or --batch-tokens."
            )

    def add_to(self, settings: Any, options: RunOptions) -> tuple[str, list[Any] | None]:
        installation.runtime().preload_dlls()
        settings.add_session_config_entry("session.use_device_allocator_for_initializers", "1")  # with no rounding up
        # The CPU does the arithmetic on shapes.
        return cuda_driver.CUDA_NAME, [(cuda_driver.CUDA_NAME, _settings(options)), placement.CPU_NAME]

    def judge_placement(self, left_to_cpu: Mapping[str, int]) -> None:
        if any(map(_QUANTISED_PRODUCT.search, left_to_cpu)):
            raise MachineError(
                "CUDA has no kernel for this model's quantised products, and would leave these to the CPU: "
                f"{placement.listed(left_to_cpu)}. Use --provider cpu, or export its source with --precision fp16 "
                "or int8."
            )
        super().judge_placement(left_to_cpu)

    def run_bodies(self, body: "Session", all_feeds: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        return [body.run_on_device(feeds, self.name, _gpu(body.options)) for feeds in all_feeds]

    def did_not_start(self) -> OnnxLossError:
        return _lacks_libraries("its libraries did not load, or there is no such GPU")

    def load_error(self, error: Exception, options: RunOptions) -> OnnxLossError:
        if "Invalid device" in str(error):
            return CudaUnusableError(
                f"there is no GPU {_gpu(options)}. They count from 0, and `nvidia-smi -L` lists them"
            )
        general = super().load_error(error, options)
        is_about_libraries = _LIBRARY.search(str(error)) and not isinstance(general, MachineError)
        return _lacks_libraries(cause_of(error)) if is_about_libraries else general

    def run_error(self, error: Exception) -> OnnxLossError:
        """cuDNN loads at its first use."""
        return _lacks_libraries(cause_of(error)) if _MISSING_LIBRARY.search(str(error)) else super().run_error(error)


def _gpu(options: RunOptions) -> int:
    return int(options.provider.partition(":")[2] or 0)


def _settings(options: RunOptions) -> dict[str, str]:
    return {
        "device_id": str(_gpu(options)),
        "use_tf32": str(int(options.tf32)),
        "sdpa_kernel": str(_FLASH | _MEMORY_EFFICIENT | _UNFUSED),
        "arena_extend_strategy": "kSameAsRequested",  # by default, each extension is twice the last
        **options.provider_settings,
    }


def _lacks_libraries(cause: str) -> CudaUnusableError:
    return CudaUnusableError(f"{cause.rstrip('.')}. {install_command('gpu')} brings the libraries")


CUDA = Cuda(
    name="cuda",
    lowering=Lowering(
        AttentionLowering.GPU_KERNELS_WITH_FLASH,
        tile_width=32768,
        portable_weights=True,
        has_bf16=True,
        halves=Halves.WIDE_LOGITS,
        widens_in_each_run=True,
        stay_in_fp16=True,
    ),
    batch_tokens=8192,
    row_tokens=512,  # masked attention costs the square of a row's width
    max_padding=0.25,
    loss_slice=2048,
    logits_slice=512,
    buffer_bytes=2**29,
)
CUDA_WITHOUT_FLASH = CUDA.with_lowering(attention=AttentionLowering.GPU_KERNELS)
# For a CPU to run, which computes the logits in fp32 by itself.
SIMULATED = CUDA.with_lowering(halves=Halves.AS_STORED, simulates_fp16=True, tile_width=2048)
