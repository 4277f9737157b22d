"""An encoder-decoder model's tokenizer: its languages, and its two forms, one for sources and one for targets."""

import copy
from pathlib import Path
from typing import Any

import tokenizers

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load.hf_tokenizer import Found
from onnxloss.notices import refuse_unless_allowed
from onnxloss.store.manifest import SENTENCEPIECE_FILES, TARGET_TOKENIZER_FILE, TOKENIZER_FILE

_CUT_BY_SENTENCEPIECE = ("MarianTokenizer", "M2M100Tokenizer")  # scoring/tasks/seq2seq/pieces.py runs these
_PROBE_ID = -1


def prepare(found: Found, source_language: str | None, target_language: str | None) -> tuple[Found, dict[str, Any]]:
    """Set the languages that the user named. The result says why, if the tokenizer cannot serve."""
    tokenizer, chosen = found.tokenizer, {"src_lang": source_language, "tgt_lang": target_language}
    if type(tokenizer).__name__ in _CUT_BY_SENTENCEPIECE and not getattr(tokenizer, "separate_vocabs", False):
        found = Found(tokenizer)
    if not _marks_languages(tokenizer):
        if any(chosen.values()):
            raise OnnxLossError("This tokenizer marks no text with a language. Leave out --src-lang and --tgt-lang.")
        return found, {}
    for name, language in chosen.items():
        if language is not None:
            _refuse_unknown_language(tokenizer, language)
            setattr(tokenizer, name, language)
            tokenizer.init_kwargs[name] = language
    facts = {"source_language": tokenizer.src_lang, "target_language": tokenizer.tgt_lang}
    if tokenizer.tgt_lang is None:
        problem = "Its tokenizer marks each text with its language. Export with --src-lang and --tgt-lang."
        return Found(tokenizer, problem), facts
    if not all(chosen.values()):
        refuse_unless_allowed(
            "guessed-language",
            f"Sources are marked as {tokenizer.src_lang} and targets as {tokenizer.tgt_lang}, as the tokenizer was "
            "last set, whichever languages your texts are in.",
            "Name both with `onnxloss export --src-lang ... --tgt-lang ...`, and use that folder.",
        )
    return found, facts


def save_forms(tokenizer: Any, folder: Path) -> None:
    """After `hf_tokenizer.save`. The form for targets is written only where it differs."""
    for_targets = copy.deepcopy(tokenizer)
    if hasattr(for_targets, "_switch_to_target_mode"):  # as `text_target=` does
        for_targets._switch_to_target_mode()
    if type(tokenizer).__name__ in _CUT_BY_SENTENCEPIECE:
        for name, form in ((TOKENIZER_FILE, tokenizer), (TARGET_TOKENIZER_FILE, for_targets)):
            cutter = form.current_spm if hasattr(form, "current_spm") else form.sp_model
            (folder / SENTENCEPIECE_FILES[name]).write_bytes(cutter.serialized_model_proto())
            _vocabulary_alone(form).save(str(folder / name))
    elif for_targets.backend_tokenizer.to_str() != tokenizer.backend_tokenizer.to_str():
        for_targets.backend_tokenizer.save(str(folder / TARGET_TOKENIZER_FILE))


def _marks_languages(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "set_tgt_lang_special_tokens")


def _refuse_unknown_language(tokenizer: Any, language: str) -> None:
    """transformers would mark the text with the unknown token."""
    known = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab()
    if language not in known:
        examples = ", ".join([code for code in known if not code.startswith("<")][:5])
        raise OnnxLossError(f"This tokenizer has no language {language!r}. Its codes are such as {examples}.")


def _vocabulary_alone(tokenizer: Any) -> tokenizers.Tokenizer:
    """All of a tokenizer but the cutting of a text into pieces."""
    vocabulary = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})
    names = {token_id: name for name, token_id in vocabulary.items()}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, str(tokenizer.unk_token)))
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.add_special_tokens(list(tokenizer.added_tokens_encoder))
    around = tokenizer.build_inputs_with_special_tokens([_PROBE_ID])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        ["$A" if token_id == _PROBE_ID else names[token_id] for token_id in around],
        special_tokens=[(names[token_id], token_id) for token_id in around if token_id != _PROBE_ID],
    )
    return backend
