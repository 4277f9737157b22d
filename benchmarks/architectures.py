"""Export a tiny random model of every causal type, compare it with PyTorch, and write the docs' table.

With model types as arguments, only those run, and the rest of the table comes from the last sweep.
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
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import onnxloss
from benchmarks.tables import markdown, write_section
from onnxloss.runtime.providers import CUDA, OTHER
from support import lowerings, tiny, truth

RESULTS = Path("build/architectures")
SECONDS = 240
TOLERANCE = 1e-4


def attempt(model_type):
    started = time.monotonic()
    try:
        model = tiny.model(model_type)
        truth.losses(model, range(3, 23))
    except Exception as error:
        return {"state": "unbuilt", "reason": str(error)}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ONNXLOSS_CACHE"] = scratch
        try:
            loaded = onnxloss.load(onnxloss.export(model, Path(scratch) / "model", threads=1), threads=1)
        except onnxloss.OnnxLossError as error:
            return {"state": "refused", "reason": str(error)}
        error = truth.worst_error(model, loaded)
        for provider in (CUDA, OTHER):
            error = float(np.maximum(error, lowerings.errors(model, loaded.folder, provider).max()))
    state = "exported" if error < TOLERANCE else "wrong"
    seconds = round(time.monotonic() - started)
    return {"state": state, "path": loaded.path, "error": error, "seconds": seconds, "notes": loaded.manifest.notes}


def record(model_type):
    result = attempt(model_type)
    (RESULTS / f"{model_type}.json").write_text(json.dumps(result))
    print(model_type, result, flush=True)


def sweep(model_types):
    """A process each, so that a crash or a hang costs one row."""
    waiting, running = list(model_types), {}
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
    sentence = reason.partition(". docs/")[0].partition(". Its loss")[0].replace("|", "/").removesuffix(".")
    return f"{sentence[:1].upper()}{sentence[1:]}."


def write_table():
    results = {path.stem: json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))}
    by_state = {state: {} for state in ("exported", "refused", "wrong", "unbuilt")}
    for name, result in results.items():
        by_state[result["state"]][name] = result
    exported, refused, wrong, unbuilt = by_state.values()
    paths = [result["path"] for result in exported.values()]
    summary = (
        f"With transformers {transformers.__version__}, {len(results) - len(unbuilt)} causal model types run as tiny "
        f"random models. {len(exported)} export and match PyTorch ({sum('fused' in p for p in paths)} fused, "
        f"{sum('packed' in p for p in paths)} packed), {len(refused)} are refused, and {len(wrong)} are wrong or crash."
    )
    rows = [
        [name, "yes", *("yes" if word in r["path"] else "no" for word in ("fused", "packed")), f"{r['error']:.0e}"]
        for name, r in exported.items()
    ]
    failures = [[name, short(r.get("reason") or f"WRONG by {r['error']:.0e}")] for name, r in (refused | wrong).items()]
    parts = [
        summary,
        markdown(["Model type", "Exported", "Fused", "Packed", "Worst error"], rows),
        markdown(["Not exported", "Reason"], failures),
        f"Not tried, because no tiny model could be made of them: {', '.join(unbuilt)}.",
    ]
    write_section("architectures.md", "sweep", "\n\n".join(parts))
    print(summary)
    return not wrong


def main():
    import onnxloss.exporters.trace  # once, before the forks
    import onnxloss.graph.split
    import onnxloss.jobs.export
    import onnxloss.jobs.load  # noqa: F401

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    RESULTS.mkdir(parents=True, exist_ok=True)
    sweep(sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    sys.exit(0 if write_table() else 1)


if __name__ == "__main__":
    main()
