"""Rewrite a proved fp32 folder in fp16 or int8, or as one file. Prove it again, and measure what that cost."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxloss import stages
from onnxloss.checks.parity import cases, task_cases
from onnxloss.checks.parity.reference import Reference
from onnxloss.graph import cleanup, onnx_io
from onnxloss.graph.ops import FLOAT, Ops, input_of
from onnxloss.graph.precision.fp16 import halves
from onnxloss.graph.precision.int8 import products
from onnxloss.graph.precision.int8.activations import ChannelStatistics
from onnxloss.graph.public import model_onnx
from onnxloss.jobs.export import folders
from onnxloss.runtime import bare, lowered
from onnxloss.runtime.providers import RunOptions
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import Session
from onnxloss.scoring import tasks
from onnxloss.scoring.engine import Engine
from onnxloss.store.manifest import TOKENIZER_FILE, WEIGHTS_FILE, ExportOptions, Manifest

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
    if options.precision != "fp32":
        stages.begin(f"Converting the weights to {options.precision}")
    if options.precision == "fp16":
        core = halves.convert(core)
    if options.precision == "int8":
        core = products.convert(core, _calibrate(core, fp32_folder, fp32_manifest, run.mapped_on_cpu()))
    manifest = dataclasses.replace(fp32_manifest, options=options)
    folders.write_graphs(folder, core, manifest)

    # int8 is proved as it will be run. A CPU would hold the others in 4 bytes a parameter, which may not fit.
    if run.find_provider().is_cpu and options.precision != "int8":
        run = run.mapped_on_cpu()
    stages.begin(f"Comparing the {options.precision} model with PyTorch")
    manifest = folders.prove_again(folder, manifest, run, reference)
    if options.precision != "fp32":
        stages.begin(f"Measuring what {options.precision} costs in perplexity")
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


def _calibrate(core: ir.Model, folder: Path, manifest: Manifest, run: RunOptions) -> dict[str, ChannelStatistics]:
    """Run the fp32 model on the calibration text, with one more output for each activation that will be rounded."""
    watched = model_onnx.build(core, manifest)
    activation_of_weight = _activations_by_weight(watched.graph)
    weight_names = [readers[0].weight_name for readers in products.products(core).values()]
    op = Ops(watched.graph)
    for name in weight_names:
        op.output(activation_of_weight[name], f"input of {name}", FLOAT)
    session = Session(lowered.serialise(cleanup.finish(watched), folder), run)
    sample = task_cases.of_one_text(_ids_for(_CALIBRATION_TEXT, folder, manifest), manifest.model)
    outputs = bare.run(session, sample.ids, sample.mask, sample.labels)

    statistics = {}
    for name in weight_names:
        activation = outputs[f"input of {name}"]
        statistics[name] = ChannelStatistics.of(activation.reshape(-1, activation.shape[-1]))
    return statistics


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
    samples = [task_cases.as_scored(_ids_for(text, folder, manifest), manifest.model) for text in cases.PROSE]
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
        ids = tasks.open_tokenizer(folder, manifest).for_sources.encode(text).ids
        if ids.max() < facts.input_vocab_size:
            return ids[: facts.context_length]
    random = np.random.default_rng(len(text))
    return random.integers(0, facts.input_vocab_size, len(text) // 4)[: facts.context_length]
