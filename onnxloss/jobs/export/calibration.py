"""Watch a proved fp32 model at work, for a converter that needs to know what its products meet."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxloss.checks.parity import cases
from onnxloss.graph import cleanup
from onnxloss.graph.ops import FLOAT, Ops, input_of
from onnxloss.options.models import RunOptions
from onnxloss.runtime import bare, lowered
from onnxloss.runtime.session import Session
from onnxloss.scoring import tasks
from onnxloss.store.manifest import TOKENIZER_FILE, Manifest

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
_RANDOM_TOKENS = 64

Products = dict[str, list[ir.Node]]  # the MatMuls that read each weight, by its name


@dataclass(frozen=True)
class KeptModules:
    """Patterns for the names of those that stay in fp32."""

    in_fp16: Sequence[str]  # as transformers lists them
    always: Sequence[str]


@dataclass(frozen=True)
class Calibration:
    """graph/precision/weight_format.py says what each method gives."""

    core: ir.Model
    folder: Path
    manifest: Manifest
    run: RunOptions
    kept: KeptModules

    def inputs_of(self, weights: Sequence[str]) -> dict[str, np.ndarray]:
        def watch(op: Ops, products: Products) -> list[ir.Value]:
            return [input_of(products[name][-1], 0) for name in weights]

        (inputs,) = self._watch(watch, [self._ids(_CALIBRATION_TEXT)])
        return {name: values.reshape(-1, values.shape[-1]) for name, values in zip(weights, inputs, strict=True)}

    def largest_numbers(self, weights: Sequence[str]) -> dict[str, tuple[float, float]]:
        """On prose, on code, on other scripts and on random ids, each of which begins with another token."""

        def watch(op: Ops, products: Products) -> list[ir.Value]:
            def largest(values: list[ir.Value]) -> ir.Value:
                sizes = [op.Abs(op.Reshape(value, [-1])) for value in values]
                return op.reduce("ReduceMax", op.join(*sizes, [0.0]), axis=0, keepdims=True)  # an expert may get none

            return [
                op.join(*(largest([side(node) for node in products[name]]) for side in (_factor, _result)))
                for name in weights
            ]

        facts = self.manifest.model
        random_ids = np.random.default_rng(0).integers(0, facts.input_vocab_size, _RANDOM_TOKENS)
        rows = [*map(self._ids, (_CALIBRATION_TEXT, *cases.PROSE[2:])), random_ids[: facts.context_length]]
        largest = np.max(list(self._watch(watch, rows)), axis=0) if weights else []
        return {name: (float(own[0]), float(own[1])) for name, own in zip(weights, largest, strict=True)}

    def needs_fp32(self, weight: str) -> bool:
        return _is_in(weight, self.kept.in_fp16) or self.stays_exact(weight)

    def stays_exact(self, weight: str) -> bool:
        return _is_in(weight, self.kept.always)

    def _ids(self, text: str) -> np.ndarray:
        return ids_for(text, self.folder, self.manifest)

    def _watch(
        self, watch: Callable[[Ops, Products], list[ir.Value]], rows: Sequence[np.ndarray]
    ) -> Iterator[list[np.ndarray]]:
        """Run model.onnx on each row, with one more output for each value that `watch` names."""
        untiled = dataclasses.replace(self.manifest, options=dataclasses.replace(self.manifest.options, logits=True))
        watched = tasks.named(untiled.model.task).build_model_onnx(self.core, untiled)
        op = Ops(watched.graph)
        values = watch(op, _products(watched.graph))
        for number, value in enumerate(values):
            op.output(value, f"watched {number}", FLOAT)
        session = Session(lowered.serialise(cleanup.finish(watched), self.folder), self.run)
        for ids in rows:
            sample = cases.of_one_text(ids, untiled.model)
            outputs = bare.run(session, sample.ids, sample.mask, sample.labels)
            yield [outputs[f"watched {number}"] for number in range(len(values))]


def _is_in(weight: str, modules: Sequence[str]) -> bool:
    return any(re.search(rf"(^|\.){module}($|\.)", weight) for module in modules)


def _factor(product: ir.Node) -> ir.Value:
    return input_of(product, 0)


def _result(product: ir.Node) -> ir.Value:
    return product.outputs[0]


def _products(graph: ir.Graph) -> Products:
    """The output projection's weight is behind a Transpose."""
    products: Products = {}
    for node in graph:
        if node.op_type != "MatMul":
            continue
        weight = input_of(node, 1)
        while (source := weight.producer()) is not None and source.op_type == "Transpose":
            weight = input_of(source, 0)
        products.setdefault(str(weight.name), []).append(node)
    return products


def ids_for(text: str, folder: Path, manifest: Manifest) -> np.ndarray:
    """The text's ids. Where the folder has no tokenizer that fits the model, about as many random ones."""
    facts = manifest.model
    if (folder / TOKENIZER_FILE).exists():
        ids = tasks.named(facts.task).open_tokenizer(folder, manifest).for_sources.encode(text).ids
        if ids.max() < facts.input_vocab_size:
            return ids[: facts.context_length]
    random = np.random.default_rng(len(text))
    return random.integers(0, facts.input_vocab_size, len(text) // 4)[: facts.context_length]
