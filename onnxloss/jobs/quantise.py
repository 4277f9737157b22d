"""Calibrate int8 on a built-in text, and measure what a lower precision cost."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxloss.checks import cases
from onnxloss.graph import files, int8, public
from onnxloss.graph.ops import FLOAT, Ops
from onnxloss.runtime import bare, lowered
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import RunOptions, Session
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.request import Request
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.store.manifest import TOKENIZER, Manifest

# Calibration needs only each channel's rough centre and size. Drift is measured on other text.
_CALIBRATION = (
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


def to_int8(core: ir.Model, folder: Path, record: Manifest, run: RunOptions) -> ir.Model:
    """`core` and `folder` are the same model in fp32."""
    watched = public.build(core, record)
    op = Ops(watched.graph)
    inputs = {name: node.inputs[0] for node in watched.graph for name in _weights_read(node)}
    names = [readers[0].name for readers in int8.products(core).values()]
    for name in names:
        op.output(inputs[name], f"input of {name}", FLOAT)  # type: ignore[arg-type]
    ids = _sample(folder, record, _CALIBRATION)[None]
    session = Session(lowered.serialise(files.finish(watched), folder), run)
    seen = bare.run(session, ids, np.ones_like(ids), ids)
    rows = {name: seen[f"input of {name}"] for name in names}
    return int8.convert(core, {n: int8.Statistics.of(x.reshape(-1, x.shape[-1])) for n, x in rows.items()})


def drift(exact: Runner, rounded: Runner) -> dict[str, Any]:
    record = exact.manifest
    requests = [Request(_sample(exact.folder, record, text)) for text in cases.PROSE]
    before, after = (
        np.concatenate([answer["loss"] for answer in Engine(runner).answer(requests)]).astype(np.float64)
        for runner in (exact, rounded)
    )
    return {
        "measured_on": "built-in text" if (exact.folder / TOKENIZER).exists() else "random ids",
        "tokens": len(before),
        "perplexity_change_percent": float(100 * np.expm1((after - before).mean())),
        "mean_token_loss_change": float(np.abs(after - before).mean()),
    }


def _weights_read(node: ir.Node) -> list[str]:
    """The weight of a product, seen through the head's Transpose."""
    if node.op_type != "MatMul" or (weight := node.inputs[1]) is None:
        return []
    before = weight.producer()
    return [str(value.name) for value in (before.inputs if before else [weight]) if value is not None]


def _sample(folder: Path, record: Manifest, text: str) -> np.ndarray:
    facts = record.model
    if (folder / TOKENIZER).exists():
        ids = Tokenizer(folder / TOKENIZER, facts).encode(text).ids
        if ids.max() < facts.input_size:
            return ids[: facts.context]
    return np.random.default_rng(len(text)).integers(0, facts.input_size, len(text) // 4)[: facts.context]
