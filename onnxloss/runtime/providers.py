"""One record for each place where a model can run. All that is tuned for a provider is set here."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxloss.errors import MachineError, OnnxLossError, check_count
from onnxloss.graph.contract import AttentionLowering, Lowering
from onnxloss.runtime import installation
from onnxloss.runtime.backends import plugins

# The bits of CUDA's `sdpa_kernel` option. cuDNN's attention is left out, since it builds a plan for each exact shape.
_FLASH, _MEMORY_EFFICIENT, _UNFUSED = 1, 2, 16
_FIRST_GENERATION_WITH_FLASH = 8
_SET_BY_OUR_FLAGS = {"device_id": "--provider cuda:N", "use_tf32": "--tf32"}


@dataclass(frozen=True)
class Provider:
    name: str  # as in --provider
    lowering: Lowering

    batch_tokens: int  # unless the user gives --batch-tokens
    row_tokens: int | None  # texts are packed into rows of this width; None makes one row of the whole batch
    max_padding: float  # the largest share of a batch that may be padding

    # How many targets the head takes at a time. An attached graph's head always holds slice * vocabulary logits.
    loss_slice: int  # for the loss, which holds slice * tile_width logits
    logits_slice: int  # for anything more, which holds slice * vocabulary logits a few times over

    @property
    def is_cpu(self) -> bool:
        return self.name == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.name == "cuda"

    @property
    def title(self) -> str:
        return self.name.upper() if self.is_cpu or self.is_cuda else f"The {self.name} provider"

    def with_lowering(self, **changes: Any) -> "Provider":
        return dataclasses.replace(self, lowering=dataclasses.replace(self.lowering, **changes))


CPU = Provider(
    name="cpu",
    lowering=Lowering(AttentionLowering.BLOCKS, tile_width=2048),
    batch_tokens=1024,
    row_tokens=None,  # attention in blocks costs only what is visible, so one wide row is free
    max_padding=0.04,
    loss_slice=256,  # 128 and 1,024 are 5% slower
    logits_slice=128,
)

CUDA = Provider(
    name="cuda",
    lowering=Lowering(
        AttentionLowering.GPU_KERNELS_WITH_FLASH, tile_width=32768, portable_int8=True, stay_in_fp16=True
    ),
    batch_tokens=8192,
    row_tokens=512,  # masked attention costs the square of a row's width
    max_padding=0.25,
    loss_slice=2048,
    logits_slice=512,
)

OTHER = Provider(
    name="other",  # replaced by each one's own
    lowering=Lowering(AttentionLowering.WHOLE_ROWS, tile_width=16384, standard_operators=True, portable_int8=True),
    batch_tokens=2048,
    row_tokens=256,
    max_padding=0.25,
    loss_slice=512,
    logits_slice=128,
)


CUDA_WITHOUT_FLASH = CUDA.with_lowering(attention=AttentionLowering.GPU_KERNELS)

OptionPairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class RunOptions:
    """Where and how a model runs."""

    provider: str = "cpu"  # a provider's name; for CUDA, perhaps with ":N"
    threads: int | None = None
    batch_tokens: int | None = None
    tf32: bool = False
    provider_options: OptionPairs = ()  # from `option_pairs`
    # Leave the weights in their file, for the system to page in. That is slower, but any model fits. For a CPU.
    maps_weights: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.provider, str) or not re.fullmatch(r"[a-z0-9_]+|cuda:\d+", self.provider):
            raise _unknown(self.provider)
        check_count("threads", self.threads)
        check_count("batch_tokens", self.batch_tokens)
        for key, _ in self.provider_options:
            if self.name == CPU.name:
                raise OnnxLossError("The CPU takes no --provider-option. Name its --provider, or leave it out.")
            if self.name == CUDA.name and key in _SET_BY_OUR_FLAGS:
                raise OnnxLossError(f"Use {_SET_BY_OUR_FLAGS[key]} in place of the provider option {key}.")

    @property
    def name(self) -> str:
        return self.provider.partition(":")[0]

    @property
    def device(self) -> int:
        """Which GPU."""
        return int(self.provider.partition(":")[2] or 0)

    @property
    def thread_count(self) -> int:
        """On a CPU: all the threads that compute at one time."""
        return self.threads or installation.cores()

    def on_cpu(self) -> "RunOptions":
        return self if self.name == CPU.name else RunOptions(threads=self.threads)

    def mapped_on_cpu(self) -> "RunOptions":
        return dataclasses.replace(self.on_cpu(), maps_weights=True)

    def provider_settings(self) -> dict[str, str]:
        """What ONNX Runtime is given for the provider."""
        if self.name != CUDA.name:
            return dict(self.provider_options)
        return {
            "device_id": str(self.device),
            "use_tf32": str(int(self.tf32)),
            "sdpa_kernel": str(_FLASH | _MEMORY_EFFICIENT | _UNFUSED),
            "arena_extend_strategy": "kSameAsRequested",  # by default, each extension is twice the last
            **dict(self.provider_options),
        }

    def find_provider(self) -> Provider:
        if self.name == CPU.name:
            return CPU.with_lowering(
                uneven_rows=installation.has_avx512(), linear_attention=installation.has_linear_attention()
            )
        if self.name != CUDA.name:
            return dataclasses.replace(OTHER, name=self.name)
        kernels = self.provider_settings()["sdpa_kernel"]
        allows_flash = kernels.isdecimal() and int(kernels) & _FLASH
        has_flash = installation.gpu_generation(self.device) >= _FIRST_GENERATION_WITH_FLASH
        return CUDA if allows_flash and has_flash else CUDA_WITHOUT_FLASH

    def ensure_usable(self) -> None:
        """Fail before any slow work if this provider cannot run."""
        ort = installation.runtime()
        if self.name == CUDA.name:
            if (obstacle := installation.cuda_obstacle()) is not None:
                raise CudaUnusableError(obstacle)
        elif self.name != CPU.name and self.name not in plugins.installed():
            raise _unknown(self.name)
        if self.name != CPU.name and not hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"):
            raise MachineError(
                f"--provider {self.name} needs ONNX Runtime 1.24, and this is {ort.__version__}. Upgrade it."
            )


class CudaUnusableError(MachineError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"CUDA is not usable: {self.reason}."


def option_pairs(options: Mapping[str, object] | None) -> OptionPairs:
    """A caller's `provider_options`, as text. ONNX Runtime takes 1 and 0 for true and false."""
    if options is None:
        return ()
    if not isinstance(options, Mapping):
        raise OnnxLossError(f'provider_options must be a dict, such as {{"device_type": "NPU"}}, not {options!r}.')
    as_text = {str(key): str(int(value) if isinstance(value, bool) else value) for key, value in options.items()}
    return tuple(sorted(as_text.items()))


def _unknown(name: object) -> OnnxLossError:
    choices = ", ".join(["cpu", "cuda", "cuda:N for GPU N", *plugins.installed()])
    return OnnxLossError(
        f"Unknown provider {name!r}. Choose one of: {choices}. For another, install its ONNX Runtime wheel or its "
        "plugin, such as onnxruntime-ep-openvino."
    )
