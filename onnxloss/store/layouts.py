"""Tell our folders, other people's ONNX files and transformers checkpoints apart."""

import fnmatch
from pathlib import Path

from onnxloss.errors import OnnxLossError
from onnxloss.store.manifest import CORE_FILE, MANIFEST_FILE, MODEL_FILE
from onnxloss.store.model_config import QUANTISATION_FILES

_OPTIMUM_DECODERS = ("decoder_model.onnx", "decoder_model_merged.onnx")  # those that take a whole text, best first
_CHECKPOINT_SUFFIXES = (".safetensors", ".bin")
_MODEL_SUFFIXES = (*_CHECKPOINT_SUFFIXES, ".onnx", ".data", ".onnx_data", ".py", ".index.json", ".jinja")
_SETTINGS_PREFIXES = (
    "config",
    "generation_config",
    "genai_config",
    "adapter_config",
    *QUANTISATION_FILES,
    "modules.json",
)
_TOKENIZER_PREFIXES = ("tokenizer", "vocab", "merges", "special_tokens", "added_tokens", "tekken")
_TOKENIZER_SUFFIXES = (".model", ".tiktoken", ".spm")
_FURTHER_TEMPLATES = "additional_chat_templates/*.jinja"
_QUANTISED_OPERATORS = (b"DequantizeLinear", b"DynamicQuantize", b"MatMulNBits", b"MatMulBnb4", b"GatherBlockQuantized")
_BYTES_OF_NODES = 2**24


def our_folder(path: Path) -> Path | None:
    """The exported folder that `path` is, or whose model.onnx it is."""
    folder = path.parent if path.name == MODEL_FILE and path.is_file() else path
    is_ours = (folder / MANIFEST_FILE).exists() or (folder / CORE_FILE).exists()
    return folder if is_ours and not _is_quantised_in_place(folder) else None


def onnx_file(path: Path) -> Path | None:
    """The ONNX file that `path` names or holds. A folder with a checkpoint too stands for the checkpoint."""
    if path.is_file():
        return path if path.suffix.lower() == ".onnx" else None
    if _is_quantised_in_place(path):
        return path / MODEL_FILE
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


def files_in(folder: Path) -> list[Path]:
    """Those directly inside it, and its further chat templates."""
    return [file for file in (*folder.glob("*"), *folder.glob(_FURTHER_TEMPLATES)) if file.is_file()]


def model_files(folder: Path) -> list[Path]:
    """The files that a model is made of, as against results saved beside it."""

    def is_part(name: str) -> bool:
        return name.startswith(_SETTINGS_PREFIXES) or name.endswith(_MODEL_SUFFIXES) or is_tokenizer_file(name)

    return [file for file in files_in(folder) if is_part(file.name)]


def tokenizer_files(folder: Path) -> list[Path]:
    return [file for file in folder.glob("*") if is_tokenizer_file(file.name) and file.is_file()]


def is_tokenizer_file(name: str) -> bool:
    return name.startswith(_TOKENIZER_PREFIXES) or name.endswith(_TOKENIZER_SUFFIXES)


def is_chat_template(name: str) -> bool:
    """`name` is a path from the model's folder."""
    return name == "chat_template.jinja" or fnmatch.fnmatch(name, _FURTHER_TEMPLATES)


def _is_quantised_in_place(folder: Path) -> bool:
    """Whether a quantiser has replaced the model.onnx of our folder, which leaves the core out of date.

    This runs at each load, and importing ONNX would take longer than the rest. So it looks for operators' names in the
    files' bytes. A graph's nodes are stored before its weights.
    """

    def is_quantised(name: str) -> bool:
        with (folder / name).open("rb") as file:
            nodes = file.read(_BYTES_OF_NODES)
        return any(operator in nodes for operator in _QUANTISED_OPERATORS)

    try:
        return not is_quantised(CORE_FILE) and is_quantised(MODEL_FILE)
    except OSError:  # it is not our folder, or loading it will say what is wrong
        return False
