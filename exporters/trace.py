"""Trace a model into a core graph (see graph/marks.py)."""

import contextlib
import io
import logging
import threading
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript import optimizer

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.exporters import experts, families, guards, modules, operators, recurrence, rotary, source
from onnxloss.exporters.adapter import Adapter, Behaviour, sample_ids
from onnxloss.exporters.attention import AttentionMarks, NotMarkableError
from onnxloss.exporters.past import CachedAdapter
from onnxloss.graph import tidy
from onnxloss.store.manifest import ExportOptions

_ROWS, _LENGTH, _PAST = 3, 11, 5  # the self-check uses other shapes
_one_at_a_time = threading.Lock()  # the attention interface and torch.export are global


@dataclass(frozen=True)
class Traced:
    core: ir.Model
    attention_window: int | None
    length_switch: int | None
    doubtful_lengths: list[int]  # where something that the trace assumed stops holding


def trace(model: torch.nn.Module, behaviour: Behaviour, options: ExportOptions, fused: bool) -> Traced:
    """`fused` marks attention. `model` is left as it was."""
    try:
        with _one_at_a_time, torch.no_grad(), recurrence.marked(model):
            return _trace(source.private_copy(model), behaviour, options, fused)
    except OnnxLossError:
        raise
    except NotMarkableError as error:
        raise OnnxLossError(str(error)) from None
    except Exception as error:  # the model's code, torch.export and onnxscript raise all kinds
        logging.getLogger("onnxloss").info("The trace failed:", exc_info=True)
        while isinstance(error, torch.onnx.OnnxExporterError) and isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise OnnxLossError(f"PyTorch cannot trace it ({type(error).__name__}: {first_line(error)})") from error


def _trace(model: torch.nn.Module, behaviour: Behaviour, options: ExportOptions, fused: bool) -> Traced:
    names, context = source.weight_names(model), source.context(model)
    length = min(_LENGTH, (context or 2**62) - _PAST)
    ids = sample_ids(_ROWS, max(length, 3), behaviour.input_size)
    inputs: dict[str, Any] = {"input_ids": ids}
    if behaviour.positions:
        inputs["position_ids"] = torch.arange(ids.shape[1]).repeat(_ROWS, 1)
    switch = rotary.per_row(model)
    families.adapt(model)
    experts.mark_experts(model)
    modules.mark_modules(model)
    adapter: Adapter = Adapter(model)
    input_names, output_names = list(inputs), ["logits"]
    window = getattr(source.text_config(model), "sliding_window", None)
    window = window or getattr(source.text_config(model), "window_size", None)
    if fused:
        marks = AttentionMarks(model)
        adapter(**inputs)
        if not marks.calls:
            raise NotMarkableError("it does not use transformers' attention interface")
        window = max(span.window or span.chunk for span in marks.spans if span)
    elif options.with_past:
        adapter = CachedAdapter(model)
        earlier = sample_ids(_ROWS, _PAST, behaviour.input_size)
        _, *past = adapter(earlier, torch.ones_like(earlier), None, [])
        mask = torch.ones(_ROWS, _PAST + ids.shape[1], dtype=torch.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": inputs.get("position_ids")}
        input_names = [name for name, value in inputs.items() if value is not None]
        inputs["past"] = [state.clone() for state in past]
        states = [f"{index // 2}.{('key', 'value')[index % 2]}" for index in range(len(past))]
        input_names += [f"past_key_values.{state}" for state in states]
        output_names += [f"present.{state}" for state in states]

    program = _export(adapter, inputs)
    doubtful = guards.doubtful_lengths(program, context)
    onnx = torch.onnx.export(operators.decompose(program), opset_version=options.opset, optimize=False, verbose=False)
    assert onnx is not None
    core = onnx.model
    weights = _name_weights(core, names)
    _name_signature(core, input_names, output_names)
    _simplify(core, weights)
    window = window if isinstance(window, int) and window > 0 else None
    return Traced(tidy.tidy(core, weights), window, switch, doubtful)


def _export(adapter: Adapter, inputs: dict[str, Any]) -> torch.export.ExportedProgram:
    free = torch.export.Dim.DYNAMIC
    shapes: dict[str, Any] = {name: None if x is None else {0: free, 1: free} for name, x in inputs.items()}
    if "past" in inputs:
        shapes["past"] = [{0: free, 2: free} for _ in inputs["past"]]
    # Size-oblivious tracing keeps sizes 0 and 1 on the general path. A failed trace prints its graph.
    oblivious = torch.fx.experimental._config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with oblivious, contextlib.redirect_stderr(io.StringIO()):
        return torch.export.export(
            adapter.eval(),
            tuple(inputs.values()),
            dynamic_shapes=tuple(shapes.values()),
            prefer_deferred_runtime_asserts_over_guards=True,
        )


def _name_weights(core: ir.Model, names: dict[str, str]) -> set[str]:
    """Give each weight its PyTorch name, and make tied ones one."""
    kept: dict[str, ir.Value] = {}
    for traced_name, value in list(core.graph.initializers.items()):
        if (name := names.get(traced_name.removeprefix("model."))) is not None:
            core.graph.initializers.pop(traced_name)
            if kept.setdefault(name, value) is not value:
                value.replace_all_uses_with(kept[name])
    for name, value in kept.items():
        value.name = name
        core.graph.register_initializer(value)
    return set(kept)


def _name_signature(core: ir.Model, inputs: list[str], outputs: list[str]) -> None:
    graph = core.graph
    for value, name in zip((*graph.inputs, *graph.outputs), inputs + outputs, strict=True):
        for other in (x for node in graph for x in node.outputs if x.name == name):
            other.name = None
        value.name = name
        if name.startswith(("past_key_values", "present")) and value.shape is not None:
            length = "past" if value.is_graph_input() else "total_sequence"
            value.shape = ir.Shape(["batch", value.shape[1], length, value.shape[3]])
    labels = dict(zip(map(str, graph.inputs[0].shape or ()), ("batch", "sequence"), strict=True))
    for value in (*graph.inputs, *(x for node in graph for x in node.outputs)):
        if value.shape is not None and not str(value.name).startswith(("past_key_values", "present")):
            value.shape = ir.Shape([d if isinstance(d, int) else labels.get(str(d)) for d in value.shape])


def _simplify(core: ir.Model, weights: set[str]) -> None:
    def should_fold(node: ir.Node) -> bool | None:
        return False if any(x is not None and x.name in weights for x in node.inputs) else None

    common.InlinePass()(core)
    common.NameFixPass()(core)
    optimizer.fold_constants(core, onnx_shape_inference=True, should_fold=should_fold)
    common.RemoveUnusedNodesPass()(core)
    common.CommonSubexpressionEliminationPass()(core)
