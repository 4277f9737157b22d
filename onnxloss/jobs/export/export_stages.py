"""The stages of an exact export. jobs/export/exporting.py runs them, and none holds all the weights in memory.

1. `load`: the PyTorch model and its tokenizer, and what can be learnt about them.
2. `trace`: the core graph, whose weights are still PyTorch's tensors.
3. `ask_pytorch`: its answers to the self-check.
4. `write`: the folder's files, one weight at a time.
5. `prove`: both ways of running the folder against those answers.
"""

import dataclasses
import functools
import json
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnxloss import progress
from onnxloss.checks.parity import cases, judge, reference, tolerances
from onnxloss.checks.parity.reference import Reference
from onnxloss.errors import MachineError, OnnxLossError, reworded
from onnxloss.exporters.load.origin import Origin
from onnxloss.graph import packing, precision
from onnxloss.graph.precision import fp32
from onnxloss.jobs.export import folders
from onnxloss.notices import warn
from onnxloss.options.exporting import ExportOptions
from onnxloss.options.jobs import ExportJob
from onnxloss.options.models import RunOptions
from onnxloss.runtime.runner import Runner
from onnxloss.store import model_config
from onnxloss.store.manifest import CONFIG_FILE, GENERATION_CONFIG_FILE, Capabilities, Manifest, ModelFacts, Source
from onnxloss.training import artifacts

if TYPE_CHECKING:
    from onnxloss.exporters.load.behaviour import Behaviour
    from onnxloss.exporters.recipes.recipe import Recipe, Shortcut

# Each run of a row reads all the weights. The longer rows hold most of the tokens, and show the rounding error alone.
_SHORTEST_ROUNDED_ROW = 16


class PathFailedError(Exception):
    """The fused or the plain path gives no graph, or a wrong one. The other may still work."""


@dataclass(frozen=True, kw_only=True)
class Export(ExportJob, RunOptions):
    origin: Origin
    is_to_be_trained: bool = False


@dataclass(frozen=True)
class LoadedSource:
    model: Any  # a private float32 copy, to trace
    reference_model: Any  # the same, but where an adapter was merged into that one, this has it unmerged
    tokenizer: Any  # transformers', or None if there is none that a folder can hold
    config: dict[str, Any]
    behaviour: "Behaviour"
    recipe: "Recipe"
    manifest: Manifest  # as far as it is known before a trace


@dataclass(frozen=True)
class TracedCore:
    core: ir.Model
    manifest: Manifest  # with the capabilities that are still to be proved
    doubtful_lengths: list[int]


def load(job: Export) -> LoadedSource:
    from onnxloss.exporters import recipes
    from onnxloss.exporters.load import hf_tokenizer, inspection, loading, sources
    from onnxloss.exporters.load.behaviour import PositionIds

    progress.stage("Loading the model, and trying it on a few short rows")
    origin = job.origin
    reference_model = loading.load(origin)
    recipe = recipes.of(reference_model)
    if not (job.for_training or job.is_to_be_trained):
        recipe.refuse_untrained(reference_model)
    recipe.task.refuse({"--src-lang": job.src_lang, "--tgt-lang": job.tgt_lang})
    found, tokenizer_facts = recipe.prepare_tokenizer(
        hf_tokenizer.load(origin, job.tokenizer), job.src_lang, job.tgt_lang
    )
    if found.problem is not None:
        warn(f"The folder will score token ids, but no text. {found.problem}")
    behaviour = recipe.observe(reference_model)
    model = loading.for_export(reference_model, origin)
    if job.position_ids and behaviour.position_ids is PositionIds.OFFSET:
        raise OnnxLossError("This model does not count its positions from 0. Leave out --position-ids.")
    if job.position_ids and behaviour.position_ids is PositionIds.UNUSED:
        warn("This model makes no use of position ids, so that input is ignored, as it is in PyTorch.")
    if job.token_type_ids and not behaviour.task_facts.get("token_types"):
        raise OnnxLossError("This model has no token types. Leave out --token-type-ids.")
    own_length = recipe.context_length(model)
    if own_length and (job.context or 0) > own_length and inspection.has_position_table(model):
        raise OnnxLossError(f"This model's table of positions ends at {own_length:,} tokens. Lower --context.")
    if (mask_id := tokenizer_facts.get("mask_token_id") or 0) >= behaviour.input_vocab_size:
        raise OnnxLossError(
            f"The tokenizer's mask token has id {mask_id}, and the model's vocabulary has {behaviour.input_vocab_size} "
            "entries. Pass the model's own tokenizer as --tokenizer."
        )

    in_tokenizer, in_config = map(hf_tokenizer.special_ids, (found.tokenizer, inspection.text_config(model)))
    bos_id, eos_id = model_config.special_ids(
        in_tokenizer, in_config, max(behaviour.vocab_size, behaviour.input_vocab_size)
    )
    facts = ModelFacts(
        vocab_size=behaviour.vocab_size,
        context=job.context or own_length,
        bos_token_id=bos_id,
        eos_token_id=eos_id,
        embedded_ids=behaviour.input_vocab_size if behaviour.input_vocab_size != behaviour.vocab_size else None,
        why_no_tokenizer=found.problem,
        key_budget=inspection.key_budget(model),
        task=recipe.task.name,
        **behaviour.task_facts,
        **tokenizer_facts,
    )
    config = inspection.config_document(model)
    source = Source(
        name=origin.name,
        model_type=config["model_type"],
        fingerprint=inspection.fingerprint(reference_model),
        live=origin.is_live,
        state=inspection.buffers_digest(reference_model),
    )
    source_format, source_bytes = loading.stored_form(origin, model)
    manifest = Manifest(
        source=source if origin.is_live else _with_its_place(source, origin),
        options=precision.first_form(job.part(ExportOptions)),
        model=facts,
        capabilities=Capabilities(positions=behaviour.takes_position_ids),
        trainable=trainable_parameters(model, job.patterns) if job.for_training else [],
        source_format=source_format,
        source_bytes=source_bytes,
    )
    sources.let_go()
    tokenizer = found.tokenizer if found.can_be_saved else None
    return LoadedSource(model, reference_model, tokenizer, config, behaviour, recipe, manifest)


def _with_its_place(source: Source, origin: Origin) -> Source:
    """All that `check` needs to find the same files again, whatever has been pushed since."""
    source = dataclasses.replace(source, revision=origin.location.commit(), subfolder=origin.subfolder)
    base = origin.checkpoint.weights
    if origin.checkpoint.adapter is None:
        return source
    return dataclasses.replace(source, base=base.recorded_name, base_revision=base.commit())


def trainable_parameters(model: Any, patterns: Sequence[str]) -> list[str]:
    """Refuses, before any slow work, what cannot be trained."""
    from onnxloss.exporters.load import inspection

    chosen = artifacts.choose_parameters(inspection.parameter_names(model), patterns)
    model_type = getattr(inspection.text_config(model), "model_type", type(model).__name__)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    artifacts.check_trainable(model_type, shapes, chosen)
    return chosen


def trace(source: LoadedSource, fused: bool, earlier_notes: Sequence[str]) -> TracedCore:
    """`fused` marks attention."""
    from onnxloss.exporters.trace.tracing import trace as trace_model

    progress.stage("Tracing it again, with its own attention" if earlier_notes else "Tracing it into an ONNX graph")
    manifest = source.manifest
    with reworded(PathFailedError):
        traced = trace_model(source.model, source.recipe, source.behaviour, manifest, fused)
    for length in traced.doubtful_lengths:
        if length > cases.DEFAULT_MAX_LENGTH + 1:  # too long for the self-check to try
            raise PathFailedError(
                f"its code takes another path by {length:,} tokens, and a trace records only one. To stay below "
                f"that, pass --context {length - 1}"
            )

    # `prove` will try packing, but the self-check's rows are too short to show these two obstacles.
    depends_on_length = traced.length_switch is not None
    can_try_packing = fused and not depends_on_length and not packing.computes_with_columns(traced.core.graph)
    notes = list(earlier_notes)
    if fused and not can_try_packing:
        notes.append("Not packed: a token's result depends on its row's length, or on its place in the row")
    facts = dataclasses.replace(
        manifest.model, attention_window=traced.attention_window, length_switch=traced.length_switch
    )
    capabilities = dataclasses.replace(
        manifest.capabilities, fused=fused, packed=can_try_packing, whole_rows=depends_on_length
    )
    manifest = dataclasses.replace(manifest, model=facts, capabilities=capabilities, notes=notes)
    return TracedCore(traced.core, manifest, traced.doubtful_lengths)


def ask_pytorch(source: LoadedSource, traced: TracedCore, final_precision: str) -> Reference:
    progress.stage("Computing PyTorch's losses, to compare with")
    roundings = tolerances.roundings(precision.named(final_precision))
    facts = traced.manifest.model
    own_cases = cases.for_self_check(facts, traced.doubtful_lengths)
    shortest = min(_SHORTEST_ROUNDED_ROW, facts.context_length or _SHORTEST_ROUNDED_ROW)
    answer_row = functools.partial(
        source.recipe.answer_row, source.reference_model, roundings, shortest_rounded=shortest
    )
    return reference.compute(own_cases, answer_row)


def write(folder: Path, source: LoadedSource, traced: TracedCore) -> None:
    """Write all but the manifest."""
    from onnxloss.exporters.load import hf_tokenizer, inspection

    progress.stage(f"Writing the graph and its {traced.manifest.precision} weights")
    convert = precision.of(traced.manifest).convert
    core = traced.core if convert is None else pkgutil.resolve_name(convert)(traced.core)
    if source.tokenizer is not None:
        hf_tokenizer.save(source.tokenizer, folder)
        source.recipe.save_tokenizer(source.tokenizer, folder)
    (folder / CONFIG_FILE).write_text(json.dumps(source.config, indent=2, default=str) + "\n")
    if generation := inspection.generation_document(source.model):
        (folder / GENERATION_CONFIG_FILE).write_text(json.dumps(generation, indent=2, default=str) + "\n")
    folders.write_graphs(folder, core, traced.manifest)


@reworded(PathFailedError)
def prove(
    folder: Path, manifest: Manifest, run: RunOptions, expected: Reference, shortcut: "Shortcut | None"
) -> Manifest:
    """model.onnx must match. The runner must too, with its shortcut or else without. Returns what was proved."""
    progress.stage(f"Comparing the {manifest.precision} model with PyTorch")
    tolerance = tolerances.for_reference(fp32.FORMAT.against_pytorch, expected)
    model_results = judge.check_model_onnx(folder, manifest, run, expected, tolerance)
    judge.raise_unless_passed(model_results)

    def with_proved_runner(manifest: Manifest) -> Manifest:
        runner_results = judge.check_runner(Runner(folder, manifest, run), expected, tolerance)
        judge.raise_unless_passed(runner_results)
        return folders.with_parity(manifest, model_results + runner_results)

    without = dataclasses.replace(manifest.capabilities, **shortcut.without if shortcut else {})
    if shortcut is not None and without != manifest.capabilities:
        try:
            return with_proved_runner(manifest)
        except MachineError:
            raise
        except OnnxLossError as error:
            manifest = dataclasses.replace(
                manifest, capabilities=without, notes=[*manifest.notes, f"{shortcut.note}: {error}"]
            )
    return with_proved_runner(manifest)
