"""Export a tiny random model of every type, compare it with PyTorch, and write the docs' tables.

Each argument is a task, such as `masked`, or one model type, such as `llama` or `seq2seq/t5`. Then only those run, and
the rest of their tables come from the last sweep. With PROVIDER=cuda or PROVIDER=webgpu the models are scored there,
and no table is written.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import onnxloss
from benchmarks.tables import markdown, write_section
from onnxloss.runtime.backends.cuda import CUDA
from onnxloss.runtime.backends.others import OTHER
from onnxloss.runtime.backends.webgpu import WEBGPU
from support import lowerings, tiny, truth

SECONDS = 240
TOLERANCE = 1e-4
PROVIDER = os.environ.get("PROVIDER", "cpu")
RESULTS = Path("build/architectures") / PROVIDER
_SEQ2SEQ = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
MODEL_TYPES = {
    "causal": list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": [name for name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES if name not in _SEQ2SEQ],
    # The others on that list are decoders that listen to audio.
    "seq2seq": [name for name in _SEQ2SEQ if getattr(transformers.CONFIG_MAPPING[name], "is_encoder_decoder", False)],
    "classification": list(modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES),
    "token-classification": list(modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES),
}


def attempt(task, model_type):
    started = time.monotonic()
    try:
        model = tiny.of_task(task, model_type)
        ids = torch.tensor([[*range(3, 22), 2]])  # some classifiers read the EOS token
        with torch.no_grad():
            model(input_ids=ids, use_cache=False, **{"labels": ids} if task == "seq2seq" else {})
    except Exception as error:
        return {"state": "unbuilt", "reason": str(error)}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ONNXLOSS_CACHE"] = scratch
        try:
            folder = onnxloss.export(model, Path(scratch) / "model", threads=1)
        except onnxloss.OnnxLossError as error:
            return {"state": "refused", "reason": str(error)}
        try:
            with warnings.catch_warnings(record=True, action="always", category=onnxloss.OnnxLossWarning) as told:
                loaded = onnxloss.load(folder, PROVIDER, threads=1)
        except onnxloss.OnnxLossError as error:
            if PROVIDER == "cpu":
                raise
            return {"state": "refused", "reason": f"by the proof on {PROVIDER}: {error}"}
        assert loaded.task == task
        errors = [truth.worst_error(model, loaded)]
        if PROVIDER == "cpu":
            errors += [lowerings.errors(model, folder, provider).max() for provider in (CUDA, OTHER, WEBGPU)]
    error = float(np.max(errors))
    state = "exported" if error < TOLERANCE else "wrong"
    seconds = round(time.monotonic() - started)
    notes = [*loaded.manifest.notes, *(str(warning.message) for warning in told)]
    return {"state": state, "path": loaded.path, "error": error, "seconds": seconds, "notes": notes}


def record(name):
    try:
        result = attempt(*name.split("/"))
    except onnxloss.OnnxLossError as error:
        result = {"state": "wrong", "reason": f"fails after its export: {error}"}
    (RESULTS / f"{name}.json").write_text(json.dumps(result))
    print(name, result, flush=True)


def sweep(names):
    """A process each, so that a crash or a hang costs one row."""
    waiting, running = list(names), {}
    while waiting or running:
        while waiting and len(running) < int(os.environ.get("JOBS", os.cpu_count())):
            name = waiting.pop(0)
            failure = {"state": "wrong", "reason": f"crashed, or took over {SECONDS} s"}
            (RESULTS / f"{name}.json").write_text(json.dumps(failure))
            process = multiprocessing.get_context("fork").Process(target=record, args=(name,))
            process.start()
            running[process] = time.monotonic()
        time.sleep(0.1)
        for process, started in list(running.items()):
            if time.monotonic() - started > SECONDS:
                process.kill()
            if not process.is_alive():
                del running[process]


def short(reason):
    reason = reason.partition("exported right: ")[2] or reason
    sentence = reason.partition(". docs/")[0].partition(". Its loss")[0].partition(". onnxloss exports")[0]
    sentence = sentence.replace("|", "/").removesuffix(".")
    return f"{sentence[:1].upper()}{sentence[1:]}."


def title(task, model_type):
    """An encoder-decoder is among the causal models only for its decoder, which has a class of its own."""
    if task == "causal" and getattr(transformers.CONFIG_MAPPING[model_type], "is_encoder_decoder", False):
        return f"{model_type}: only its decoder, `{modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]}`"
    return model_type


def write_table(task):
    results = {path.stem: json.loads(path.read_text()) for path in sorted(RESULTS.glob(f"{task}/*.json"))}
    by_state = {state: {} for state in ("exported", "refused", "wrong", "unbuilt")}
    for name, result in results.items():
        by_state[result["state"]][name] = result
    exported, refused, wrong, unbuilt = by_state.values()
    shortcuts = [] if task in ("masked", "seq2seq") else ["fused", "packed"]
    counts = ", ".join(f"{sum(word in r['path'] for r in exported.values())} {word}" for word in shortcuts)
    summary = (
        f"With transformers {transformers.__version__}, {len(results) - len(unbuilt)} {task} model types run as tiny "
        f"random models. {len(exported)} export and match PyTorch{counts and f' ({counts})'}, {len(refused)} are "
        f"refused, and {len(wrong)} are wrong or crash."
    )
    rows = [
        [title(task, name), "yes", *("yes" if word in r["path"] else "no" for word in shortcuts), f"{r['error']:.0e}"]
        for name, r in exported.items()
    ]
    failures = [[name, short(r.get("reason") or f"WRONG by {r['error']:.0e}")] for name, r in (refused | wrong).items()]
    parts = [
        summary,
        markdown(["Model type", "Exported", *map(str.title, shortcuts), "Worst error"], rows),
        markdown(["Not exported", "Reason"], failures),
    ]
    if unbuilt:
        parts.append(f"Not tried, because no tiny model could be made of them: {', '.join(unbuilt)}.")
    if PROVIDER == "cpu":
        write_section("architectures.md", task, "\n\n".join(parts))
    print(summary)
    return not wrong


def main():
    import onnxloss.exporters.trace.tracing  # once, before the forks
    import onnxloss.graph.lowering.split
    import onnxloss.jobs.export.exporting
    import onnxloss.jobs.load  # noqa: F401

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    names = []
    for argument in sys.argv[1:] or MODEL_TYPES:
        own = [f"{argument}/{name}" for name in MODEL_TYPES.get(argument, [])]
        names += own or [argument if "/" in argument else f"causal/{argument}"]
    tasks = dict.fromkeys(name.partition("/")[0] for name in names)
    for task in tasks:
        (RESULTS / task).mkdir(parents=True, exist_ok=True)
    sweep(names)
    passed = [write_table(task) for task in tasks]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
