"""Tell our folders, other people's ONNX files and transformers checkpoints apart."""

from pathlib import Path

from onnxloss.errors import OnnxLossError
from onnxloss.store import manifest

_PREFERRED = ("model.onnx", "decoder_model.onnx", "decoder_model_merged.onnx")
_CHECKPOINTS = (".safetensors", ".bin")
_MODEL_SUFFIXES = (*_CHECKPOINTS, ".onnx", ".data", ".onnx_data", ".model", ".py")
_SETTINGS = ("config", "tokenizer", "vocab", "merges", "special_tokens", "added_tokens", "genai_config")


def our_folder(path: Path) -> Path | None:
    folder = path.parent if path.name == manifest.MODEL and path.is_file() else path
    return folder if (folder / manifest.MANIFEST).exists() or (folder / manifest.CORE).exists() else None


def onnx_file(path: Path) -> Path | None:
    """The ONNX file that `path` names or holds. A folder with a checkpoint too stands for the checkpoint."""
    if path.is_file():
        return path if path.suffix.lower() == ".onnx" else None
    if not path.is_dir() or any(entry.suffix in _CHECKPOINTS for entry in path.iterdir()):
        return None
    found = sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))
    # optimum writes one model as several decoder files. Any other pair may be two precisions.
    if len(found) > 1 and all(file.name.startswith("decoder_") and "quant" not in file.name for file in found):
        found = [file for name in _PREFERRED for file in found if file.name == name][:1] or found
    if len(found) > 1:
        raise OnnxLossError(f"{path} holds {', '.join(file.name for file in found)}. Name the file that you mean.")
    return found[0] if found else None


def homes(file: Path) -> list[Path]:
    """Where an ONNX file's tokenizer and config may be. transformers.js keeps them one folder up."""
    folder = file.absolute().parent
    return [folder, folder.parent] if folder.name == "onnx" else [folder]


def model_files(folder: Path) -> list[Path]:
    """The files that a model is made of, as against results saved beside it."""
    return [
        entry
        for entry in folder.iterdir()
        if entry.is_file() and (entry.suffix in _MODEL_SUFFIXES or entry.name.startswith(_SETTINGS))
    ]
