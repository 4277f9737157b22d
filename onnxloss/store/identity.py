"""What tells one exported model from another, and whether a folder still holds the one that was loaded from it."""

import json
from pathlib import Path

from onnxloss.options.group import given
from onnxloss.store import cache
from onnxloss.store.manifest import (
    CONFIG_FILE,
    CORE_FILE,
    MANIFEST_FILE,
    MODEL_FILE,
    SEQ2SEQ_TOKENIZER_FILES,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    Manifest,
)

# With the manifest, these patterns cover every file of a folder that scoring reads.
_GRAPHS = (MODEL_FILE, WEIGHTS_FILE, CORE_FILE)
_SETTINGS = (
    CONFIG_FILE,
    TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE,
    *SEQ2SEQ_TOKENIZER_FILES,
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)


def of_contents(folder: Path) -> dict[str, str]:
    """The digest of each file that scoring reads, by its name. The manifest is not among them."""
    return _digests(folder, *_GRAPHS, *_SETTINGS)


def settings_files(folder: Path) -> list[Path]:
    """Its tokenizer's, its chat templates and its config."""
    return _files(folder, *_SETTINGS)


def of_model(folder: Path, manifest: Manifest) -> str:
    """The same for a copy of the folder, and for a second export of one source. The source stands for the weights."""
    parts = map(given, (manifest.source, manifest.options, manifest.model, manifest.capabilities))
    return cache.digest(json.dumps([*parts, _digests(folder, *_SETTINGS)], sort_keys=True))


def of_files(folder: Path) -> str:
    """Changes whenever one of the files is written, and reads none."""
    return cache.stamp(_files(folder, MANIFEST_FILE, *_GRAPHS, *_SETTINGS))


def _digests(folder: Path, *patterns: str) -> dict[str, str]:
    return {file.relative_to(folder).as_posix(): cache.file_digest(file) for file in _files(folder, *patterns)}


def _files(folder: Path, *patterns: str) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]
