"""The forms in which weights are stored. Importing this loads no ONNX library."""

from onnxloss.errors import check_choice
from onnxloss.graph.precision import bf16, fp16, fp32, int4, int8
from onnxloss.graph.precision.weight_format import WeightFormat
from onnxloss.store.manifest import Manifest

_BY_NAME = {module.FORMAT.name: module.FORMAT for module in (fp32, bf16, fp16, int8, int4)}


def named(name: str) -> WeightFormat:
    check_choice("precision", name, _BY_NAME)
    return _BY_NAME[name]


def of(manifest: Manifest) -> WeightFormat:
    return named(manifest.options.precision)


def for_export(name: str) -> WeightFormat:
    check_choice("precision", name, [own.name for own in _BY_NAME.values() if own.bytes_on_disk is not None])
    return _BY_NAME[name]
