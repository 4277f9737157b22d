"""Find a lowering in which a device gives a model's right answers, and remember it.

The backend's own is tried first, and then its plainer ones. trials.py has what each must pass, and answers.py what it
is compared with. This needs no PyTorch.
"""

import contextlib
import dataclasses
import gc
import math
from dataclasses import dataclass
from pathlib import Path

import msgspec

from onnxloss import notices
from onnxloss.errors import MachineError, OnnxLossError
from onnxloss.progress import status
from onnxloss.runtime import lowered
from onnxloss.runtime.backends.backend import Backend
from onnxloss.runtime.runner import Runner
from onnxloss.scoring.engine import Engine
from onnxloss.store import cache, staging
from onnxloss.version import VERSION

WORD = "provider-mismatch"


@dataclass(frozen=True)
class Verdict:
    """Stored in the cache as JSON."""

    given_up: str | None  # a key of `Backend.plainer`, or None for the backend's own lowering
    passed: bool  # if none did, that is the one that came nearest
    fault: str | None = None  # that of the backend's own lowering if another passed, and else of the nearest
    is_whole: bool = True  # every trial could run


def proved(unproved: Engine) -> Engine:
    """Refuses a device that is wrong in every lowering."""
    verdict, runner = _reach_verdict(unproved.runner, trusts_failures=WORD in notices.allowed())
    if not verdict.passed:
        notices.refuse_unless_allowed(
            WORD,
            f"{runner.backend.title} does not give this model's right answers: {verdict.fault}.",
            "Use --provider cpu.",
        )
    return Engine(runner)


def best_backend(unproved: Runner) -> Backend:
    """The one that scoring would use, for a check that goes on to show every difference itself."""
    if not unproved.backend.is_device:
        return unproved.backend
    try:
        return _reach_verdict(unproved, trusts_failures=False)[1].backend
    except MachineError:
        raise
    except OnnxLossError:  # it cannot run the model, which the check will report
        return unproved.backend


def _reach_verdict(unproved: Runner, trusts_failures: bool) -> tuple[Verdict, Runner]:
    """A failure is tried again unless `trusts_failures`, since a new driver may have mended it unseen."""
    unproved.backend.ensure_usable()
    path, runner = _cache_path(unproved), None
    verdict = _read(path)
    if verdict is None or not verdict.is_whole or not (verdict.passed or trusts_failures):
        verdict, runner = _try_each(unproved)
        with contextlib.suppress(OnnxLossError):  # the cache may be read-only
            staging.write_text(path, msgspec.json.encode(verdict).decode())
    backend = _ladder(unproved)[verdict.given_up]
    if verdict.passed and verdict.given_up is not None:
        notices.tell(
            "plainer-lowering",
            f"{backend.title} failed its proof with its usual kernels: {verdict.fault}. It now runs this model "
            f"{verdict.given_up}, which passed, and may be slower.",
        )
    if runner is None or runner.options != unproved.options:
        runner = Runner(unproved.folder, unproved.manifest, unproved.options, backend)
    return verdict, runner


def _try_each(unproved: Runner) -> tuple[Verdict, Runner | None]:
    """Returns the runner that passed too, whose weights are on the device already."""
    from onnxloss.checks.devices import answers, trials

    folder, manifest = unproved.folder, unproved.manifest
    options = dataclasses.replace(unproved.options, tf32=False, batch_tokens=None)  # --tf32 asks for other answers
    status.info("Proving %s on this model, once.", options.provider)
    if (truth := answers.find(folder, manifest, options)) is None:
        return Verdict(None, False, "the CPU cannot run it, so there is nothing to compare with"), None
    faults: dict[str | None, trials.Fault] = {}
    for given_up, backend in _ladder(unproved).items():
        runner = Runner(folder, manifest, options, backend)
        fault = trials.worst_fault(runner, truth)
        first_fault = faults[None].description if faults else None
        if fault is trials.NO_ROOM:  # and this runner has cut down its slices
            notices.warn(fault.description)
            return Verdict(given_up, True, first_fault, is_whole=False), None
        if fault is None:
            runner.close_other_heads()
            runner.options = dataclasses.replace(options, batch_tokens=unproved.options.batch_tokens)
            return Verdict(given_up, True, first_fault), runner
        faults[given_up] = fault
        del runner
        gc.collect()  # its weights leave the device before the next ones come
    answers.refuse_if_outdated(folder, manifest, options, truth)
    nearest = min(faults, key=lambda given_up: faults[given_up].size)
    if faults[nearest].size == math.inf:
        raise OnnxLossError(faults[None].description)
    return Verdict(nearest, False, faults[nearest].description), None


def _ladder(unproved: Runner) -> dict[str | None, Backend]:
    return {None: unproved.backend, **unproved.backend.plainer(unproved.manifest)}  # type: ignore[dict-item]


def _cache_path(unproved: Runner) -> Path:
    backend, options = unproved.backend, unproved.options
    model = (unproved.identity, unproved.loaded_stamp)
    ours = (VERSION, lowered.code_digest(), _ladder(unproved))
    theirs = (backend.describe_device(options), sorted(options.provider_settings.items()))
    return cache.root() / "proofs" / f"{cache.digest(model, ours, theirs)}.json"


def _read(path: Path) -> Verdict | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Verdict)
    except (OSError, msgspec.DecodeError):
        return None
