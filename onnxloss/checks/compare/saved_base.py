"""The file of `compare --save-base`: all that a later comparison needs of a base, without its body.

It is a ZIP file, whose checksums show any damage:

    onnxloss-base.json           a `_Header`
    states/N, texts/N            see checks/compare/base_run.py
    model/head.onnx and .data    its head, for `Reduction.LOG_PROBS`; see graph/lowering/head.py
    model/...                    its manifest, its tokenizer and its chat templates
"""

import contextlib
import dataclasses
import functools
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from onnxloss.checks.compare.base_run import BaseRun, Summary
from onnxloss.checks.compare.comparison import Description
from onnxloss.errors import OnnxLossError, first_line
from onnxloss.graph.contract import Reduction
from onnxloss.notices import Notice
from onnxloss.options.group import given
from onnxloss.options.models import RunOptions
from onnxloss.options.scoring import ProtocolOptions
from onnxloss.runtime import lowered
from onnxloss.runtime.backends.cpu import CPU
from onnxloss.runtime.heads import Head
from onnxloss.runtime.session import Session
from onnxloss.scoring import tasks
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity.windowed_corpus import Method
from onnxloss.store import cache, identity, staging
from onnxloss.store.manifest import MANIFEST_FILE, read_manifest

FORMAT_VERSION = 1
_HEADER = "onnxloss-base.json"
_MODEL, _HEAD_FILE = "model", "head.onnx"
_NAME_STARTS_AT = 30  # in a ZIP file, that of its first member


@dataclass(frozen=True)
class _Header:
    format_version: int
    description: Description
    notices: list[Notice]  # about the model
    options: dict[str, Any]  # those of `ProtocolOptions` that were given
    has_sources: bool
    summary: Summary
    keeps_float_products: bool  # see `Session`
    model_files: list[str]


@dataclass(frozen=True)
class SavedBase:
    path: Path
    description: Description
    notices: list[Notice]
    run: BaseRun
    folder: Path  # where its model's files are for now

    def refuse_unless_it_fits(self, other: Model, name: str) -> None:
        window, length = self.run.summary.windowing.window, other.manifest.model.context_length
        if not self.run.tokenizer.shares_vocabulary(other.tokenizer):
            raise OnnxLossError(
                f"{name} has another vocabulary than the base in {self.path}, which holds predictions only for its own "
                "tokens. Compare it with the base itself, by bits per byte."
            )
        if length is not None and length < window:
            raise OnnxLossError(
                f"{self.path} has windows of {window:,} tokens, and {name} takes only {length:,}. Save the base again "
                f"with --window {length}."
            )

    def lend_tokenizer(self) -> Path:
        """A folder with it that stays, so that a model which was given it is found in the cache next time."""
        lasting = cache.root() / "tokenizers" / cache.digest(sorted(identity.of_contents(self.folder).items()))
        with staging.lock(lasting):
            if not lasting.exists():
                copy = shutil.copytree(
                    self.folder, f"{lasting}.new", ignore=shutil.ignore_patterns(f"{_HEAD_FILE}*"), dirs_exist_ok=True
                )
                Path(copy).rename(lasting)
        return lasting


def is_one(model: object) -> bool:
    """By its first bytes, so that a damaged one is still known for what it is."""
    if not isinstance(model, str | Path) or not Path(model).is_file():
        return False
    with Path(model).open("rb") as file:
        return file.read(_NAME_STARTS_AT + len(_HEADER))[_NAME_STARTS_AT:] == _HEADER.encode()


def refuse_overwrite(path: Path) -> None:
    if path.is_dir() or (path.exists() and path.stat().st_size and not is_one(path)):
        raise OnnxLossError(f"{path} exists and is no saved base, so it was left alone. Choose another --save-base.")


def save(path: Path, run: BaseRun, options: ProtocolOptions, description: Description, base: Model) -> None:
    from onnxloss.graph import onnx_io
    from onnxloss.graph.lowering import split

    with staging.staged_file(path) as staged, tempfile.TemporaryDirectory(dir=cache.scratch()) as scratch:
        base.engine.runner.ensure_same_model()
        head = split.head_alone(onnx_io.load_core(base.folder), base.manifest, CPU.lowering, Reduction.LOG_PROBS)
        onnx_io.save(head, Path(scratch, _HEAD_FILE), single_file=False)
        of_folder = (base.folder / MANIFEST_FILE, *identity.settings_files(base.folder))
        files = {file.relative_to(base.folder).as_posix(): file for file in of_folder}
        files |= {file.name: file for file in Path(scratch).iterdir()}
        header = _Header(
            FORMAT_VERSION,
            description,
            base.notices,
            given(options),
            run.method.has_sources,
            run.summary,
            base.engine.runner.signature.shares_head_weight,
            list(files),
        )
        with zipfile.ZipFile(staged, "w", strict_timestamps=False) as archive:
            archive.writestr(_HEADER, json.dumps(dataclasses.asdict(header), indent=2, default=int))
            for name, file in files.items():
                archive.write(file, f"{_MODEL}/{name}")
            for name in run.members:
                archive.writestr(name, run.read(name))


@contextlib.contextmanager
def opened(path: Path, threads: int | None) -> Iterator[SavedBase]:
    """Its head runs on the CPU, whatever the other models run on."""
    with _damage_refused(path):
        archive = zipfile.ZipFile(path)
    with archive, tempfile.TemporaryDirectory(dir=cache.scratch(), ignore_cleanup_errors=True) as scratch:
        with _damage_refused(path):
            header = _read_header(path, archive)
            if (member := archive.testzip()) is not None:
                raise ValueError(f"the checksum of {member} is wrong")
        try:
            with _damage_refused(path, but_for=OSError):
                archive.extractall(scratch, [f"{_MODEL}/{name}" for name in header.model_files])
        except OSError as error:
            raise staging.cannot_write(Path(scratch), error) from error
        folder = Path(scratch, _MODEL)
        manifest = read_manifest(folder)
        task = tasks.named(manifest.model.task)
        method = task.fit(Method.of(ProtocolOptions(**header.options), header.has_sources))

        def read(member: str) -> bytes:
            with _damage_refused(path):
                return archive.read(member)

        @functools.cache
        def open_head() -> Head:
            from onnxloss.graph import onnx_io

            graph, keeps = lowered.serialise(onnx_io.load(folder / _HEAD_FILE), folder), header.keeps_float_products
            session = Session(
                graph, RunOptions(threads=threads), is_head=True, takes_turns=True, keeps_float_products=keeps
            )
            return Head(session, min(CPU.logits_slice, CPU.most_logits() // manifest.model.vocab_size))

        run = BaseRun(read, header.summary, method, manifest, task.open_tokenizer(folder, manifest), open_head)
        yield SavedBase(path, header.description, header.notices, run, folder)
        open_head.cache_clear()  # Windows cannot remove a file that is mapped


def _read_header(path: Path, archive: zipfile.ZipFile) -> _Header:
    document = json.loads(archive.read(_HEADER))
    if document["format_version"] > FORMAT_VERSION:
        raise OnnxLossError(
            f"{path} has format version {document['format_version']}, and this onnxloss reads up to {FORMAT_VERSION}. "
            "Upgrade onnxloss."
        )
    return msgspec.convert(document, _Header)


@contextlib.contextmanager
def _damage_refused(path: Path, but_for: type[Exception] = OnnxLossError) -> Iterator[None]:
    try:
        yield
    except (OnnxLossError, but_for):
        raise
    except Exception as error:  # zipfile raises many kinds, by which byte was hit
        raise OnnxLossError(
            f"{path} is damaged ({first_line(error)}). Copy it again, or save the base again."
        ) from error
