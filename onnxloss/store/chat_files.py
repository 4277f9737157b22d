"""Where a folder keeps its chat templates, as transformers saves them."""

from pathlib import Path

from onnxloss.errors import OnnxLossError
from onnxloss.store import model_config
from onnxloss.store.manifest import TOKENIZER_CONFIG_FILE

TEMPLATE_FILE = "chat_template.jinja"
DEFAULT = "default"
_FOLDER_OF_OTHERS = "additional_chat_templates"


def read(folder: Path) -> dict[str, str]:
    """Each template by its name."""
    files = {file.stem: file for file in sorted(folder.glob(f"{_FOLDER_OF_OTHERS}/*.jinja"))}
    if (folder / TEMPLATE_FILE).is_file():
        files[DEFAULT] = folder / TEMPLATE_FILE
    if not files:  # older checkpoints keep them in the tokenizer's config
        stored = model_config.read_json(folder / TOKENIZER_CONFIG_FILE).get("chat_template") or []
        return {DEFAULT: stored} if isinstance(stored, str) else {entry["name"]: entry["template"] for entry in stored}
    try:
        return {name: file.read_text(encoding="utf-8-sig") for name, file in files.items()}
    except UnicodeError:
        raise OnnxLossError(f"A chat template in {folder} is not UTF-8. Save it as UTF-8.") from None
