"""The forms in which weights are stored. Importing this loads no ONNX library."""

import dataclasses

from onnxloss.errors import OnnxLossError, check_choice
from onnxloss.graph.precision import bf16, fp16, fp32, int4, int8, quantised
from onnxloss.graph.precision.weight_format import WeightFormat
from onnxloss.options.exporting import ExportOptions
from onnxloss.store.manifest import Manifest

_BY_NAME = {module.FORMAT.name: module.FORMAT for module in (fp32, bf16, fp16, int8, int4, quantised)}


def named(name: str) -> WeightFormat:
    check_choice("precision", name, _BY_NAME)
    return _BY_NAME[name]


def of(manifest: Manifest) -> WeightFormat:
    return named(manifest.options.precision)


def for_export(name: str) -> WeightFormat:
    check_choice("precision", name, [own.name for own in _BY_NAME.values() if own.is_an_option])
    return _BY_NAME[name]


def first_form(options: ExportOptions) -> ExportOptions:
    """What an export writes and proves first. If that is not `options`, the final folder is made from it."""
    exact = options.precision if named(options.precision).is_exact else fp32.FORMAT.name
    return dataclasses.replace(options, precision=exact, single_file=False, long=False)  # --long needs the proof


def refuse_for_quantised_source(wanted: str | None, source_format: str) -> None:
    """Those that promise exact results get them, in less space."""
    if wanted is not None and not named(wanted).is_exact:
        raise OnnxLossError(
            f"This model is quantised already, as {source_format}, and {wanted} would round it again. Leave out "
            "--precision, or give the model that it was made from."
        )
