"""Labels and a loss for somebody else's ONNX model. Needs no torch."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import tokenizers

from onnxloss.checks import cases, parity, reference
from onnxloss.errors import OnnxLossError, first_line, warn
from onnxloss.graph import files, foreign
from onnxloss.jobs import folders
from onnxloss.runtime import lowered
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import RunOptions, Session
from onnxloss.store import hub, layouts, manifest, settings, staging
from onnxloss.store.manifest import Capabilities, ExportOptions, Manifest, ModelFacts, Source

# The graph is compared with itself here. Quantised kernels round differently with the shape of a batch.
_SELF_TOLERANCE = {"fp16": 0.02, "int8": 0.05, "int4": 0.05}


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
    original = files.load(file)
    config = settings.model_config(layouts.homes(file))
    precision = foreign.precision(original)
    scaled, fixed = foreign.scales_across_batch(original), foreign.fixed_batch(original)
    core = foreign.adopt(original, settings.attention_sizes(config))
    words, special = _copy_tokenizer(file, tokenizer, folder)
    (folder / manifest.CONFIG).write_text(json.dumps(config, indent=2) + "\n")

    logits_of = _Logits(core, file, run)
    vocab_size = logits_of.vocab_size(words)
    if scaled and fixed:
        warn(f"{file} rounds each row by all of its tokens, which hides whether it is causal. Make sure that it is.")
    else:
        logits_of.refuse_seeing_ahead(1e-3 if precision == "fp32" else 1e-2, together=scaled)
    bos, eos = settings.special_ids({**config, **special}, vocab_size)
    facts = ModelFacts(vocab_size, settings.context(config), bos, eos, None, settings.length_switch(config))
    if facts.context is None and (context := logits_of.context()) is not None:
        facts = dataclasses.replace(facts, context=context)
        warn(
            f"No config.json beside {file} gives its context. It runs on {context:,} tokens and not on "
            f"{2 * context:,}, so that is taken. To say otherwise, put the model's config.json there."
        )
    answers = reference.answer(cases.quick(facts), logits_of.losses, ["fp32"])
    del logits_of

    where = Source(str(file.absolute()), str(config.get("model_type", "unknown")), attached=True)
    positions = any(value.name == "position_ids" for value in core.graph.inputs)
    can = Capabilities(positions=positions, whole_rows=True, one_row=scaled or fixed)
    record = Manifest(where, ExportOptions(precision, core.opset_imports[""]), facts, can)
    folders.write_graphs(folder, core, record)
    limit = parity.Tolerance(_SELF_TOLERANCE[precision], "mean") if precision != "fp32" else parity.Tolerance(0.02)
    try:
        results = folders.insist(parity.check_public(folder, record, run, answers, limit))
        results += folders.insist(parity.check_runner(Runner(folder, record, run), answers, limit))
    except OnnxLossError as error:
        raise OnnxLossError(f"{file} does not give the same losses once they are attached: {error}") from error
    manifest.write(folder, folders.with_parity(record, results, against="the original graph"))


class _Logits:
    """The original graph, on unpadded rows."""

    def __init__(self, core: ir.Model, file: Path, run: RunOptions) -> None:
        self._file = file
        self._session = Session(lowered.serialise(core.clone(), file.parent), run)

    def __call__(self, *rows: Any) -> np.ndarray:
        ids = np.array(rows, np.int64)
        return self._session.run({"input_ids": ids, "position_ids": np.indices(ids.shape)[1]})["logits"]

    def losses(self, ids: np.ndarray, labels: np.ndarray, _: str | None) -> np.ndarray:
        logits = self(ids)[0, :-1].astype(np.float64)
        logits -= logits.max(axis=1, keepdims=True)
        losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), np.maximum(labels[1:], 0)]
        return np.concatenate([[0], np.where(labels[1:] < 0, 0, losses)])

    def vocab_size(self, tokenizer_size: int) -> int:
        """Also refuses a graph whose output is not the logits of every position."""
        logits = self([3, 4, 5, 6, 7])
        if logits.ndim != 3 or logits.shape[1] != 5:
            raise OnnxLossError(
                f"{self._file} does not give full logits: for 5 tokens its output is {list(logits.shape)}. "
                "Export it with the logits of every position, not only the last."
            )
        if logits.shape[2] < tokenizer_size // 2:
            raise OnnxLossError(
                f"{self._file} gives {logits.shape[2]} values a token, and the tokenizer has {tokenizer_size:,} "
                "ids. Either those are hidden states, not logits, or the tokenizer is another model's."
            )
        return logits.shape[2]

    def refuse_seeing_ahead(self, limit: float, together: bool) -> None:
        """`limit` is a share of the logits' spread; DistilBERT's move by 0.05 of it, and RoBERTa's by 0.35.

        Where activation scales follow the batch, only rows that run `together` are rounded alike.
        """
        rows = [3, 4, 5, 6, 7], [3, 4, 7, 2, 6]
        first, other = (x[:2].astype(np.float64) for x in (self(*rows) if together else (self(r)[0] for r in rows)))
        if np.abs(first - other).mean() > limit * first.std():
            raise OnnxLossError(
                f"{self._file} sees ahead: a later token changes an earlier prediction, as in an encoder. "
                "Its loss would be no perplexity. Give a causal language model."
            )

    def context(self) -> int | None:
        """With no config, find whether a table of positions ends before the default window does."""
        for length in (2048, 1024, 512, 256, 128, 64, 32):
            try:
                self([3] * length)
            except OnnxLossError:
                continue
            return None if length == 2048 else length
        return 16


def _copy_tokenizer(file: Path, chosen: Any, folder: Path) -> tuple[int, dict[str, int]]:
    """Returns its size and the ids of its BOS and EOS."""
    if chosen is not None and not isinstance(chosen, str | Path):
        raise OnnxLossError("For an ONNX file, give the tokenizer as a Hub name, a folder or a tokenizer.json.")
    if chosen is not None and Path(chosen).is_file():
        home, path = str(Path(chosen).parent), Path(chosen)
    else:
        homes = [str(chosen)] if chosen is not None else list(map(str, layouts.homes(file)))
        found = [(home, fetched) for home in homes if (fetched := hub.fetch(home, manifest.TOKENIZER))]
        if not found:
            place = f"beside {file}" if chosen is None else f"in {chosen}"
            raise OnnxLossError(f"There is no {manifest.TOKENIZER} {place}. Pass --tokenizer with the model's own.")
        home, path = found[0]
    try:
        words = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises plain Exception
        raise OnnxLossError(f"{path} is not a tokenizer ({first_line(error)}). Pass --tokenizer.") from error
    shutil.copyfile(path, folder / manifest.TOKENIZER)
    described = settings.read_json(hub.fetch(home, "tokenizer_config.json"))
    special = {}
    for name in ("bos_token", "eos_token"):
        token = described.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and (number := words.token_to_id(token)) is not None:
            special[f"{name}_id"] = number
    return words.get_vocab_size(), special
