"""Labels and a loss for somebody else's ONNX model. Needs no torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxloss import notices
from onnxloss.checks import cases, parity, reference
from onnxloss.checks.original_graph import OriginalGraph
from onnxloss.checks.tolerances import Tolerance
from onnxloss.errors import MachineError, OnnxLossError
from onnxloss.graph import foreign, onnx_io
from onnxloss.jobs import attached_tokenizer, folders
from onnxloss.notices import warn
from onnxloss.runtime.providers import RunOptions, option_pairs
from onnxloss.store import cache, layouts, model_config, staging
from onnxloss.store.manifest import (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    Capabilities,
    ExportOptions,
    Manifest,
    ModelFacts,
    Source,
    write_manifest,
)

# The graph is compared with itself here. Quantised kernels round differently with the shape of a batch.
_TOLERANCES = {
    "fp32": Tolerance(0.02, "max"),
    "fp16": Tolerance(0.02, "mean"),
    "int8": Tolerance(0.05, "mean"),
    "int4": Tolerance(0.05, "mean"),
}


@notices.gathers
def attach(
    model: str | Path,
    output: str | Path,
    *,
    tokenizer: str | Path | None = None,
    provider: str = "cpu",
    threads: int | None = None,
    trust_remote_code: bool = False,
    provider_options: Mapping[str, object] | None = None,
    allow: notices.Words = None,
) -> Path:
    """Write a folder in which the ONNX file `model` has `labels` in and `loss` out. The original is only read."""
    if not Path(model).exists():
        raise OnnxLossError(f"{model} does not exist. Check the path.")
    file = Path(model) if Path(model).is_file() else layouts.onnx_file(Path(model))
    if file is None:
        raise OnnxLossError(f"{model} holds no ONNX file, or a checkpoint too. Name the ONNX file.")
    if file.absolute().parent.resolve() == Path(output).resolve():
        raise OnnxLossError(f"{output} holds the original, which is never touched. Choose another -o.")
    run = RunOptions(provider, threads, provider_options=option_pairs(provider_options))
    with staging.staged_folder(Path(output)) as folder:
        write(file, folder, tokenizer, run, trust_remote_code)
    return Path(output)


def write(file: Path, folder: Path, tokenizer: Any, run: RunOptions, trust_remote_code: bool) -> None:
    """Fill the empty `folder`."""
    run.ensure_usable()
    model = onnx_io.load(file)
    config = model_config.read(layouts.folders_beside(file))
    source_files = sorted(path.absolute() for path in {file, *onnx_io.weight_files(model)})
    source = Source(
        name=str(file.absolute()),
        model_type=str(config.get("model_type", "unknown")),
        attached=True,
        state=cache.stamp(source_files),
        files=list(map(str, source_files)),
    )
    precision = foreign.precision(model)
    scales_by_batch, has_fixed_batch = foreign.scales_by_batch(model), foreign.has_fixed_batch(model)
    core = foreign.to_core(model, model_config.attention_sizes(config))
    with notices.apart() as told:
        tokenizer_facts = attached_tokenizer.write(file, tokenizer, folder, trust_remote_code)
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    if generation := model_config.generation_settings(layouts.folders_beside(file)):
        (folder / GENERATION_CONFIG_FILE).write_text(json.dumps(generation, indent=2) + "\n")

    original = OriginalGraph(core, file, run)
    vocab_size = original.vocab_size(tokenizer_facts.size)
    if scales_by_batch and has_fixed_batch:
        warn(
            f"{file} quantises activations with one scale for the whole row, which hides whether it is causal. "
            "Make sure that it is."
        )
    else:
        original.refuse_seeing_ahead(precision, in_one_batch=scales_by_batch)
    bos_id, eos_id = model_config.special_ids(tokenizer_facts.special_ids, config, vocab_size)
    facts = ModelFacts(
        vocab_size=vocab_size,
        context=model_config.context_length(config) or original.estimate_context_length(),
        bos_token_id=bos_id,
        eos_token_id=eos_id,
        length_switch=model_config.length_switch(config),
    )
    expected = reference.compute(cases.for_self_check(facts), original.answer_row)
    del original  # its copy of the weights goes before the next is loaded

    manifest = Manifest(
        source=source,
        options=ExportOptions(precision, opset=core.opset_imports[""]),
        model=facts,
        capabilities=Capabilities(
            positions=any(value.name == "position_ids" for value in core.graph.inputs),
            whole_rows=True,
            one_row=scales_by_batch or has_fixed_batch,
        ),
        notices=notices.about_figures(told),
    )
    folders.write_graphs(folder, core, manifest)
    try:
        results = parity.check_folder(folder, manifest, run, expected, _TOLERANCES[precision])
        parity.raise_unless_passed(results)
    except MachineError:
        raise
    except OnnxLossError as error:
        raise OnnxLossError(f"{file} does not give the same losses once they are attached: {error}") from error
    write_manifest(folder, folders.with_parity(manifest, results, against="the original graph"))
