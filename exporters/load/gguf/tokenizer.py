"""The tokenizer and the chat templates inside a GGUF file. It splits text as llama.cpp does."""

import re
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load.gguf import splitting
from onnxloss.exporters.load.gguf.file import GgufFile

_SPACE = "▁"  # as SentencePiece writes one
_FILLER = re.compile(r"\[PAD\d+\]")  # stands for an id that the model has and its tokenizer lacks
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}  # where the file does not say
_FOLLOWED = ("model", "pre", "tokens", "scores", "token_type", "merges", "add_space_prefix", "token_type_count")
_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"


def of(file: GgufFile) -> Any:
    keys = {name.removeprefix(_PREFIX): value for name, value in file.metadata.items() if name.startswith(_PREFIX)}
    if keys.get("model") not in ("gpt2", "llama") or "tokens" not in keys:
        raise _cannot_build(file, f"its tokenizer.ggml.model is {keys.get('model')}, and not gpt2 or llama")
    for name, value in keys.items():
        is_followed = name in (*_FOLLOWED, "add_bos_token", "add_eos_token") or name.endswith(
            ("_token_id", "_token_ids")
        )
        if value and not is_followed:
            raise _cannot_build(file, f"its {_PREFIX}{name} is not followed")
    keys.setdefault("token_type", [TokenType.NORMAL] * len(keys["tokens"]))
    if keys["model"] == "llama":
        keys = _SENTENCEPIECE_IDS | {"add_bos_token": True, "add_space_prefix": True} | keys
    try:
        backend = (_sentencepiece if keys["model"] == "llama" else _byte_level)(file, keys)
        ids = {role: keys.get(f"{name}_token_id", -1) for role, name in _ROLES.items()}
        roles = {role: token for role, own in ids.items() if 0 <= own < 2**31 and (token := backend.id_to_token(own))}
        _add_ends(
            backend,
            roles.get("bos_token") if keys.get("add_bos_token") else None,
            roles.get("eos_token") if keys.get("add_eos_token") else None,
        )
    except OnnxLossError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise _cannot_build(file, f"its vocabulary does not fit together ({error})") from error
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_templates(file), **roles)


def _cannot_build(file: GgufFile, reason: str) -> OnnxLossError:
    return file.cannot_read(reason, "Pass --tokenizer with the name or the folder of the model that it was made from.")


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    """Fillers at the end are left out."""
    count = next((index + 1 for index in reversed(range(len(tokens))) if not _FILLER.fullmatch(tokens[index])), 0)
    return {token: index for index, token in enumerate(tokens[:count])}


def _byte_level(file: GgufFile, keys: dict[str, Any]) -> Tokenizer:
    if keys.get("pre") not in splitting.BY_NAME:
        known = ", ".join(splitting.BY_NAME)
        raise _cannot_build(file, f"its pre-tokenizer is {keys.get('pre')}, and those that are known are {known}")
    own = splitting.BY_NAME[keys["pre"]]
    keys.setdefault("add_bos_token", own.adds_bos)
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    backend = Tokenizer(models.BPE(_vocabulary(keys["tokens"]), merges, ignore_merges=own.takes_whole_words))
    if own.composes:
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in own.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    _add_whole_tokens(backend, file, keys["tokens"], keys["token_type"])
    return backend


def _sentencepiece(file: GgufFile, keys: dict[str, Any]) -> Tokenizer:
    """Two neighbours merge if they make a token, and that with the highest score first."""
    stored, types, scores, has_prefix = keys["tokens"], keys["token_type"], keys["scores"], keys["add_space_prefix"]
    taken = set(stored)
    tokens = [
        token if (own := token.replace(" ", _SPACE)) in taken else own for token in stored
    ]  # as Gemma's spaces are
    vocabulary = _vocabulary(tokens)
    mergeable = [index for index in vocabulary.values() if types[index] in (TokenType.NORMAL, TokenType.USER_DEFINED)]
    if len({scores[index] for index in mergeable}) == 1:
        raise _cannot_build(file, "all its tokens have the same score, so the order of their merges is lost")
    merges = [
        (token[:cut], token[cut:])
        for token in (tokens[index] for index in sorted(mergeable, key=lambda index: -scores[index]))
        for cut in reversed(range(1, len(token)))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    unknown = tokens[keys["unknown_token_id"]]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * has_prefix + [normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * has_prefix)
    _add_whole_tokens(backend, file, tokens, types, spelt_with_marks=not has_prefix)
    return backend


def _add_whole_tokens(
    backend: Tokenizer, file: GgufFile, tokens: list[str], types: list[int], spelt_with_marks: bool = False
) -> None:
    """Those that are found in a text before it is cut. Phi-3's swallow the spaces after them."""
    is_phi_3 = re.search("phi-?3", file.metadata.get("general.name", "").lower()) is not None
    whole = [
        AddedToken(
            token,
            special=kind in _SPECIAL,
            normalized=spelt_with_marks and _SPACE in token and kind not in _SPECIAL,
            rstrip=is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(tokens, types, strict=True)
        if kind in (*_SPECIAL, TokenType.USER_DEFINED) and backend.token_to_id(token) is not None
    ]
    backend.add_tokens(whole)


def _add_ends(backend: Tokenizer, bos: str | None, eos: str | None) -> None:
    """They get names of our own, since the template would misread a token with a space or a colon."""
    ends = {"BOS": bos, "EOS": eos}
    special = [{"id": name, "ids": [backend.token_to_id(own)], "tokens": [own]} for name, own in ends.items() if own]
    if special:
        single = ["BOS"] * bool(bos) + ["$A"] + ["EOS"] * bool(eos)
        backend.post_processor = processors.TemplateProcessing(single=single, special_tokens=special)


def _templates(file: GgufFile) -> str | dict[str, str] | None:
    named = {
        key.removeprefix(f"{_TEMPLATE}."): text
        for key, text in file.metadata.items()
        if key.startswith(f"{_TEMPLATE}.")
    }
    default = file.metadata.get(_TEMPLATE)
    return named | ({"default": default} if default else {}) if named else default
