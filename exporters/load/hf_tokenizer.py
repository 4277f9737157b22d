"""The tokenizer that goes with a model, as transformers builds it. This needs no torch."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.exporters.load import load_warnings
from onnxloss.exporters.load.origin import Origin
from onnxloss.notices import refuse_unless_allowed
from onnxloss.scoring.text.tokenizer import switch_off_training_settings
from onnxloss.store import cache, hub, tokenizer_files
from onnxloss.store.gguf_location import GgufLocation, locate
from onnxloss.store.location import Location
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
    location = _own_location(origin) if chosen is None else locate(str(chosen))
    if location is None:
        return Found(None)
    try:
        found = _from_files(location, origin.trust_remote_code)
    except hub.NoRepositoryError as error:
        if chosen is not None or not origin.is_live:
            raise
        return Found(None, f"{tokenizer_files.DOES_NOT_LOAD} {error}")  # a live model's name need not lead anywhere
    except hub.HubError as error:
        if chosen is not None:
            raise
        raise hub.HubError(f"{error} Only its tokenizer is needed, which --tokenizer can replace.") from error
    if found.tokenizer is None and chosen is not None:
        none = f"{location} holds no tokenizer files. Give a Hub name, a folder or a {TOKENIZER_FILE}."
        raise OnnxLossError(found.problem or none)
    return found


def _own_location(origin: Origin) -> Location | None:
    if origin.is_live:
        return None if origin.name is None else Location(origin.name)
    return origin.checkpoint.tokenizer_location()


def _from_files(location: Location, trust_remote_code: bool) -> Found:
    """A tokenizer.json stands for its folder, so that the configs beside it count."""
    if isinstance(location, GgufLocation):
        from onnxloss.exporters.load.gguf import file as gguf_file
        from onnxloss.exporters.load.gguf import tokenizer as gguf_tokenizer

        return Found(gguf_tokenizer.of(gguf_file.read(location)))
    path = location.folder
    if path.is_file():
        if path.name != TOKENIZER_FILE:
            return Found(_as_stored(tokenizer_files.read(path)))
        location = Location(str(path.parent))
    if not location.has_tokenizer():
        return Found(None)
    tokenizer, reason = _build(location.with_tokenizer(trust_remote_code), location, trust_remote_code)
    if tokenizer is None and not location.is_local:
        tokenizer, reason = _build(location.with_vocabularies(), location, trust_remote_code)
    file = location.fetch(TOKENIZER_FILE)
    if file is None:
        if tokenizer is None:
            return Found(None, f"{tokenizer_files.DOES_NOT_LOAD} In {location}: {reason}")
        return Found(tokenizer if len(tokenizer) - len(tokenizer.all_special_ids) > _MADE_UP_TOKENS else None)

    stored = tokenizer_files.read(file)
    if tokenizer is not None:
        _refuse_if_rebuilt_otherwise(tokenizer, stored, file)
        return Found(tokenizer)
    if stored.rebuilt_by is not None:
        cause = f"{stored.rebuilt_by} does not load, and {file} alone may split text otherwise."
        refuse_unless_allowed("guessed-tokenizer", cause, f"The reason: {reason}")
    return Found(_as_stored(stored))


def _build(here: Location, location: Location, trust_remote_code: bool) -> tuple[Any, str | None]:
    """transformers' tokenizer from `here`, the local copy of `location`. Or else None, and the reason."""
    keywords = {"subfolder": here.subfolder or "", "trust_remote_code": trust_remote_code}
    with load_warnings.relayed(f"the tokenizer of {location}"):
        try:
            config = _config(here, keywords)
            config.name_or_path = location.name  # transformers corrects some repositories' tokenizers by their names
            return transformers.AutoTokenizer.from_pretrained(here.name, config=config, **keywords), None
        except Exception as error:  # each tokenizer class raises its own
            return None, _reason(error)


def _config(here: Location, keywords: dict[str, Any]) -> Any:
    """As AutoTokenizer reads it. There may be none, or one of a type that transformers does not know."""
    try:
        return transformers.AutoConfig.from_pretrained(here.name, **keywords)
    except (ValueError, OSError):
        return transformers.PreTrainedConfig.from_pretrained(here.name, subfolder=keywords["subfolder"])


def _as_stored(stored: tokenizer_files.StoredTokenizer) -> Any:
    return transformers.PreTrainedTokenizerFast(tokenizer_object=stored.backend, **stored.settings)


def _refuse_if_rebuilt_otherwise(tokenizer: Any, stored: tokenizer_files.StoredTokenizer, file: Path) -> None:
    """Most classes keep only the vocabulary of tokenizer.json, and bring their own rules for splitting text."""
    if stored.overridden or not hasattr(tokenizer, "backend_tokenizer"):  # a config may ask for other rules
        return
    backends = (stored.backend, tokenizer.backend_tokenizer)
    for backend in backends:
        switch_off_training_settings(backend)
    as_stored, rebuilt = (backend.encode(_ORDINARY_TEXT, add_special_tokens=False).ids for backend in backends)
    if as_stored != rebuilt:
        refuse_unless_allowed(
            "guessed-tokenizer",
            f"transformers' {type(tokenizer).__name__} splits ordinary text otherwise than {file} says, and the model "
            "may have been trained with either.",
            "To use that file as it is, copy it under another name in its folder, and pass that as --tokenizer.",
        )


def _reason(error: Exception) -> str:
    message = " ".join(str(error).split())
    if "trust_remote_code" in message:
        return "it needs code from its own repository. Read that code, then pass --trust-remote-code."
    for library in ("sentencepiece", "tiktoken"):
        if isinstance(error, ImportError | ValueError) and f"`{library}` is required" in message:
            return f"it needs {library}. Run: pip install {library}"
    return f"{first_line(error).rstrip('.')}. Pass --tokenizer with one that does."
