"""One record for each place where a model can run. All that is tuned for a provider is set here."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass

from onnxloss.errors import OnnxLossError, check_count
from onnxloss.graph.contract import AttentionLowering, Lowering
from onnxloss.runtime import installation


@dataclass(frozen=True)
class Provider:
    name: str  # as in --provider
    runtime_name: str  # as ONNX Runtime calls it
    is_gpu: bool
    settings: Callable[["RunOptions"], dict[str, str]]  # ONNX Runtime's options for it
    obstacle: Callable[[], str | None]  # why it cannot work on this machine, with the fix
    lowering: Lowering

    batch_tokens: int  # unless the user gives --batch-tokens
    row_tokens: int | None  # texts are packed into rows of this width; None makes one row of the whole batch
    max_padding: float  # the largest share of a batch that may be padding

    # How many targets the head takes at a time. An attached graph's head always holds slice * vocabulary logits.
    loss_slice: int  # for the loss, which holds slice * tile_width logits
    logits_slice: int  # for anything more, which holds slice * vocabulary logits a few times over

    @property
    def title(self) -> str:
        return self.name.upper()


CPU = Provider(
    name="cpu",
    runtime_name="CPUExecutionProvider",
    is_gpu=False,
    settings=lambda run: {},
    obstacle=lambda: None,
    lowering=Lowering(AttentionLowering.BLOCKS, tile_width=2048, embeddings_on_disk=True),
    batch_tokens=1024,
    row_tokens=None,  # attention in blocks costs only what is visible, so one wide row is free
    max_padding=0.04,
    loss_slice=256,  # 128 and 1,024 are 5% slower
    logits_slice=128,
)

CUDA = Provider(
    name="cuda",
    runtime_name="CUDAExecutionProvider",
    is_gpu=True,
    settings=lambda run: {"device_id": str(run.device), "use_tf32": str(int(run.tf32))},
    obstacle=installation.cuda_obstacle,
    lowering=Lowering(AttentionLowering.MASKED_KERNEL, tile_width=16384, embeddings_on_disk=False),
    batch_tokens=16384,
    row_tokens=512,  # attention over whole rows costs the square of their width
    max_padding=0.25,
    loss_slice=2048,
    logits_slice=512,
)

# onnxruntime-training ended before MultiHeadAttention took the bias that our blocks need.
_OLD_CPU = dataclasses.replace(
    CPU, lowering=dataclasses.replace(CPU.lowering, attention=AttentionLowering.BLOCKS_STANDARD)
)
_BY_NAME = {provider.name: provider for provider in (CPU, CUDA)}


@dataclass(frozen=True)
class RunOptions:
    """Where and how a model runs, as the user said it."""

    provider: str = "cpu"  # a provider's name; for a GPU, perhaps with ":N"
    threads: int | None = None
    batch_tokens: int | None = None
    tf32: bool = False

    def __post_init__(self) -> None:
        parts = re.fullmatch(r"(\w+)(:\d+)?", self.provider) if isinstance(self.provider, str) else None
        if parts is None or parts[1] not in _BY_NAME or (parts[2] and not _BY_NAME[parts[1]].is_gpu):
            raise OnnxLossError(f"Unknown provider {self.provider!r}. Choose cpu, cuda, or cuda:N for GPU N.")
        check_count("threads", self.threads)
        check_count("batch_tokens", self.batch_tokens)

    @property
    def device(self) -> int:
        """Which GPU."""
        return int(self.provider.partition(":")[2] or 0)

    def find_provider(self) -> Provider:
        provider = _BY_NAME[self.provider.partition(":")[0]]
        return _OLD_CPU if provider is CPU and installation.is_old() else provider

    def ensure_usable(self) -> None:
        """Fail before any slow work if this provider cannot run."""
        installation.runtime()
        provider = self.find_provider()
        obstacle = provider.obstacle()
        if obstacle is not None:
            raise unusable(provider, obstacle)


def unusable(provider: Provider, reason: str) -> OnnxLossError:
    return OnnxLossError(f"{provider.title} is not usable: {reason}.")
