"""Take up a journal of format 1, 2 or 3. Its figures may be wrong, so none is used again.

It still tells whether this is the same command, and which outputs are ours to replace.
"""

from onnxloss import progress
from onnxloss.corpus.run.journal import FORMAT_VERSION, Journal
from onnxloss.corpus.run.run_identity import Identity, those_set
from onnxloss.options.reading import ASSISTANT
from onnxloss.options.scoring import FilterOptions


def changed_parts(now: Identity, earlier: Identity) -> list[str]:
    """There, the model is a list of the digests of some of its files."""
    not_compared = dict.fromkeys(["limit_files", *vars(FilterOptions())])  # the first was always true
    options = those_set({"turns": ASSISTANT} | earlier["options"] | not_compared)
    is_same = {
        "model": set(earlier["model"]) <= set(now["model"].values()),
        "options": options == those_set(now["options"] | {"allow": None}),
        "input": now["input"] == earlier["input"],
    }
    return [part for part, same in is_same.items() if not same]


def start_again(saved: Journal, identity: Identity) -> None:
    """An output that is there stays until its replacement is whole."""
    progress.status.info("An earlier release began this run, and its figures may differ. Scoring those rows again.")
    finished = saved.fact("finished") or {}
    wrote = {"wrote": finished["digest"]} if "digest" in finished else {}  # formats 1 and 2 keep it there
    saved.clear(keep_facts=True)
    saved.save_facts({"format": FORMAT_VERSION, "identity": identity, "finished": None, **wrote})
