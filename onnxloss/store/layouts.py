"""Tell our folders, other people's ONNX files and transformers checkpoints apart."""

from pathlib import Path

from onnxloss.errors import OnnxLossError
from onnxloss.store.manifest import CORE_FILE, MANIFEST_FILE, MODEL_FILE

_OPTIMUM_DECODERS = ("decoder_model.onnx", "decoder_model_merged.onnx")  # those that take a whole text, best first
_CHECKPOINT_SUFFIXES = (".safetensors", ".bin")
_MODEL_SUFFIXES = (*_CHECKPOINT_SUFFIXES, ".onnx", ".data", ".onnx_data", ".py")
_SETTINGS_PREFIXES = ("config", "genai_config", "adapter_config")
_TOKENIZER_PREFIXES = ("tokenizer", "vocab", "merges", "special_tokens", "added_tokens", "tekken")
_TOKENIZER_SUFFIXES = (".model", ".tiktoken")


def our_folder(path: Path) -> Path | None:
    """The exported folder that `path` is, or whose model.onnx it is."""
    folder = path.parent if path.name == MODEL_FILE and path.is_file() else path
    if (folder / MANIFEST_FILE).exists() or (folder / CORE_FILE).exists():
        return folder
    return None


def onnx_file(path: Path) -> Path | None:
    """The ONNX file that `path` names or holds. A folder with a checkpoint too stands for the checkpoint."""
    if path.is_file():
        return path if path.suffix.lower() == ".onnx" else None
    if not path.is_dir() or any(entry.suffix in _CHECKPOINT_SUFFIXES for entry in path.iterdir()):
        return None
    files = sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))
    if len(files) <= 1:
        return files[0] if files else None
    # optimum writes one model as several decoder files. Any other pair may be two precisions.
    by_name = {file.name: file for file in files}
    if all(name.startswith("decoder_") and "quant" not in name for name in by_name):
        for name in _OPTIMUM_DECODERS:
            if name in by_name:
                return by_name[name]
    raise OnnxLossError(f"{path} holds {', '.join(by_name)}. Name the file that you mean.")


def folders_beside(file: Path) -> list[Path]:
    """Where an ONNX file's tokenizer and config may be. transformers.js keeps them one folder up."""
    folder = file.absolute().parent
    return [folder, folder.parent] if folder.name == "onnx" else [folder]


def model_files(folder: Path) -> list[Path]:
    """The files that a model is made of, as against results saved beside it."""
    return _files(folder, _SETTINGS_PREFIXES + _TOKENIZER_PREFIXES, _MODEL_SUFFIXES + _TOKENIZER_SUFFIXES)


def tokenizer_files(folder: Path) -> list[Path]:
    return _files(folder, _TOKENIZER_PREFIXES, _TOKENIZER_SUFFIXES)


def _files(folder: Path, prefixes: tuple[str, ...], suffixes: tuple[str, ...]) -> list[Path]:
    files = (entry for entry in folder.iterdir() if entry.is_file())
    return [file for file in files if file.name.startswith(prefixes) or file.suffix in suffixes]
