"""Account for every tensor in a checkpoint's files.

The self-check cannot see a fault in loading, since PyTorch's side is loaded the same way. So the files are also read
here. They are mapped, so only their headers are read, and any tensor that is stored twice.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load import inspection
from onnxloss.notices import refuse_unless_allowed
from onnxloss.store import model_config
from onnxloss.store.location import WEIGHT_FORMS, Location

_LEFTOVER = re.compile(
    r"(attn|attention)(?<!c_attn)\.(bias|masked_bias|causal_mask|mask)$"  # GPT-2's c_attn.bias is a real one
    r"|(inv_freq|cos_cached|sin_cached|freqs_cis|_float_tensor|attn\.embed_positions)$"  # tables that are computed
    r"|(position_ids|token_type_ids|_extra_state|coder\.version)$"
    r"|(^|\.)(v_head|value_head|multiple_choice_head|pooler|seq_relationship|sop_classifier|mtp|nextn)[._]"
    f"|{inspection.OTHER_MODALITIES}"
)
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_LISTED_NAMES = 3


def read(location: Location, folder: Path, model: Any) -> dict[str, Tensor]:
    """The tensors that transformers will load from `folder`, where `location` lies. `model` may have no weights yet."""
    named_in_config = getattr(model.config, "transformers_weights", None)
    names = [named_in_config] if named_in_config else WEIGHT_FORMS
    forms = [folder / name for name in names if (folder / name).is_file()]
    tensors = [tensor for form in forms[:1] for tensor in _tensors(form)]
    others = []
    if location.is_local:
        for form in forms[1:]:
            with contextlib.suppress(Exception):  # an index whose shards are gone, or a pointer of Git LFS
                others += list(_tensors(form))
    elif not named_in_config and set(WEIGHT_FORMS[:2]) <= location.files and any(map(_SHARD.fullmatch, location.files)):
        cause = f"{location} holds both {WEIGHT_FORMS[0]} and shards, and transformers reads only the first."
        refuse_unless_allowed("ambiguous-weights", cause, "Download it, and remove whichever is stale.")
    _refuse_differing_copies(location, [*tensors, *others], model)
    return {name: tensor for _, name, tensor in tensors}


def quantised(stored: Mapping[str, Tensor], model: Any) -> list[str]:
    """The matrices of integers or of 8-bit floats. transformers would cast them, and leave out their scales."""
    tables = {name.rpartition(".")[2] for name, own in model.state_dict().items() if not own.is_floating_point()}
    return [
        f"{name} ({str(tensor.dtype).removeprefix('torch.')})"
        for name, tensor in stored.items()
        if tensor.ndim > 1 and not is_plain_float(tensor)
        if name.rpartition(".")[2] not in tables and not _LEFTOVER.search(name)
    ]


def is_plain_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def refuse_unless_all_used(title: str, report: Mapping[str, Any], stored: Mapping[str, Tensor], model: Any) -> None:
    """`report` is transformers' list of the weights that were missing, unexpected or of another shape."""
    if report["mismatched_keys"]:
        name, stored_shape, wanted_shape = min(report["mismatched_keys"])
        raise OnnxLossError(
            f"{title} stores {name} as {list(stored_shape)}, and its config.json asks for {list(wanted_shape)}. "
            "Correct the config: after tokens were added, that is its vocab_size."
        )
    unused = [name for name in report["unexpected_keys"] if not _is_leftover(name, stored.get(name), model)]
    if missing := report["missing_keys"]:
        fix = "Use a checkpoint that was trained with its head."
        if unused:
            fix += (
                f" It has others that do not fit, such as {min(unused)}. If it was saved inside a wrapper or with an "
                "adapter, save the plain model with save_pretrained."
            )
        raise OnnxLossError(f"{title} has no weights for {list_some(missing)}, which would be random. {fix}")
    if unused:
        refuse_unless_allowed(
            "unused-weights",
            f"{title} holds {len(unused)} weight(s) that its config has no place for, so the loss is that of a model "
            f"without them: {list_some(unused)}.",
            "Correct config.json, or merge an adapter before you save, or remove them.",
        )


def list_some(names: Iterable[str]) -> str:
    in_order = sorted(names)
    return ", ".join(in_order[:_LISTED_NAMES]) + (" and more" if len(in_order) > _LISTED_NAMES else "")


def _tensors(form: Path) -> Iterator[tuple[str, str, Tensor]]:
    """Each with its file's name and its own."""
    files = set(model_config.read_json(form)["weight_map"].values()) if form.suffix == ".json" else [form.name]
    for file in sorted(files):
        stored = load_state_dict(form.parent / file)
        yield from ((file, name, tensor) for name, tensor in stored.items() if torch.is_tensor(tensor))


def _refuse_differing_copies(location: Location, tensors: Iterable[tuple[str, str, Tensor]], model: Any) -> None:
    """As when a folder was saved twice, once whole and once in shards."""
    own_names = model.state_dict().keys()
    first: dict[str, tuple[str, Tensor]] = {}
    for file, name, tensor in tensors:
        prefixed = f"{model.base_model_prefix}.{name}"  # transformers reads a bare model's names as these
        place = prefixed if prefixed in own_names and name not in own_names else name
        first_file, first_tensor = first.setdefault(place, (file, tensor))
        if tensor is not first_tensor and not _LEFTOVER.search(name) and not _are_copies(tensor, first_tensor):
            files = f"in {first_file} and in {file}" if file != first_file else f"under two names in {file}"
            cause = f"{location} holds two versions of {place}, {files}, and the scores are those of only one."
            refuse_unless_allowed("ambiguous-weights", cause, "Remove whichever is stale.")
            return


def _are_copies(a: Tensor, b: Tensor) -> bool:
    """Either may have been rounded to a narrower type."""
    if a.shape != b.shape:
        return False
    if {a.dtype, b.dtype} == {torch.float16, torch.bfloat16}:  # neither holds all the numbers of the other
        return torch.allclose(a.float(), b.float(), rtol=torch.finfo(torch.bfloat16).eps, atol=2**-24)
    return torch.equal(a.to(b.dtype), b) or torch.equal(b.to(a.dtype), a)


def _is_leftover(name: str, tensor: Tensor | None, model: Any) -> bool:
    """Whether a weight with no place in `model` is known to have no part in its loss."""
    config = inspection.text_config(model)
    depth, layer = getattr(config, "num_hidden_layers", 0), re.search(r"\blayers\.(\d+)\.", name)
    predicting_further = range(depth, depth + (getattr(config, "num_nextn_predict_layers", None) or 0))
    if _LEFTOVER.search(name) or (layer is not None and int(layer[1]) in predicting_further):
        return True
    if tensor is None:  # transformers has renamed it
        return False
    return not tensor.any() if name.endswith("bias") else _are_copies(tensor, model.get_input_embeddings().weight)
