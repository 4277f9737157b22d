"""Rewrite a proved fp32 folder in another precision, with loops, or as one file. Prove it, and measure its drift."""

import dataclasses
import functools
import pkgutil
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxloss import progress
from onnxloss.checks.parity import cases
from onnxloss.checks.parity.reference import Reference
from onnxloss.graph import cleanup, onnx_io, precision
from onnxloss.graph.ops import FLOAT, Ops, input_of
from onnxloss.jobs.export import folders
from onnxloss.options.exporting import ExportOptions
from onnxloss.options.models import RunOptions
from onnxloss.runtime import backends, bare, lowered
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import Session
from onnxloss.scoring import tasks
from onnxloss.scoring.engine import Engine
from onnxloss.store.manifest import TOKENIZER_FILE, WEIGHTS_FILE, Manifest

# Calibration needs only each channel's rough centre and size. Drift is measured on other text.
_CALIBRATION_TEXT = (
    "Marden Bridge is a stone arch over the river Teal, built between 1821 and 1826 by the county. It replaced "
    "a ford that floods had made useless, and carried the main road north until a bypass opened in 1974.\n\n"
    '"I never said that," she told him, and shut the door. He waited on the step for a while, then walked home '
    "through the rain, wondering what he would tell his brother.\n\n"
    "Shares fell 3.2% on Tuesday after the company cut its forecast for the year, citing weak demand in Europe "
    "and higher costs. Analysts had expected earnings of $1.14 a share.\n\n"
    "Question: Why does ice float on water?\nAnswer: Its molecules form an open lattice, so it is less dense "
    "than the liquid. Cells, enzymes and proteins all depend on such hydrogen bonds.\n\n"
    "for (int i = 0; i < n; i++) { total += a[i] * b[i]; }\nimport os\n\n"
    "Der Zug kommt um acht Uhr an. Nous irons demain au marché. ¿Dónde está la estación?\n\n"
    "The team won four of its last five games, and the coach, who retires in May, thanked the fans. Please "
    "click here to read more, or write to us if you have any questions about your order."
)


def convert(
    folder: Path, fp32_manifest: Manifest, options: ExportOptions, run: RunOptions, reference: Reference
) -> Manifest:
    """`options` is the final form. Only that is run on the provider of `run`. Returns the new manifest."""
    fp32_folder = _set_aside(folder)
    core = onnx_io.load_core(fp32_folder)
    stored = precision.for_export(options.precision)
    if stored.convert is not None:
        progress.stage(f"Converting the weights to {options.precision}")
        calibrate = functools.partial(_calibrate, core, fp32_folder, fp32_manifest, run.mapped_on_cpu())
        core = pkgutil.resolve_name(stored.convert)(core, calibrate)
    manifest = dataclasses.replace(fp32_manifest, options=options)
    folders.write_graphs(folder, core, manifest)

    if not backends.of(run).is_device and stored.proof_bytes is None:  # a CPU would hold 4 bytes a parameter
        run = run.mapped_on_cpu()
    progress.stage(f"Comparing the {options.precision} model with PyTorch")
    manifest = folders.prove_again(folder, manifest, run, reference)
    if stored.convert is not None:
        progress.stage(f"Measuring what {options.precision} costs in perplexity")
        fp32_losses = _prose_losses(fp32_folder, fp32_manifest, run.mapped_on_cpu())
        drift = _drift(fp32_losses, _prose_losses(folder, manifest, run))
        measured_on = "built-in text" if (folder / TOKENIZER_FILE).exists() else "random ids"
        manifest = dataclasses.replace(manifest, drift={"measured_on": measured_on, **drift})
    shutil.rmtree(fp32_folder)
    return manifest


def _set_aside(folder: Path) -> Path:
    """A copy of the folder inside itself. The weights are moved there rather than copied."""
    copy = folder / "fp32"
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(WEIGHTS_FILE))
    if (folder / WEIGHTS_FILE).exists():
        (folder / WEIGHTS_FILE).rename(copy / WEIGHTS_FILE)
    return copy


def _calibrate(
    core: ir.Model, folder: Path, manifest: Manifest, run: RunOptions, weight_names: list[str]
) -> dict[str, np.ndarray]:
    """Run the fp32 model on the calibration text, with one more output for what each of these weights reads."""
    untiled = dataclasses.replace(manifest, options=dataclasses.replace(manifest.options, logits=True))
    watched = tasks.named(manifest.model.task).build_model_onnx(core, untiled)
    activation_of_weight = _activations_by_weight(watched.graph)
    op = Ops(watched.graph)
    for name in weight_names:
        op.output(activation_of_weight[name], f"input of {name}", FLOAT)
    session = Session(lowered.serialise(cleanup.finish(watched), folder), run)
    sample = cases.of_one_text(_ids_for(_CALIBRATION_TEXT, folder, manifest), manifest.model)
    outputs = bare.run(session, sample.ids, sample.mask, sample.labels)
    activations = {name: outputs[f"input of {name}"] for name in weight_names}
    return {name: values.reshape(-1, values.shape[-1]) for name, values in activations.items()}


def _activations_by_weight(graph: ir.Graph) -> dict[str, ir.Value]:
    """What each weight is multiplied with, by the weight's name. The output projection's is behind a Transpose."""
    activations = {}
    for node in graph:
        if node.op_type != "MatMul":
            continue
        weight = input_of(node, 1)
        source = weight.producer()
        if source is not None and source.op_type == "Transpose":
            weight = input_of(source, 0)
        activations[str(weight.name)] = input_of(node, 0)
    return activations


def _prose_losses(folder: Path, manifest: Manifest, run: RunOptions) -> np.ndarray:
    facts, rows = manifest.model, (_ids_for(text, folder, manifest) for text in cases.PROSE)
    samples = [tasks.named(facts.task).as_scored(ids, facts) or cases.of_one_text(ids, facts) for ids in rows]
    requests = [request for sample in samples for request in sample.requests(manifest)]
    answers = Engine(Runner(folder, manifest, run)).answer(requests)
    return np.concatenate([answer["loss"] for answer in answers]).astype(np.float64)


def _drift(fp32_losses: np.ndarray, losses: np.ndarray) -> dict[str, Any]:
    changes = losses - fp32_losses
    return {
        "tokens": len(changes),
        "perplexity_change_percent": float(100 * np.expm1(changes.mean())),
        "mean_token_loss_change": float(np.abs(changes).mean()),
    }


def _ids_for(text: str, folder: Path, manifest: Manifest) -> np.ndarray:
    """The text's ids. Where the folder has no tokenizer that fits the model, about as many random ones."""
    facts = manifest.model
    if (folder / TOKENIZER_FILE).exists():
        ids = tasks.named(facts.task).open_tokenizer(folder, manifest).for_sources.encode(text).ids
        if ids.max() < facts.input_vocab_size:
            return ids[: facts.context_length]
    random = np.random.default_rng(len(text))
    return random.integers(0, facts.input_vocab_size, len(text) // 4)[: facts.context_length]
