"""The tokenizer that goes with a model, as transformers builds it."""

import copy
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from onnxloss.errors import OnnxLossError, first_line, warn
from onnxloss.exporters.loading import Origin
from onnxloss.store import hub

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")


def load(origin: Origin, chosen: Any = None) -> Any:
    """`chosen` is a tokenizer, or the name or path of one. Without it, the model's own, or None."""
    if isinstance(chosen, tokenizers.Tokenizer):
        return transformers.PreTrainedTokenizerFast(tokenizer_object=chosen)
    if chosen is not None and not isinstance(chosen, str | Path):
        return copy.deepcopy(chosen)
    name = str(chosen) if chosen is not None else origin.name
    if name is None:
        return None
    try:
        if Path(name).is_file():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        # Given a folder with only a config, transformers makes up an empty tokenizer.
        if Path(name).is_dir() and not any((Path(name) / file).exists() for file in _FILES):
            if chosen is None:
                return None
            raise FileNotFoundError("it holds no tokenizer files")
        return transformers.AutoTokenizer.from_pretrained(
            name,
            revision=None if chosen else origin.revision,
            trust_remote_code=origin.trust_remote_code,
            local_files_only=hub.out_of_reach(name),
        )
    except Exception as error:  # each tokenizer class raises its own
        if chosen is not None:
            raise OnnxLossError(f"Cannot load the tokenizer {name}: {first_line(error)}") from error
        warn(f"The tokenizer of {name} did not load ({first_line(error)}). To score text, pass --tokenizer.")
        return None


def save(tokenizer: Any, folder: Path) -> None:
    """Without the truncation and padding that training may have left switched on."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        warn(f"{type(tokenizer).__name__} has no tokenizer.json form, so the folder scores ids but not text.")
        return
    backend.no_truncation()
    backend.no_padding()
    tokenizer.save_pretrained(folder)
