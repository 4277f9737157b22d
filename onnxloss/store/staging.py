"""Files and folders appear whole or not at all: each is written under a hidden name, then renamed."""

import gc
import os
import shutil
import traceback
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from onnxloss.errors import InUseError, OnnxLossError
from onnxloss.store.manifest import MANIFEST_FILE, read_manifest

_SHARING_VIOLATION = 32  # Windows' error for a file that is open or mapped


@contextmanager
def lock(path: Path, timeout: float = -1) -> Iterator[None]:
    """A lock between processes on `path`. Its file lies beside that, where every job that can write there sees it."""
    target = path.resolve()
    file = target.parent / f".{target.name}.lock"
    with FileLock(file, timeout=timeout):
        try:
            yield
        finally:
            with suppress(OSError):  # a waiter notices that its file is gone. On Windows, filelock removes it.
                file.unlink()


def cannot_write(path: Path, error: Exception) -> OnnxLossError:
    if _is_in_use(error):
        return _in_use(path)
    return OnnxLossError(
        f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. "
        "Free some space or fix the path, then run the same command again."
    )


def refuse_if_in_use(path: Path) -> None:
    """Windows will not replace or remove an open file, nor rename a folder that holds one. Other systems will.

    A rename to the same name asks that question, and changes nothing.
    """
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        try:
            file.rename(file)
        except OSError as error:  # any other obstacle is for the real write to report
            if _is_in_use(error):
                raise _in_use(file) from error


def _is_in_use(error: Exception) -> bool:
    return getattr(error, "winerror", None) == _SHARING_VIOLATION


def _in_use(path: Path) -> InUseError:
    return InUseError(
        f"{path} is open in this or another program, so Windows will not replace or remove it. "
        "Close it there, and try again. In Python, `del` any model that was loaded from it."
    )


def ensure_writable(path: Path) -> None:
    """Fail before the work whose result would go there."""
    if path.is_dir():
        raise OnnxLossError(f"{path} is a folder. Give a file name.")
    if path.exists() and not path.is_file():  # a device or a pipe
        return
    try:
        refuse_if_in_use(path)
        nearest_folder = next(folder for folder in path.resolve().parents if folder.exists())
        # On Windows, `tempfile` takes a refusal for a name that is in use, and tries two billion others.
        (trial := nearest_folder / f".{uuid.uuid4().hex}").touch()
        trial.unlink()
    except OSError as error:
        raise cannot_write(path, error) from error


def refuse_overwrite(path: Path, signature: str, kind: str) -> None:
    """Only an earlier file of ours, which has `signature` near its start, may be replaced."""
    ensure_writable(path)
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if signature.encode() not in file.read(100):
                raise OnnxLossError(f"{path} exists and is not {kind}. Choose another name.")


def refuse_clashes(inputs: Sequence[str | Path | None], outputs: Sequence[str | Path | None]) -> None:
    """No output may land on an input, or on another output."""
    taken = {Path(name).resolve(): "an input" for name in inputs if name}
    for output in map(Path, filter(None, outputs)):
        role = taken.get(output.resolve())
        if role is not None:
            raise OnnxLossError(f"{output} is also {role}, and is never overwritten. Choose another name.")
        if output.is_file() or not output.exists():  # a terminal or a pipe can take several
            taken[output.resolve()] = "another output"


def own_files(folder: Path) -> list[str]:
    """The entries of `folder` that we wrote. Refuses a folder that is somebody else's."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return []
    try:
        return read_manifest(folder).files
    except OnnxLossError as error:
        raise OnnxLossError(
            f"{folder} exists and is not an onnxloss folder that this version can replace, so it was left "
            "alone. Choose another with -o, or remove it."
        ) from error


@contextmanager
def staged_folder(destination: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `destination` on success. Files that users added stay."""
    destination = destination.resolve()
    staging = destination.with_name(f".{destination.name}.onnxloss-new")
    previous = destination.with_name(f".{destination.name}.onnxloss-old")
    try:
        with lock(destination):
            _finish_swap(previous, destination)
            own_files(destination)  # refuses somebody else's folder before the work
            refuse_if_in_use(destination)
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            try:
                yield staging
                _refuse_to_replace_users_files(staging, destination)
                refuse_if_in_use(destination)
                if destination.exists():
                    destination.rename(previous)
                staging.rename(destination)
            except BaseException as error:
                _discard(staging, error)
                raise
            finally:
                _finish_swap(previous, destination)
    except OSError as error:
        raise cannot_write(destination, error) from error


def _discard(staging: Path, error: BaseException) -> None:
    shutil.rmtree(staging, ignore_errors=True)
    if staging.exists():  # the error's frames hold sessions, and Windows will not remove their weights
        _turn_tracebacks_into_notes(error)
        gc.collect()
        shutil.rmtree(staging, ignore_errors=True)


def _turn_tracebacks_into_notes(error: BaseException | None) -> None:
    """`traceback.clear_frames` would leave each frame its function, and all that this has captured."""
    while error is not None:
        entry, error.__traceback__ = error.__traceback__, None
        error.add_note("".join(["Raised at:\n", *traceback.format_tb(entry)]))
        while entry is not None:  # link by link, since the `with` statement holds one of them too
            entry.tb_next, entry = None, entry.tb_next
        error = error.__context__


def _refuse_to_replace_users_files(staging: Path, destination: Path) -> None:
    ours = own_files(destination)
    for entry in staging.iterdir():
        if entry.name not in ours and (destination / entry.name).exists():
            raise OnnxLossError(f"{destination / entry.name} was not written by onnxloss. Move it away first.")


def _finish_swap(previous: Path, destination: Path) -> None:
    """Move the user's own files over from `previous`, or undo a swap that was cut off between its two renames."""
    if not previous.exists():
        return
    if not destination.exists():
        previous.rename(destination)
        return
    ours = read_manifest(previous).files if (previous / MANIFEST_FILE).exists() else []
    for entry in list(previous.iterdir()):
        if entry.name not in ours and not (destination / entry.name).exists():
            entry.rename(destination / entry.name)
    shutil.rmtree(previous)


@contextmanager
def staged_file(destination: Path, exclusive: bool = False) -> Iterator[Path]:
    """Yield a path that replaces `destination` on success.

    With `exclusive` the caller holds the lock, so the path is always the same and a kill leaves no litter.
    """
    if destination.exists() and not destination.is_file() and not destination.is_dir():
        yield destination  # a device or a pipe is written to, never replaced
        return
    target = destination.resolve()
    suffix = "new" if exclusive else uuid.uuid4().hex
    staging = target.with_name(f".{target.name}.{suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield staging
            with staging.open("rb+") as file:
                os.fsync(file.fileno())
            refuse_if_in_use(target)
            staging.replace(target)
        finally:
            staging.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(destination, error) from error


def write_text(destination: Path, text: str) -> None:
    with staged_file(destination) as path:
        path.write_text(text, encoding="utf-8", newline="\n")
