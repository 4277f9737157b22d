"""A causal model's requests for ids that are given as they are."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from onnxloss.errors import BadRowError, OnnxLossError
from onnxloss.notices import tell
from onnxloss.options.scoring import ScoreOptions, WindowOptions
from onnxloss.scoring import tensors
from onnxloss.scoring.perplexity import protocols, windows
from onnxloss.scoring.rows.prepared import PreparedText
from onnxloss.scoring.tasks.task import OpenTokenizer, TensorsAndRequests
from onnxloss.scoring.text import row_notices
from onnxloss.scoring.text.token_ids import TokenIds
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.unread import Unread
from onnxloss.store.manifest import Manifest


def refuse_bad_row(row: TokenIds, tokenizer: Tokenizer, options: WindowOptions) -> None:
    row.check(tokenizer.facts)
    wants_ifd = isinstance(options, ScoreOptions) and "ifd" in options.measures
    if wants_ifd and row.is_target.any() and not row.opens_with_a_prompt:
        raise BadRowError(
            "ifd needs a prompt. Give its tokens the label -100, or name their field with --context-field"
        )


def prepare(tokenizer: Tokenizer, row: TokenIds, index: int, options: ScoreOptions) -> PreparedText:
    try:
        refuse_bad_row(row, tokenizer, options)
    except BadRowError as error:
        raise OnnxLossError(f"At index {index}, {error}.") from None
    windowing = protocols.OF_IDS.windowing(tokenizer.facts.context_length, options.window, options.stride)
    requests = row.requests(windowing, tokenizer.added_bos_id)
    text, tokens = row.spelt(tokenizer, with_text=_needs_text(options))
    cut_tokens = requests[-1].start if requests and row.has_prompt else 0
    if row.context is not None:
        cut_tokens = min(cut_tokens, len(row.context))
    return PreparedText(text, tokens, requests, row.is_target, Unread(), [], cut_tokens)


def _needs_text(options: ScoreOptions) -> bool:
    """To spell a row takes a Python object for each token."""
    return options.lists_tokens or options.lists_words or "bits_per_byte" in options.measures


def read_in_windows(
    batch: Mapping[str, Any], manifest: Manifest, options: WindowOptions, tokenizer: OpenTokenizer
) -> TensorsAndRequests:
    facts = manifest.model
    if batch.get("position_ids") is not None:
        if (options.window, options.stride) != (None, None):
            raise OnnxLossError("Rows with position_ids are not cut into windows. Leave out window and stride.")
        read = tensors.read(batch, facts)
        return read, read.requests(manifest)
    read = tensors.read(batch, dataclasses.replace(facts, context=None))
    windowing = protocols.OF_IDS.windowing(facts.context_length, options.window, options.stride)
    requests = []
    for whole in read.requests(manifest):
        if len(whole.ids) <= windowing.window:
            requests.append(whole)
            continue
        tell(
            row_notices.CUT_CONTEXT,
            f"A row is longer than the window, {windowing.window:,} tokens, so its later tokens are predicted without "
            "its beginning.",
        )
        requests += windows.sliding_over(whole, windowing, tokenizer().added_bos_id)
    return read, requests
