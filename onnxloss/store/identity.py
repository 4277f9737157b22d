"""Two digests that tell whether a folder still holds the model that was loaded from it."""

from pathlib import Path

from onnxloss.store import cache, chat_files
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

_SETTINGS_FILES = (CONFIG_FILE, TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, *SEQ2SEQ_TOKENIZER_FILES)


def of_model(folder: Path, manifest: Manifest) -> str:
    """The same for a copy of the folder, and for a second export of one source. The source stands for the weights."""
    settings = [cache.file_digest(folder / name) for name in _SETTINGS_FILES if (folder / name).exists()]
    return cache.digest(manifest.source, manifest.options, manifest.model, manifest.capabilities, settings)


def of_files(folder: Path) -> str:
    """Changes whenever one of the files is written, and reads none."""
    names = (MANIFEST_FILE, MODEL_FILE, WEIGHTS_FILE, CORE_FILE, chat_files.TEMPLATE_FILE, *_SETTINGS_FILES)
    files = (folder / name for name in names)
    return cache.stamp(file for file in files if file.exists())
