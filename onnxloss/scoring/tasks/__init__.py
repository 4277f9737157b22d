"""For each task, how text and tensors become requests, and which options it refuses. engine.py picks its batches."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError
from onnxloss.scoring import tensors
from onnxloss.scoring.chat.conversations import Conversation
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.perplexity.windowed_corpus import PerplexityOptions
from onnxloss.scoring.rows import texts
from onnxloss.scoring.rows.texts import ContextAndText, PreparedText, ScoreOptions
from onnxloss.scoring.tasks.masked import pseudo_likelihood
from onnxloss.scoring.tasks.masked import tensors as masked_tensors
from onnxloss.scoring.tasks.seq2seq import pairs
from onnxloss.scoring.tasks.seq2seq import tensors as seq2seq_tensors
from onnxloss.scoring.tasks.seq2seq.pieces import PieceTokenizer
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store import manifest as stored
from onnxloss.store.manifest import CAUSAL, MASKED, SEQ2SEQ, Manifest, ModelFacts, not_for_task

_CHAT = "A conversation (--chat)"
_ONLY_CAUSAL = (_CHAT, "--bos", "--no-bos", "--word-boundary", "--wikitext", "--protocol")


@dataclass(frozen=True)
class _Rules:
    tensors_type: type[tensors.Tensors]
    read_tensors: Callable[[Mapping[str, Any], ModelFacts], tensors.Tensors]
    prepare: Callable[[Tokenizer, Sequence[ContextAndText], ScoreOptions], list[PreparedText]]
    protocol: Callable[[PerplexityOptions], protocols.Protocol]
    refused_flags: tuple[str, ...]


BY_TASK = {
    CAUSAL: _Rules(tensors.Tensors, tensors.read, texts.prepare, lambda options: options.protocol, ("--masking",)),
    MASKED: _Rules(
        masked_tensors.MaskedTensors,
        masked_tensors.read,
        pseudo_likelihood.prepare,
        lambda options: pseudo_likelihood.protocol(options.masking),
        _ONLY_CAUSAL,
    ),
    SEQ2SEQ: _Rules(
        seq2seq_tensors.Seq2SeqTensors,
        seq2seq_tensors.read,
        pairs.prepare,
        lambda _: pairs.PROTOCOL,
        (*_ONLY_CAUSAL, "--masking", "--stride"),
    ),
}


def open_tokenizer(folder: Path, manifest: Manifest) -> Tokenizer:
    """The one for the text that is scored. A file that the manifest lists must be there."""

    def has(name: str) -> bool:
        return manifest.model.task == SEQ2SEQ and (name in manifest.files or (folder / name).exists())

    def read(name: str) -> Tokenizer:
        pieces = stored.SENTENCEPIECE_FILES[name]
        if has(pieces):
            return PieceTokenizer(folder / name, manifest.model, folder / pieces)
        return Tokenizer(folder / name, manifest.model)

    if not has(stored.TARGET_TOKENIZER_FILE):
        return read(stored.TOKENIZER_FILE)
    tokenizer = read(stored.TARGET_TOKENIZER_FILE)
    tokenizer.for_sources = read(stored.TOKENIZER_FILE)
    return tokenizer


def prepare(tokenizer: Tokenizer, items: Sequence[ContextAndText], options: ScoreOptions) -> list[PreparedText]:
    has_chat = any(isinstance(text, Conversation) for _, text in items)
    refuse_for_score(tokenizer.facts.task, options, has_chat, all(context is not None for context, _ in items))
    return BY_TASK[tokenizer.facts.task].prepare(tokenizer, items, options)


def prepare_choices(
    tokenizer: Tokenizer, choice_lists: Sequence[Sequence[ContextAndText]], options: ScoreOptions
) -> list[PreparedText]:
    """One list after another. The texts of a list compete, and share their context if they have one."""
    remaining = iter(prepare(tokenizer, [item for items in choice_lists for item in items], options))
    prepared = []
    for items in choice_lists:
        choices, (context, first) = [next(remaining) for _ in items], items[0]
        if isinstance(first, Conversation) and first.prompt_length:
            choices = texts.replies_cut_alike(tokenizer, choices, options)
        prepared += choices if context is None else texts.cut_alike(choices)
    return prepared


def refuse_for_score(task: str, options: ScoreOptions, chat: bool, has_contexts: bool) -> None:
    flags = {"--bos": options.bos, "--word-boundary": options.word_boundary, "--stride": options.stride}
    _refuse(task, {_CHAT: chat, "--masking": options.masking, **flags}, has_contexts)


def fit(options: PerplexityOptions, task: str) -> PerplexityOptions:
    """`options` with the task's own protocol. The user's default, `sliding`, stands for that one."""
    flags = {
        _CHAT: options.protocol.turns,
        "--protocol": options.protocol.name != protocols.SLIDING.name,
        "--bos": options.bos,
        "--no-bos": options.bos is False,
        "--wikitext": options.wikitext,
        "--masking": options.masking,
        "--stride": options.stride,
    }
    _refuse(task, flags, options.has_sources)
    if options.has_sources and task != SEQ2SEQ:
        raise not_for_task("A perplexity with --context-field", task, "Use `score`, which sums each row's loss")
    return dataclasses.replace(options, protocol=BY_TASK[task].protocol(options))


def _refuse(task: str, flags: Mapping[str, object], has_contexts: bool) -> None:
    for flag in BY_TASK[task].refused_flags:
        if flags.get(flag):
            raise not_for_task(flag, task)
    if task == SEQ2SEQ and not has_contexts:
        raise OnnxLossError(
            "An encoder-decoder model scores a target given its source. Give rows that hold both, and name the "
            "source's field with --context-field. In Python, pass contexts=sources."
        )
