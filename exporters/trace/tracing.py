"""Trace a PyTorch model into a core graph, which graph/marks.py defines.

1. A private copy of the model is changed so that it can be traced, and so that it emits marked nodes.
2. torch.export traces it on a small example, and torch.onnx turns that into ONNX.
3. The graph is named, simplified and normalised.
"""

import contextlib
import functools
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
from onnxloss.exporters import families, memory
from onnxloss.exporters.families.experts import mark_experts
from onnxloss.exporters.load import inspection, lazy_weights
from onnxloss.exporters.load.behaviour import Behaviour
from onnxloss.exporters.load.copying import private_copy
from onnxloss.exporters.recipes.recipe import Recipe
from onnxloss.exporters.trace import conversion, core_names, guards, rotary
from onnxloss.exporters.trace.mark_attention import AttentionMarker
from onnxloss.exporters.trace.mark_modules import mark_modules
from onnxloss.exporters.trace.past import CachedWrapper
from onnxloss.graph import normalise, weights
from onnxloss.graph.ops import FLOAT
from onnxloss.store.manifest import Manifest

# The sizes of the example. The self-check uses others, so it notices one that the trace froze.
_BATCH_SIZE, _LENGTH, _PAST_LENGTH = 3, 11, 5
_SHORTEST_LENGTH = 3
_one_at_a_time = threading.Lock()  # the attention interface and torch.export are global


@dataclass(frozen=True)
class Traced:
    core: ir.Model
    attention_window: int | None
    length_switch: int | None
    doubtful_lengths: list[int]  # where something that the trace assumed stops holding


@dataclass(frozen=True)
class _Call:
    """What torch.export is to trace, and the names that the graph's inputs and outputs then get."""

    wrapper: torch.nn.Module
    arguments: dict[str, Any]
    input_names: list[str]
    output_names: list[str]


def trace(model: torch.nn.Module, recipe: Recipe, behaviour: Behaviour, manifest: Manifest, fused: bool) -> Traced:
    """`fused` marks attention. `model` is left as it was."""
    try:
        with _one_at_a_time, torch.no_grad(), families.replaced_functions(model):
            return _trace(private_copy(model), recipe, behaviour, manifest, fused)
    except OnnxLossError:
        raise
    except Exception as error:  # the model's code, torch.export and onnxscript raise all kinds
        memory.raise_if_it_ran_out(error, "traced the model")
        logging.getLogger("onnxloss").info("The trace failed:", exc_info=True)
        while isinstance(error, torch.onnx.OnnxExporterError) and isinstance(error.__cause__, Exception):
            error = error.__cause__
        raise OnnxLossError(f"PyTorch cannot trace it ({type(error).__name__}: {first_line(error)})") from error


def _trace(model: torch.nn.Module, recipe: Recipe, behaviour: Behaviour, manifest: Manifest, fused: bool) -> Traced:
    options, context_length = manifest.options, manifest.model.context_length
    first_names = inspection.weight_names(model)
    length_switch = rotary.switch_for_each_row(model)
    families.adapt(model)
    mark_experts(model)
    mark_modules(model)

    def call_at(length: int) -> _Call:
        example = recipe.example(_random_ids(length, behaviour), behaviour)
        return _Call(recipe.wrapper(model), example, list(example), ["logits"])

    call = call_at(_example_length(context_length))
    if fused:
        attention_window = _mark_attention(model, call)
    else:
        attention_window = _attention_window_in_config(model)
        if options.with_past:
            call = _with_own_cache(model, call.arguments, behaviour)

    # A trace needs only the weights' shapes. Empty tensors take no memory, since they are never touched.
    left_out = lazy_weights.replace_all(model, lambda weight: torch.empty(weight.shape))
    program = _export_program(call)
    doubtful_lengths = guards.doubtful_lengths(program, context_length, lambda n: _export_program(call_at(n)))
    core = conversion.to_onnx(program, options.opset)
    weight_names = core_names.name_weights(core.graph, first_names)
    for name in weight_names & left_out.keys():
        read = functools.partial(lazy_weights.as_array, left_out[name])
        core.graph.initializers[name].const_value = weights.lazy(FLOAT, left_out[name].shape, read)
    core_names.name_signature(core.graph, call.input_names, call.output_names, recipe.axes)
    _simplify(core, weight_names)
    core = normalise.to_core(core, weight_names)
    recipe.mark_token_sets(core)
    return Traced(core, attention_window, length_switch, doubtful_lengths)


def _random_ids(length: int, behaviour: Behaviour) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)  # our own, so that the user's random state stays as it was
    return torch.randint(0, behaviour.input_vocab_size, (_BATCH_SIZE, length), generator=generator)


def _example_length(context_length: int | None) -> int:
    if context_length is None:
        return _LENGTH
    return max(min(_LENGTH, context_length - _PAST_LENGTH), _SHORTEST_LENGTH)


def _mark_attention(model: torch.nn.Module, call: _Call) -> int | None:
    """Returns the widest window or chunk among the layers, if any has one."""
    marker = AttentionMarker(model, call.wrapper)
    call.wrapper(**call.arguments)  # the marker learns each mask's span
    if not marker.call_count:
        raise OnnxLossError("it does not use transformers' attention interface")
    return max(span.window or span.chunk for span in marker.spans if span is not None) or None


def _attention_window_in_config(model: torch.nn.Module) -> int | None:
    """The widest, where each layer has its own."""
    config = inspection.text_config(model)
    by_layer = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    windows = (getattr(own, "sliding_window", None) or getattr(own, "window_size", None) for own in by_layer)
    return max((window for window in windows if isinstance(window, int) and window > 0), default=None)


def _with_own_cache(model: torch.nn.Module, example: dict[str, Any], behaviour: Behaviour) -> _Call:
    """The example as the continuation of some earlier tokens, whose keys and values the model gives."""
    wrapper = CachedWrapper(model)
    earlier_ids = _random_ids(_PAST_LENGTH, behaviour)
    _, *past = wrapper(earlier_ids, torch.ones_like(earlier_ids), None, [])
    ids = example["input_ids"]
    arguments: dict[str, Any] = {
        "input_ids": ids,
        "attention_mask": torch.ones(_BATCH_SIZE, _PAST_LENGTH + ids.shape[1], dtype=torch.int64),
        "position_ids": example.get("position_ids"),
    }
    state_names = [f"{layer}.{part}" for layer in range(len(past) // 2) for part in ("key", "value")]
    input_names = [name for name, value in arguments.items() if value is not None]
    input_names += [f"past_key_values.{name}" for name in state_names]
    output_names = ["logits", *(f"present.{name}" for name in state_names)]
    arguments["past"] = [state.clone() for state in past]
    return _Call(wrapper, arguments, input_names, output_names)


def _export_program(call: _Call) -> torch.export.ExportedProgram:
    dynamic = torch.export.Dim.DYNAMIC

    def dynamic_axes(argument: Any) -> Any:
        if isinstance(argument, list):  # past states, each [batch, kv_heads, past, size]
            return [{0: dynamic, 2: dynamic} for _ in argument]
        return None if argument is None else dict.fromkeys(range(argument.ndim), dynamic)

    arguments = tuple(call.arguments.values())
    # Size-oblivious tracing keeps sizes 0 and 1 on the general path. A failed trace prints its graph.
    size_oblivious = torch.fx.experimental._config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with size_oblivious, contextlib.redirect_stderr(io.StringIO()):
        return torch.export.export(
            call.wrapper.eval(),
            arguments,
            dynamic_shapes=tuple(map(dynamic_axes, arguments)),
            prefer_deferred_runtime_asserts_over_guards=True,
        )


def _simplify(core: ir.Model, weight_names: set[str]) -> None:
    def should_fold(node: ir.Node) -> bool | None:
        """Never into a weight, which must keep its name and its one copy. None leaves it to the optimizer."""
        reads_a_weight = any(value is not None and value.name in weight_names for value in node.inputs)
        return False if reads_a_weight else None

    common.InlinePass()(core)
    common.NameFixPass()(core)
    optimizer.fold_constants(core, onnx_shape_inference=True, should_fold=should_fold)
    common.RemoveUnusedNodesPass()(core)
    common.CommonSubexpressionEliminationPass()(core)
