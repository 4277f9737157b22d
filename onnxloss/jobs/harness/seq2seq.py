"""lm-eval's requests for an encoder-decoder model, tokenised and cut as by its `hf` backend.

That differs from `Model.score`: a continuation gets no special token, so no EOS counts, and a long context is cut.
"""

from collections.abc import Callable, Iterator

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.notices import tell
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity.windows import rolling
from onnxloss.scoring.request import Request
from onnxloss.scoring.tasks.seq2seq.requests import Seq2SeqRequest
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.store import model_config
from onnxloss.store.manifest import TOKENIZER_CONFIG_FILE

_DEFAULT_MAX_LENGTH = 2048
_NO_LIMIT = 10**30  # what a tokenizer's config has in place of one


def default_max_length(model: Model) -> int:
    """The length that the model was trained on, even where it can take more."""
    in_tokenizer = model_config.read_json(model.folder / TOKENIZER_CONFIG_FILE).get("model_max_length", _NO_LIMIT)
    in_config = model_config.context_length(model_config.read([model.folder]))
    return in_config or (int(in_tokenizer) if in_tokenizer < _NO_LIMIT else _DEFAULT_MAX_LENGTH)


def pair_request(
    model: Model, encode: Callable[[str], Tokens], prefix_id: int, max_length: int, context: str, continuation: str
) -> Request:
    """`encode` adds the special tokens. The context's last spaces go to the continuation."""
    stripped = context.rstrip()
    target = model.tokenizer.for_sources.split(context[len(stripped) :] + continuation).ids
    source = encode(stripped).ids if context else np.array([prefix_id])
    if not context and target[:1].tolist() == [prefix_id]:
        target = target[1:]
    if not len(source) or not 0 < len(target) <= max_length:
        raise OnnxLossError(
            f"{context[-40:]!r} and {continuation[:40]!r} give a source of {len(source)} token(s) and a target of "
            f"{len(target)}. Each needs one, and a target at most {max_length:,}; the `hf` backend fails here too."
        )
    if len(source) > max_length:
        message = (
            f"A context is longer than {max_length:,} tokens, so it loses its beginning, as with the `hf` backend."
        )
        tell("cut-context", message)
    return Seq2SeqRequest.of(source[-max_length:], target, model.manifest.model)


def rolling_requests(model: Model, ids: np.ndarray, max_length: int) -> Iterator[Request]:
    """`ids` begins with the prefix token. Each window's source is the text that a causal model would have before it."""
    for window in rolling(ids, first=1, window=max_length):
        yield Seq2SeqRequest.of(window.lead_in, window.targets, model.manifest.model)
