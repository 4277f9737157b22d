"""Where a model comes from, and where it runs."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from onnxloss.errors import OnnxLossError, check_count
from onnxloss.options.group import Flag, Group

running = functools.partial(Flag, panel="Running the model")
finding = functools.partial(Flag, panel="Finding the model")
PROVIDERS_HELP = "Where to run: cpu, cuda, cuda:N for GPU N, webgpu, or another installed provider, such as openvino."
AdapterBase = Annotated[
    str | Path | None,
    finding("For a LoRA adapter, the model to merge it into. Default: the one that it names.", typed=str),
]


def _keys_and_values(typed: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for option in typed:
        key, equals, value = option.partition("=")
        if not key or not equals:
            raise OnnxLossError(f"--provider-option takes KEY=VALUE, such as device_type=NPU, not {option!r}.")
        if found.setdefault(key, value) != value:
            raise OnnxLossError(f"--provider-option gives {key} two values. Keep one.")
    return found


@dataclass(frozen=True, kw_only=True)
class Hardware(Group):
    provider: Annotated[str, running(PROVIDERS_HELP)] = "cpu"
    provider_options: Annotated[
        Mapping[str, object] | None,
        running(
            "An option of ONNX Runtime's for that provider. Repeat it for several.",
            "KEY=VALUE",
            names=("--provider-option",),
            typed=list[str],
            parse=_keys_and_values,
        ),
    ] = None
    threads: Annotated[int | None, running("CPU threads to use. Default: one for each core.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("threads", self.threads)
        if not isinstance(given := self.provider_options, Mapping | None):
            raise OnnxLossError(f'provider_options must be a dict, such as {{"device_type": "NPU"}}, not {given!r}.')

    @property
    def run(self) -> "RunOptions":
        return self.part(RunOptions)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Hardware):
    """Where and how a model runs. runtime/backends has what follows from these."""

    batch_tokens: Annotated[
        int | None,
        running(
            "How many tokens make a batch. A CPU runs up to one batch on each thread. Lower it to save memory. "
            "Default: 1,024 on a CPU, 8,192 on CUDA, and 2,048 on other providers."
        ),
    ] = None
    tf32: Annotated[bool, running("Let a GPU round fp32 products to TF32: faster, and less exact.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("batch_tokens", self.batch_tokens)

    @property
    def provider_settings(self) -> dict[str, str]:
        """`provider_options` as text. ONNX Runtime takes 1 and 0 for true and false."""
        given = (self.provider_options or {}).items()
        return {str(key): str(int(value) if isinstance(value, bool) else value) for key, value in given}

    def on_cpu(self) -> "RunOptions":
        return self if self.provider == RunOptions.provider else RunOptions(threads=self.threads)

    def mapped_on_cpu(self) -> "RunOptions":
        return self.on_cpu().part(MappedWeights)


class MappedWeights(RunOptions):
    """Leave the weights in their file, for the system to page in. That is slower, but any model fits. For a CPU."""


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions(Group):
    tokenizer: Annotated[
        Any,
        finding("Use this tokenizer in place of the model's own: a Hub name, a folder or a tokenizer.json.", typed=str),
    ] = None
    trust_remote_code: Annotated[bool, finding("Allow code from the model's repository to run.")] = False


@dataclass(frozen=True, kw_only=True)
class SourceOptions(TokenizerOptions):
    revision: Annotated[str | None, finding("The branch, tag or commit of a model on the Hub.")] = None
    subfolder: Annotated[str | None, finding("The folder, inside the one that is named, that holds the model.")] = None
    base: AdapterBase = None
    task: Annotated[
        str | None,
        finding(
            "What the model predicts: causal, masked, seq2seq, classification or token-classification. Default: what "
            "its checkpoint says.",
            "TASK",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class LoadOptions(SourceOptions, RunOptions):
    """How to run a model, and how to prepare one that is not an exported folder yet."""

    precision: Annotated[
        str | None,
        running("The precision for a model that is not exported yet. Default: fp32.", "fp32|bf16|fp16|int8|int4"),
    ] = None
    device: int | None = None  # the N of cuda:N

    @property
    def run(self) -> RunOptions:
        if self.device is None:
            return self.part(RunOptions)
        if self.provider != "cuda":
            raise OnnxLossError('device picks a GPU, so it needs provider="cuda".')
        return self.part(RunOptions, provider=f"{self.provider}:{self.device}")
