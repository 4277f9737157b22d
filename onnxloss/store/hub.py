"""The only code that talks to the Hugging Face Hub.

transformers and peft take a failed request to mean that there is no such file. So they are never given a Hub name.
A repository is listed here, its files are downloaded from that one commit, and those libraries read the local copy.
"""

import contextlib
import glob
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from onnxloss.errors import MachineError, OnnxLossError, first_line
from onnxloss.progress import is_verbose

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")  # gpt2, or owner/model
_DENIALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_SECONDS_BETWEEN_TRIES = (1, 4)  # the Hub's client retries a download, but not a listing


class HubError(MachineError):
    """The Hub gave no answer. That says nothing about what a repository holds."""


class NoRepositoryError(OnnxLossError):
    """The name is of nothing that this user can read."""


@dataclass(frozen=True)
class Repository:
    """One commit of a model on the Hub."""

    name: str
    snapshot: Path  # the folder in the Hub's cache, which is named after the commit
    paths: frozenset[str]
    # What the Hub has said it holds, if it ever has. Offline, or without that, `paths` has just those that are here.
    listed: frozenset[str] | None

    @property
    def commit(self) -> str:
        return self.snapshot.name

    def download(self, paths: Iterable[str]) -> None:
        """Those that it has. Afterwards, one that is not in `snapshot` does not exist."""
        import huggingface_hub

        missing = [path for path in paths if path in self.paths and not (self.snapshot / path).exists()]
        if missing:
            with _asking(self.name, self.commit):
                patterns = list(map(glob.escape, missing))
                huggingface_hub.snapshot_download(self.name, revision=self.commit, allow_patterns=patterns)

    def is_unsure_of(self, path: str) -> bool:
        """Whether the file is not here, and the Hub has never said that there is none."""
        import huggingface_hub

        if self.listed is not None:
            return path in self.listed - self.paths
        return huggingface_hub.try_to_load_from_cache(self.name, path, revision=self.commit) is None


def repository(name: str, revision: str | None) -> Repository:
    """The commit that `revision` stands for now, or the one that was last downloaded if the Hub does not answer."""
    if Path(name).exists():
        raise NoRepositoryError(f"{name} is a file. Give the model's folder, or its name on the Hub.")
    if not _HUB_NAME.fullmatch(name) or name.endswith(".onnx"):
        raise NoRepositoryError(f"{name} does not exist, and is not a name on the Hub. Check the path.")

    import huggingface_hub
    from huggingface_hub import errors

    snapshot = _list(name, revision)
    listed = None
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        listed = frozenset(file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=snapshot.name))
    if listed is not None and not huggingface_hub.is_offline_mode():
        return Repository(name, snapshot, listed, listed)
    here = (file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*") if file.is_file())
    return Repository(name, snapshot, frozenset(here), listed)


def fetch(name: str, file: str, repo_type: str) -> Path | None:
    """The local path of one file on the Hub, or None if the repository has no such file."""
    import huggingface_hub
    from huggingface_hub import errors

    with _asking(name, None), contextlib.suppress(errors.RemoteEntryNotFoundError):
        return Path(huggingface_hub.hf_hub_download(name, file, repo_type=repo_type))
    return None


def is_local(model: object) -> bool:
    """Whether a model is in memory or on this machine, and so has no revisions."""
    return not isinstance(model, str) or Path(model).exists()


def no_answer(name: str, reason: str) -> HubError:
    return HubError(
        f"{name} is not a local folder and is not cached in full, and the Hub did not serve it ({reason}). "
        "Check the name, the network and HF_HUB_OFFLINE, or try again later."
    )


def _list(name: str, revision: str | None, waits: tuple[int, ...] = _SECONDS_BETWEEN_TRIES) -> Path:
    """Download no file, but store the list of them all in the Hub's cache. Returns the snapshot's folder."""
    import huggingface_hub

    try:
        with _asking(name, revision):
            return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[]))
    except HubError:
        if not waits or huggingface_hub.is_offline_mode():
            raise
    time.sleep(waits[0])
    return _list(name, revision, waits[1:])


@contextlib.contextmanager
def _asking(name: str, revision: str | None) -> Iterator[None]:
    """Keep the Hub's client quiet, and tell its refusals from its failures."""
    from huggingface_hub import errors, utils

    if not is_verbose():
        utils.logging.set_verbosity_error()
    try:
        with contextlib.nullcontext() if is_verbose() else utils.disable_progress_bars():
            yield
    except errors.RevisionNotFoundError as error:
        raise OnnxLossError(f"{name} has no branch, tag or commit {revision}. Check --revision.") from error
    except Exception as error:  # HTTP errors, and those of whichever client huggingface_hub uses
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        is_denial = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in _DENIALS
        if not is_denial and not isinstance(cause, errors.HFValidationError):
            raise no_answer(name, first_line(cause)) from error
        raise NoRepositoryError(
            f"{name} is not a local folder, and the Hub did not serve it ({first_line(cause)}). Check the "
            "name; for a private or gated repository, run `hf auth login`."
        ) from error
