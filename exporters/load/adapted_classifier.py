"""A classifier that is an adapter with a saved head, on a base that has another head or none."""

from collections.abc import Mapping
from typing import Any

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load import kinds, stored_weights
from onnxloss.exporters.load.adapter_files import SavedAdapter
from onnxloss.store import model_config
from onnxloss.store.location import Location
from onnxloss.store.manifest import CONFIG_FILE

_ENDINGS = {task: ending for ending, task in kinds.CLASSIFIER_ENDINGS.items()}
_FROM_ITS_OWN_CONFIG = ("problem_type", "pad_token_id")


def describe(config: Any, saved: SavedAdapter, adapter: Location) -> None:
    """Make the base's config that of the classifier. peft saves no labels, but a config.json there may have them."""
    assert saved.task is not None
    own = model_config.read_json(adapter.fetch(CONFIG_FILE))
    class_count = min(len(matrix) for matrix in saved.head)
    names = {int(index): name for index, name in own.get("id2label", {}).items()}
    if names and len(names) != class_count:
        raise OnnxLossError(f"The head in {adapter} has {class_count} classes, and its {CONFIG_FILE} {len(names)}.")
    if config.num_labels != class_count:
        config.num_labels, config.problem_type = class_count, None
    if names:
        config.id2label, config.label2id = names, {name: index for index, name in names.items()}
    config.update({name: own[name] for name in _FROM_ITS_OWN_CONFIG if name in own})
    config.architectures = [f"{type(config).__name__.removesuffix('Config')}{_ENDINGS[saved.task]}"]


def without_the_heads(report: Mapping[str, Any], model: Any, saved: SavedAdapter, adapter: Location) -> dict[str, Any]:
    """transformers' report on the base's weights, without what the adapter replaces, and without the base's head."""
    lacking = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    if untrained := [name for name in lacking if not saved.has(name)]:
        raise OnnxLossError(
            f"Neither {adapter} nor its base has weights for {stored_weights.list_some(untrained)}, which would be "
            "random. Train it again with those modules in modules_to_save."
        )
    in_body = tuple(f"{name}." for name in (model.base_model_prefix, *model.base_model._modules))
    unexpected = [name for name in report["unexpected_keys"] if name.startswith(in_body)]
    return {"missing_keys": [], "mismatched_keys": [], "unexpected_keys": unexpected}
