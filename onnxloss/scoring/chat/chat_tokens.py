"""The tokens of a conversation, which of them count, and the windows that score those."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from onnxloss.scoring.chat.conversations import BadConversationError, Conversation
from onnxloss.scoring.perplexity.windows import Windowing, covering, sliding
from onnxloss.scoring.request import Request
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens

if TYPE_CHECKING:
    from onnxloss.scoring.chat.turns import Rendered


@dataclass(frozen=True)
class ChatTokens:
    text: str  # as the template renders it
    tokens: Tokens
    is_target: np.ndarray  # bool [tokens]

    def requests(self, windowing: Windowing, repeated_bos_id: int | None) -> Iterator[Request]:
        """The windows of the `sliding` protocol, with only the targets that count."""
        ids, targets = self.tokens.ids, np.flatnonzero(self.is_target[1:]) + 1
        whole = Request(ids, (targets - 1).astype(np.int32), ids[targets])
        return covering(whole, sliding(ids, windowing.window, windowing.stride, repeated_bos_id))


def render(tokenizer: Tokenizer, conversation: Conversation, turns: str) -> "Rendered":
    from onnxloss.scoring.chat import turns as finding  # it imports Jinja, which plain text need not wait for

    return finding.render(tokenizer.chat_template, conversation, turns)


def encode(tokenizer: Tokenizer, conversation: Conversation, turns: str) -> ChatTokens:
    """The rendering is tokenised once, with nothing added. As in transformers, a token counts if it overlaps a turn."""
    try:
        rendered = render(tokenizer, conversation, turns)
    except BadConversationError as error:
        opening = conversation.messages[0].get("content")
        raise BadConversationError(f"In the conversation that begins {opening!r:.50}, {error}.") from error
    tokens = tokenizer.split(rendered.text)
    starts, ends = tokens.offsets.T
    span_starts, span_stops = np.array([*rendered.spans, (len(rendered.text), len(rendered.text) + 1)]).T
    is_target = ends > span_starts[np.searchsorted(span_stops, starts, side="right")]  # the first span that ends later
    if rendered.spans == [(0, len(rendered.text))]:  # some tokenizers give a space at either end no characters
        is_target[:] = True
    is_target[:1] = False  # nothing comes before it
    return ChatTokens(rendered.text, tokens, is_target)
