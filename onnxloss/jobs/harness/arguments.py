"""The model arguments of lm-eval's `hf` backend, as they apply here. docs/protocols.md lists them."""

import inspect
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError
from onnxloss.jobs.load import load
from onnxloss.notices import tell, warn
from onnxloss.runtime.backends import cuda_driver
from onnxloss.runtime.backends.cpu import CPU

_HARNESS_DEFAULT_DEVICE = "cuda:0"  # its command line passes this unasked
_PRECISION_BY_DTYPE = {"auto": None, "float32": "fp32", "float": "fp32", "float16": "fp16", "half": "fp16"}
# These choose how PyTorch gets to its result, and not the result.
_WITHOUT_EFFECT = (
    "attn_implementation",
    "batch_size",
    "logits_cache",
    "low_cpu_mem_usage",
    "max_batch_size",
    "max_cpu_memory",
    "max_memory_per_gpu",
    "offload_folder",
    "truncation",
    "use_fast_tokenizer",
)
# These may stand at what we do anyway. Any other value is refused, with this advice.
_USE_HF = "Leave it out, or use the `hf` backend"
_FIXED = {
    "softmax_dtype": ((None, "float32"), "The softmax is always in float32, so leave it out"),
    "mixed_precision_dtype": ((None,), "Pass dtype=float16 for half precision"),
    "parallelize": ((None, False), "A model runs on one device, so leave it out"),
    "load_in_8bit": ((None, False), "Pass precision=int8"),
    "load_in_4bit": ((None, False), _USE_HF),
    "autogptq": ((None, False), _USE_HF),
    "gptqmodel": ((None, False), _USE_HF),
    "gguf_file": ((None,), _USE_HF),
    "delta": ((None,), _USE_HF),
}


def for_load(pretrained: Any, device: str | None, arguments: dict[str, Any]) -> dict[str, Any]:
    """The keywords for `onnxloss.load`, the model among them."""
    keywords = {name: value for name, value in arguments.items() if name not in _WITHOUT_EFFECT}
    revision = keywords.pop("revision", None)
    if revision not in (None, "main"):
        keywords["revision"] = str(revision)  # the harness reads revision=143000 as a number
    if (adapter := keywords.pop("peft", None)) is not None:
        if keywords.get("subfolder") or not isinstance(pretrained, str | Path):
            raise OnnxLossError(
                "With peft, pretrained must be the base's Hub name or its own folder, with no subfolder."
            )
        if "revision" in keywords:  # `hf` asks both repositories for it
            raise OnnxLossError("With peft, leave out revision. Or pass the adapter as pretrained, with its revision.")
        pretrained, keywords["base"] = adapter, pretrained
    if (backend := keywords.pop("backend", "default")) != "default":
        keywords["task"] = backend
    _pop_fixed(keywords)
    precision = _precision(keywords.pop("dtype", None))
    if precision is not None and keywords.setdefault("precision", precision) != precision:
        raise OnnxLossError(f"dtype asks for {precision}, and precision for {keywords['precision']}. Pass one of them.")
    if "provider" not in keywords:
        keywords["provider"] = _provider(device)

    unknown = sorted(keywords.keys() - inspect.signature(load).parameters.keys())
    if unknown:
        raise OnnxLossError(f"The onnxloss backend has no model argument {unknown[0]!r}. {_USE_HF}.")
    return {**keywords, "model": pretrained}


def _pop_fixed(keywords: dict[str, Any]) -> None:
    for name, (accepted, advice) in _FIXED.items():
        value = keywords.pop(name, accepted[0])
        if (_dtype_name(value) if name.endswith("dtype") else value) not in accepted:
            raise OnnxLossError(f"The onnxloss backend cannot honour {name}={value}. {advice}.")


def _precision(dtype: Any) -> str | None:
    name = _dtype_name(dtype) or "auto"
    if name == "bfloat16":
        tell(
            "unlike-hf",
            "ONNX Runtime cannot run these models in bfloat16. dtype is taken as auto, which is more exact.",
        )
        return None
    if name not in _PRECISION_BY_DTYPE:
        raise OnnxLossError(f"Unknown dtype {name!r}. Choose auto, float32 or float16, or pass precision=int8.")
    return _PRECISION_BY_DTYPE[name]


def _dtype_name(dtype: Any) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def _provider(device: str | None) -> str:
    """As with `hf`, the default device means the CPU where there is no GPU, and "cuda" insists on one."""
    if device == _HARNESS_DEFAULT_DEVICE and (obstacle := cuda_driver.obstacle()) is not None:
        warn(f"Running on the CPU, since {obstacle}. Pass --device cpu to say that you mean it.")
        return CPU.name
    return device or CPU.name
