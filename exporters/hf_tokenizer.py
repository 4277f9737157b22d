"""The tokenizer that goes with a model, as transformers builds it. This needs no torch."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.exporters import load_warnings
from onnxloss.exporters.origin import Origin
from onnxloss.notices import warn
from onnxloss.scoring.tokenizer import switch_off_training_settings
from onnxloss.store import cache, hub, layouts, tokenizer_files
from onnxloss.store.checkpoints import Location
from onnxloss.store.manifest import TOKENIZER_FILE

_ORDINARY_TEXT = "The ferry left at 6, and Zoë didn't mind. It costs $14.50 a day!\nIs it ready? Not yet."
# Given only configs, transformers makes up a tokenizer. It has at most this many tokens besides the special ones.
_MADE_UP_TOKENS = 2


@dataclass(frozen=True)
class Found:
    tokenizer: Any  # transformers', or None
    problem: str | None = None  # why a folder cannot hold it, with the fix; None also if there is simply none

    @property
    def can_be_saved(self) -> bool:
        return self.tokenizer is not None and self.problem is None


def load(origin: Origin, chosen: Any = None) -> Found:
    """`chosen` is a tokenizer, or the name or path of one. Without it, the model's own. The result is our own copy."""
    found = _find(origin, chosen)
    if found.tokenizer is None:
        return found
    backend = getattr(found.tokenizer, "backend_tokenizer", None)
    if backend is None:
        return Found(
            found.tokenizer,
            f"{type(found.tokenizer).__name__} is written in Python, and has no {TOKENIZER_FILE} form. Tokenise with "
            "transformers, and pass the ids to `.loss`.",
        )
    switch_off_training_settings(backend)
    return found


def save(tokenizer: Any, folder: Path) -> None:
    tokenizer.init_kwargs["split_special_tokens"] = tokenizer.split_special_tokens  # it may have been set since
    tokenizer.save_pretrained(folder)


def special_ids(tokenizer: Any) -> dict[str, Any]:
    return {name: getattr(tokenizer, name, None) for name in ("bos_token_id", "eos_token_id")}


def digest(tokenizer: Any) -> str:
    """Of all that decides its ids."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:  # no folder can hold it, so only its special ids have any effect
        return cache.digest(type(tokenizer).__name__, special_ids(tokenizer))
    return cache.digest(backend.to_str(), special_ids(tokenizer), tokenizer.split_special_tokens)


def _find(origin: Origin, chosen: Any) -> Found:
    if isinstance(chosen, tokenizers.Tokenizer):
        splits = chosen.encode_special_tokens
        return Found(transformers.PreTrainedTokenizerFast(tokenizer_object=chosen, split_special_tokens=splits))
    if isinstance(chosen, transformers.PreTrainedTokenizerBase):
        return Found(copy.deepcopy(chosen))
    if not isinstance(chosen, str | Path | None):
        raise OnnxLossError(
            f"Expected a tokenizer, or the name or path of one, and got {type(chosen).__name__}. "
            "Of a processor, pass its `.tokenizer`."
        )
    location = _own_location(origin) if chosen is None else Location(str(chosen))
    if location is None:
        return Found(None)
    try:
        tokenizer = _from_files(location, origin.trust_remote_code)
    except Exception as error:  # each tokenizer class raises its own
        problem = f"The tokenizer of {location} does not load: {_reason(error)}"
        if chosen is not None:
            raise OnnxLossError(problem) from error
        return Found(None, problem)
    if tokenizer is None and chosen is not None:
        raise OnnxLossError(f"{location} holds no tokenizer files. Give a Hub name, a folder or a {TOKENIZER_FILE}.")
    return Found(tokenizer)


def _own_location(origin: Origin) -> Location | None:
    if origin.is_live:
        return None if origin.name is None else Location(origin.name)
    return origin.checkpoint.tokenizer_location()


def _from_files(location: Location, trust_remote_code: bool) -> Any:
    """None if there is none. A tokenizer.json stands for its folder, so that the configs beside it count."""
    path = location.folder
    if path.is_file():
        if path.name != TOKENIZER_FILE:
            return _as_stored(tokenizer_files.read(path))
        location = Location(str(path.parent))
    elif path.is_dir() and not layouts.tokenizer_files(path):
        return None
    try:
        with load_warnings.relayed(f"the tokenizer of {location}"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                location.name,
                revision=location.revision,
                subfolder=location.subfolder or "",
                trust_remote_code=trust_remote_code,
                local_files_only=hub.out_of_reach(location.name),
            )
    except Exception as error:
        file = location.already_here(TOKENIZER_FILE)
        if file is None:
            raise
        stored = tokenizer_files.read(file)
        if stored.rebuilt_by is not None:
            warn(f"{stored.rebuilt_by} does not load, so {file} is used as it is. The reason: {_reason(error)}")
        return _as_stored(stored)
    file = location.already_here(TOKENIZER_FILE)
    if file is None and len(tokenizer) - len(tokenizer.all_special_ids) <= _MADE_UP_TOKENS:
        return None
    _warn_if_rebuilt_otherwise(tokenizer, file)
    return tokenizer


def _as_stored(stored: tokenizer_files.StoredTokenizer) -> Any:
    return transformers.PreTrainedTokenizerFast(tokenizer_object=stored.backend, **stored.settings)


def _warn_if_rebuilt_otherwise(tokenizer: Any, file: Path | None) -> None:
    """Most classes keep only the vocabulary of tokenizer.json, and bring their own rules for splitting text."""
    if file is None or not hasattr(tokenizer, "backend_tokenizer"):
        return
    stored = tokenizer_files.read(file).backend
    for backend in (stored, tokenizer.backend_tokenizer):
        switch_off_training_settings(backend)
    if stored.encode(_ORDINARY_TEXT).ids != tokenizer(_ORDINARY_TEXT)["input_ids"]:
        warn(
            f"transformers' {type(tokenizer).__name__} splits ordinary text otherwise than {file} says, and is "
            "followed here. To use that file as it is, copy it under another name and pass it as --tokenizer."
        )


def _reason(error: Exception) -> str:
    message = " ".join(str(error).split())
    if "trust_remote_code" in message:
        return "it needs code from its own repository. Read that code, then pass --trust-remote-code."
    for library in ("sentencepiece", "tiktoken"):
        if isinstance(error, ImportError | ValueError) and f"`{library}` is required" in message:
            return f"it needs {library}. Run: pip install {library}"
    return f"{first_line(error).rstrip('.')}. Pass --tokenizer with one that does."
