"""Labels and a loss for somebody else's ONNX model. Needs no torch."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from onnxloss.checks import cases, parity, reference
from onnxloss.checks.original_graph import OriginalGraph
from onnxloss.checks.tolerances import Tolerance
from onnxloss.errors import OnnxLossError, first_line, warn
from onnxloss.graph import foreign, onnx_io
from onnxloss.jobs import folders
from onnxloss.runtime.providers import RunOptions
from onnxloss.store import hub, layouts, model_config, staging
from onnxloss.store.manifest import (
    CONFIG_FILE,
    TOKENIZER_FILE,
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


@dataclass(frozen=True)
class _TokenizerFacts:
    size: int
    special_ids: dict[str, int]  # `bos_token_id` and `eos_token_id`, where its config names them


def attach(
    model: str | Path,
    output: str | Path,
    *,
    tokenizer: str | Path | None = None,
    provider: str = "cpu",
    threads: int | None = None,
) -> Path:
    """Write a folder in which the ONNX file `model` has `labels` in and `loss` out. The original is only read."""
    if not Path(model).exists():
        raise OnnxLossError(f"{model} does not exist. Check the path.")
    file = Path(model) if Path(model).is_file() else layouts.onnx_file(Path(model))
    if file is None:
        raise OnnxLossError(f"{model} holds no ONNX file, or a checkpoint too. Name the ONNX file.")
    if file.absolute().parent.resolve() == Path(output).resolve():
        raise OnnxLossError(f"{output} holds the original, which is never touched. Choose another -o.")
    with staging.staged_folder(Path(output)) as folder:
        write(file, folder, tokenizer, RunOptions(provider, threads))
    return Path(output)


def write(file: Path, folder: Path, tokenizer: Any, run: RunOptions) -> None:
    """Fill the empty `folder`."""
    run.ensure_usable()
    model = onnx_io.load(file)
    config = model_config.read(layouts.folders_beside(file))
    precision = foreign.precision(model)
    scales_by_batch, has_fixed_batch = foreign.scales_by_batch(model), foreign.has_fixed_batch(model)
    core = foreign.to_core(model, model_config.attention_sizes(config))
    tokenizer_facts = _copy_tokenizer(file, tokenizer, folder)
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")

    original = OriginalGraph(core, file, run)
    vocab_size = original.vocab_size(tokenizer_facts.size)
    if scales_by_batch and has_fixed_batch:
        warn(
            f"{file} quantises activations with one scale for the whole row, which hides whether it is causal. "
            "Make sure that it is."
        )
    else:
        original.refuse_seeing_ahead(precision, in_one_batch=scales_by_batch)
    special_ids = config | tokenizer_facts.special_ids
    facts = ModelFacts(
        vocab_size=vocab_size,
        context=model_config.context_length(config) or original.estimate_context_length(),
        bos_token_id=model_config.token_id(special_ids.get("bos_token_id"), vocab_size),
        eos_token_id=model_config.token_id(special_ids.get("eos_token_id"), vocab_size),
        length_switch=model_config.length_switch(config),
    )
    answers = reference.compute(cases.for_self_check(facts), original.row_losses, precisions=[])
    del original  # its copy of the weights goes before the next is loaded

    manifest = Manifest(
        source=Source(str(file.absolute()), str(config.get("model_type", "unknown")), attached=True),
        options=ExportOptions(precision, opset=core.opset_imports[""]),
        model=facts,
        capabilities=Capabilities(
            positions=any(value.name == "position_ids" for value in core.graph.inputs),
            whole_rows=True,
            one_row=scales_by_batch or has_fixed_batch,
        ),
    )
    folders.write_graphs(folder, core, manifest)
    try:
        results = parity.check_folder(folder, manifest, run, answers, _TOLERANCES[precision])
        parity.raise_unless_passed(results)
    except OnnxLossError as error:
        raise OnnxLossError(f"{file} does not give the same losses once they are attached: {error}") from error
    write_manifest(folder, folders.with_parity(manifest, results, against="the original graph"))


def _copy_tokenizer(file: Path, chosen: Any, folder: Path) -> _TokenizerFacts:
    location, path = _find_tokenizer(file, chosen)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises plain Exception
        raise OnnxLossError(f"{path} is not a tokenizer ({first_line(error)}). Pass --tokenizer.") from error
    shutil.copyfile(path, folder / TOKENIZER_FILE)

    tokenizer_config = model_config.read_json(hub.fetch(location, "tokenizer_config.json"))
    special_ids = {}
    for name in ("bos_token", "eos_token"):
        token = tokenizer_config.get(name)
        if isinstance(token, dict):  # older configs store an AddedToken
            token = token.get("content")
        token_id = tokenizer.token_to_id(token) if isinstance(token, str) else None
        if token_id is not None:
            special_ids[f"{name}_id"] = token_id
    return _TokenizerFacts(tokenizer.get_vocab_size(), special_ids)


def _find_tokenizer(file: Path, chosen: Any) -> tuple[str, Path]:
    """The folder or Hub name that has the tokenizer, and the path of its tokenizer.json."""
    if chosen is not None and not isinstance(chosen, str | Path):
        raise OnnxLossError("For an ONNX file, give the tokenizer as a Hub name, a folder or a tokenizer.json.")
    if chosen is not None and Path(chosen).is_file():
        return str(Path(chosen).parent), Path(chosen)
    locations = layouts.folders_beside(file) if chosen is None else [chosen]
    for location in map(str, locations):
        path = hub.fetch(location, TOKENIZER_FILE)
        if path is not None:
            return location, path
    where = f"beside {file}" if chosen is None else f"in {chosen}"
    raise OnnxLossError(f"There is no {TOKENIZER_FILE} {where}. Pass --tokenizer with the model's own.")
