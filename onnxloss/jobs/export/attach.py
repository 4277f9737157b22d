"""Labels and a loss for somebody else's ONNX model. Needs no torch."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxloss import notices, progress
from onnxloss.checks.parity import cases, judge, reference
from onnxloss.checks.parity.original_graph import OriginalGraph
from onnxloss.errors import OnnxLossError, reworded
from onnxloss.graph import foreign, onnx_io, precision
from onnxloss.graph.precision import fp32
from onnxloss.graph.precision.weight_format import Tolerance
from onnxloss.jobs.export import attached_tokenizer, folders
from onnxloss.options.exporting import ExportOptions
from onnxloss.options.group import keywords_of
from onnxloss.options.jobs import AttachJob
from onnxloss.options.models import RunOptions, TokenizerOptions
from onnxloss.runtime import backends
from onnxloss.store import cache, layouts, model_config, staging
from onnxloss.store.manifest import (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    MANIFEST_FILE,
    MODEL_FILE,
    Capabilities,
    Manifest,
    ModelFacts,
    Source,
    read_manifest,
    write_manifest,
)

_LONGEST_CONTEXT = 10**9  # transformers writes 1e30 as the length of a tokenizer that has none


@dataclass(frozen=True)
class _AttachCall(AttachJob):
    model: str | Path
    output: str | Path


@keywords_of(_AttachCall)
def attach(call: _AttachCall) -> Path:
    """Write a folder in which the ONNX file `model` has `labels` in and `loss` out. The original is only read."""
    model, output = call.model, call.output
    if not Path(model).exists():
        raise OnnxLossError(f"{model} does not exist. Check the path.")
    file = Path(model) if Path(model).is_file() else layouts.onnx_file(Path(model))
    if file is None:
        raise OnnxLossError(f"{model} holds no ONNX file, or a checkpoint too. Name the ONNX file.")
    if file.absolute().parent.resolve() == Path(output).resolve():
        raise OnnxLossError(f"{output} holds the original, which is never touched. Choose another -o.")
    with progress.stages(call.progress), staging.staged_folder(Path(output)) as folder:
        progress.stage("Adding the loss, and comparing it with the original's logits")
        write(file, folder, call, call.run)
    return Path(output)


def write(file: Path, folder: Path, chosen: TokenizerOptions, run: RunOptions) -> None:
    """Fill the empty `folder`."""
    with notices.apart() as told:
        manifest = _write_graphs(file, folder, chosen, run)
    write_manifest(folder, dataclasses.replace(manifest, notices=notices.about_figures(told)))


def _write_graphs(file: Path, folder: Path, chosen: TokenizerOptions, run: RunOptions) -> Manifest:
    backends.of(run).ensure_usable()
    model = onnx_io.load(file)
    limits = _recorded_limits(model, file)
    config = model_config.read(layouts.folders_beside(file))
    source_files = sorted(path.absolute() for path in {file, *onnx_io.weight_files(model)})
    source = Source(
        name=str(file.absolute()),
        model_type=str(config.get("model_type", "unknown")),
        attached=True,
        state=cache.stamp(source_files),
        files=list(map(str, source_files)),
    )
    stored = precision.named(foreign.precision(model))
    scales_by_batch, has_fixed_batch = foreign.scales_by_batch(model), foreign.has_fixed_batch(model)
    core = foreign.to_core(model, model_config.attention_sizes(config))
    tokenizer_facts = attached_tokenizer.write(file, chosen.tokenizer, folder, chosen.trust_remote_code)
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    if generation := model_config.generation_settings(layouts.folders_beside(file)):
        (folder / GENERATION_CONFIG_FILE).write_text(json.dumps(generation, indent=2) + "\n")

    original = OriginalGraph(core, file, run)
    vocab_size = original.vocab_size(tokenizer_facts.size)
    original.refuse_seeing_ahead(stored.causal_within, scales_by_batch, has_fixed_batch)
    bos_id, eos_id = model_config.special_ids(tokenizer_facts.special_ids, config, vocab_size)
    if chosen.tokenizer is not None and not _has_embeddings_of(core, tokenizer_facts.config):
        tokenizer_facts = dataclasses.replace(tokenizer_facts, max_length=None, config={})  # they are another model's
    limits = limits or {
        "context": model_config.context_length(config) or _context_length(original, file, config, tokenizer_facts),
        "length_switch": model_config.length_switch(config),
    }
    facts = ModelFacts(
        vocab_size=vocab_size,
        context=limits["context"],
        bos_token_id=bos_id,
        eos_token_id=eos_id,
        length_switch=limits["length_switch"],
    )
    tolerance = stored.against_itself
    if stored is fp32.FORMAT and _computes_in_fp32(core, run):
        tolerance = Tolerance(min(max(original.fp32_tolerance(facts), stored.against_pytorch.value), tolerance.value))
    expected = reference.compute(cases.for_self_check(facts), original.answer_row)
    del original  # its copy of the weights goes before the next is loaded

    manifest = Manifest(
        source=source,
        options=ExportOptions(precision=stored.name, opset=core.opset_imports[""]),
        model=facts,
        capabilities=Capabilities(
            positions=any(value.name == "position_ids" for value in core.graph.inputs),
            whole_rows=True,
            one_row=scales_by_batch or has_fixed_batch,
        ),
    )
    folders.write_graphs(folder, core, manifest)
    with reworded(lambda error: OnnxLossError(f"{file} does not give the same losses once they are attached: {error}")):
        results = judge.check_folder(folder, manifest, run, expected, tolerance)
        judge.raise_unless_passed(results)
    return folders.with_parity(manifest, results, against="the original graph")


def _recorded_limits(model: ir.Model, file: Path) -> dict[str, Any]:
    """The context length and the length switch of a graph that we exported, and that another tool has rewritten."""
    if file.name == MODEL_FILE and file.with_name(MANIFEST_FILE).exists():
        exported = read_manifest(file.parent)
        # What that export was allowed is not refused again, so these notices do not keep their words.
        notices.repeat(notices.Notice("export-warning", notice.message) for notice in exported.notices)
        return {"context": exported.model.context, "length_switch": exported.model.length_switch}
    return json.loads(model.metadata_props.get(folders.LIMITS_KEY, "{}"))


def _has_embeddings_of(core: ir.Model, config: model_config.Config) -> bool:
    """Many models share a tokenizer. This shows whether the config beside one is of a model like `core`."""
    sizes = {config.get("vocab_size"), model_config.width(config)}
    return any(value.shape is not None and set(value.shape) == sizes for value in core.graph.initializers.values())


def _context_length(
    original: OriginalGraph, file: Path, config: model_config.Config, tokenizer: attached_tokenizer.TokenizerFacts
) -> int | None:
    """For a graph whose own config gives none. None if its architecture sets no limit."""
    if longest := original.longest_row():
        return longest
    if "model_type" in config:
        return None
    if "model_type" in tokenizer.config:
        return model_config.context_length(tokenizer.config)
    if tokenizer.max_length is not None and tokenizer.max_length < _LONGEST_CONTEXT:
        return tokenizer.max_length
    notices.refuse_unless_allowed(
        "guessed-context",
        f"Nothing says how many tokens {file} was trained to read at once, and a longer window inflates its loss.",
        f"Put the model's {CONFIG_FILE} beside it.",
    )
    return None


def _computes_in_fp32(core: ir.Model, run: RunOptions) -> bool:
    """Whether nothing rounds the activations of a graph whose weights are fp32: neither a node, nor its provider."""
    halves = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    rounds = any(
        "Quantize" in node.op_type or (node.op_type == "Cast" and node.attributes.get_int("to") in halves)
        for node in core.graph.all_nodes()
    )
    return not rounds and backends.of(run).is_exact
