"""The three kinds of stored model: a plain checkpoint, a quantised one, and a GGUF file."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations import peft as peft_integration
from transformers.models.auto import auto_factory

from onnxloss import patching
from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load import kinds, lazy_weights, quantised, stored_weights
from onnxloss.exporters.load.gguf import configs as gguf_configs
from onnxloss.exporters.load.gguf import file as gguf_file
from onnxloss.exporters.load.gguf import weights as gguf_weights
from onnxloss.exporters.load.inspection import OTHER_MODALITIES
from onnxloss.exporters.load.origin import Origin
from onnxloss.exporters.load.quantised.scheme import Scheme
from onnxloss.notices import tell
from onnxloss.store.gguf_location import GgufLocation
from onnxloss.store.location import Location
from onnxloss.store.manifest import GENERATION_CONFIG_FILE

_WRAPPER_PREFIXES = {r"_orig_mod\.": "", r"^module\.": ""}  # torch.compile and DataParallel put these in weights' names
_TYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_LOADING = {
    "dtype": torch.float32,
    "attn_implementation": "eager",
    "output_loading_info": True,
    "ignore_mismatched_sizes": True,  # so that the report names them
}

# The model, transformers' report of the weights that did not fit it, and the tensors that it was given.
Loaded = tuple[Any, dict[str, Any], dict[str, Tensor]]


def of(origin: Origin) -> "Source":
    location = origin.checkpoint.weights
    if isinstance(location, GgufLocation):
        return _Gguf(gguf_file.read(location))
    scheme = quantised.scheme_of(location)
    trusts = origin.trust_remote_code
    return _Plain(location, trusts) if scheme is None else _Quantised(location, trusts, scheme)


def let_go() -> None:
    """Of what was kept for the next reader of the same source."""
    gguf_file.forget()


class Source:
    @property
    def quantised_as(self) -> str | None:
        return None

    def config(self) -> Any:
        raise NotImplementedError

    def load(self, auto_class: Any, empty: Any) -> Loaded:
        """`empty` is the model on the meta device."""
        raise NotImplementedError

    def stored_form(self, model: Any) -> tuple[str, int]:
        """The name of its format, and its size in bytes."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Plain(Source):
    location: Location
    trust_remote_code: bool

    def config(self) -> Any:
        here = self.location.with_config(self.trust_remote_code)
        return transformers.AutoConfig.from_pretrained(here.name, **self._keywords(here))

    def load(self, auto_class: Any, empty: Any) -> Loaded:
        here, stored = self._stored(empty)
        self._refuse_codes(stored, empty, "its settings name no quantisation")

        def read(**options: Any) -> Any:
            if kinds.task_of_model(empty) in kinds.CLASSIFIER_ENDINGS.values():  # an adapter may have set its classes
                options["config"] = empty.config
            with _adapters_hidden(), lazy_weights.while_loading():
                return auto_class.from_pretrained(here.name, **_LOADING, **self._keywords(here), **options)

        model, report = read()
        if report["missing_keys"] and any(map(_has_wrapper_prefix, report["unexpected_keys"])):
            del model
            model, report = read(key_mapping=_WRAPPER_PREFIXES)
        return model, report, stored

    def stored_form(self, model: Any) -> tuple[str, int]:
        counts = Counter[torch.dtype]()
        for name, weight in model.named_parameters():
            counts[lazy_weights.stored_type(weight)] += 0 if re.search(OTHER_MODALITIES, name) else weight.numel()
        ((commonest, _),) = counts.most_common(1)
        return _TYPE_NAMES[commonest], counts.total() * commonest.itemsize

    def _stored(self, model: Any) -> tuple[Location, dict[str, Tensor]]:
        """A copy of the checkpoint on this machine, and its tensors."""
        here = self.location.with_weights(self.trust_remote_code)
        return here, stored_weights.read(self.location, here.folder, model)

    def _keywords(self, here: Location) -> dict[str, Any]:
        return {"subfolder": here.subfolder or "", "trust_remote_code": self.trust_remote_code}

    def _refuse_codes(self, tensors: dict[str, Tensor], empty: Any, reason: str) -> None:
        if codes := stored_weights.quantised(tensors, empty):
            raise OnnxLossError(
                f"{self.location} is a quantised checkpoint that cannot be read: it stores "
                f"{stored_weights.list_some(codes)}, and {reason}. Put back its quantization_config, or give the "
                "floating-point model."
            )


@dataclass(frozen=True)
class _Quantised(_Plain):
    scheme: Scheme

    @property
    def quantised_as(self) -> str:
        return self.scheme.name

    def config(self) -> Any:
        config = super().config()
        quantised.hide_settings(config)
        return config

    def load(self, auto_class: Any, empty: Any) -> Loaded:
        here, stored = self._stored(empty)
        state = quantised.unpack(self.location, self.scheme, stored, empty)
        self._refuse_codes(state, empty, f"that is not how {self.scheme.name} stores a matrix")
        model, report = _from_state(empty, state)
        quantised.refuse_unplaced(self.location, report)
        if model.can_generate() and here.fetch(GENERATION_CONFIG_FILE):
            model.generation_config = transformers.GenerationConfig.from_pretrained(here.folder)
        return model, report, state

    def stored_form(self, model: Any) -> tuple[str, int]:
        _, stored = self._stored(model)
        return self.scheme.name, sum(
            own.nbytes for name, own in stored.items() if not re.search(OTHER_MODALITIES, name)
        )


@dataclass(frozen=True)
class _Gguf(Source):
    file: gguf_file.GgufFile

    @property
    def quantised_as(self) -> str | None:
        return self.file.format if self.file.is_quantised else None

    def config(self) -> Any:
        return gguf_configs.of(self.file)

    def load(self, auto_class: Any, empty: Any) -> Loaded:
        state = gguf_weights.state_dict(self.file, empty)
        if self.file.is_quantised:
            tell(
                "gguf-weights",
                f"This {self.file.format} file is measured by its weights, with activations in fp32. llama.cpp also "
                "rounds those, which can make its own figures worse.",
            )
        model, report = _from_state(empty, state)
        ends = (self.file.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
        model.generation_config.eos_token_id = [own for own in dict.fromkeys(ends) if own is not None] or None
        return model, report, state

    def stored_form(self, model: Any) -> tuple[str, int]:
        return self.file.format, self.file.size


def _from_state(empty: Any, state: dict[str, Tensor]) -> tuple[Any, dict[str, Any]]:
    with lazy_weights.while_loading():
        return type(empty).from_pretrained(None, config=empty.config, state_dict=state, **_LOADING)


@contextlib.contextmanager
def _adapters_hidden() -> Iterator[None]:
    """transformers would apply an adapter that lies beside the weights, with none of the checks of `lora.apply`."""
    with contextlib.ExitStack() as stack:
        for module in (auto_factory, peft_integration):
            stack.enter_context(patching.replaced(module, "find_adapter_config_file", lambda *_, **__: None))
        yield


def _has_wrapper_prefix(weight_name: str) -> bool:
    return any(re.search(prefix, weight_name) for prefix in _WRAPPER_PREFIXES)
