"""Hear what transformers says while it loads. We silence its log, and a warning there can change the loss."""

import contextlib
import logging
import logging.handlers
import re
import sys
import threading
from collections.abc import Iterator

from onnxloss import patching
from onnxloss.exporters.quiet import one_at_a_time
from onnxloss.notices import tell

_HARMLESS_MESSAGE = re.compile(
    "LOAD REPORT"  # exporters/load/stored_weights.py reads the same facts
    "|deprecated"
    "|generation flags|[Gg]eneration config|generative capabilities|without passing .*layer_idx"  # for generating
    "|fast path is not available|[Ff]alling back to .*(implementation|Python version)"  # slower kernels
    "|_token_id must be `None` or an integer within"  # we take special ids from the tokenizer
    r"|tie shared\.weight to lm_head\.weight, but both"  # transformers sets that for every T5, and then leaves them be
    "|Please set the `factor` field|explicitly set RoPE scaling factor"  # Phi-3 and YaRN, as their makers set them
    "|field must be less than max_position_embeddings"  # a Llama 3 whose context was cut
    "|`loss_type=|`num_labels=|add `is_decoder=True"  # exporters/load/behaviour.py tests whether it sees ahead
    "|is ByteLevel; loading|legacy value|Forcing last layer|Setting `attention_type"  # it has put the setting right
    "|`use_long_context` set|overwritten by shared|You are using a model of type"  # as the config asks
    "|unauthenticated requests|A new version of the following files|The module name"
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@contextlib.contextmanager
def heard() -> Iterator[list[str]]:
    """At the end, the list gets this thread's warnings from transformers, but for those known to be harmless."""
    logger, handler = logging.getLogger("transformers"), logging.handlers.BufferingHandler(capacity=sys.maxsize)
    messages: list[str] = []
    with one_at_a_time, patching.replaced(logger, "handlers", [handler]), patching.replaced(logger, "propagate", False):
        level, disabled_level = logger.level, logging.root.manager.disable
        logging.Logger.warning_once.cache_clear()  # type: ignore[attr-defined]  # it may have spoken while silenced
        logger.setLevel(logging.WARNING)
        logging.disable(logging.NOTSET)
        try:
            yield messages
        finally:
            logger.setLevel(level)
            logging.disable(disabled_level)
    own = (record.getMessage() for record in handler.buffer if record.thread == threading.get_ident())
    for message in dict.fromkeys(" ".join(_COLOUR.sub("", message).split()) for message in own):
        if _HARMLESS_MESSAGE.search(message):
            logging.getLogger("onnxloss").info(message)
        else:
            messages.append(message[:600])


@contextlib.contextmanager
def relayed(name: str) -> Iterator[None]:
    """For a tokenizer, whose ids are transformers' by definition. Each warning becomes a notice."""
    with heard() as messages:
        yield
    for message in messages:
        tell("tokenizer-warning", f"While loading {name}, transformers warned: {message}")
