"""Pass on what transformers says while it loads. We silence its log, and each warning there can change the loss."""

import contextlib
import logging
import logging.handlers
import re
import sys
from collections.abc import Iterable, Iterator

from onnxloss import patching
from onnxloss.notices import warn

OTHER_MODALITIES = "vision|visual|audio|image|multi_modal|mm_projector|speech"  # a pattern for their weights' names
_HARMLESS_MESSAGE = re.compile(
    "LOAD REPORT"  # exporters/loading.py reads the same facts, and leaves out the harmless ones
    "|deprecated"
    "|generation flags|[Gg]eneration config"  # a loss does not generate
    "|fast path is not available|[Ff]alling back to .*implementation"  # slower kernels with the same results
    "|_token_id must be `None` or an integer within"  # we take special ids from the tokenizer
    r"|tie shared\.weight to lm_head\.weight, but both"  # transformers sets that for every T5, and then leaves them be
    "|unauthenticated requests"
)
_HARMLESS_WEIGHT = re.compile(
    r"(attn|attention)\.(bias|masked_bias|causal_mask|mask)$|inv_freq$|position_ids$|_extra_state$"  # old buffers
    r"|(^|\.)(v_head|value_head|multiple_choice_head|pooler|seq_relationship|mtp|nextn)[._]"  # other heads
    f"|{OTHER_MODALITIES}"
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LISTED_NAMES = 3


@contextlib.contextmanager
def relayed(name: str) -> Iterator[None]:
    """Each warning of transformers becomes one of ours, unless it is known to be harmless."""
    logger, heard = logging.getLogger("transformers"), logging.handlers.BufferingHandler(capacity=sys.maxsize)
    level, disabled_level = logger.level, logging.root.manager.disable
    logging.Logger.warning_once.cache_clear()  # type: ignore[attr-defined]  # it may have spoken while silenced
    logger.setLevel(logging.WARNING)
    logging.disable(logging.NOTSET)
    try:
        with patching.replaced(logger, "handlers", [heard]), patching.replaced(logger, "propagate", False):
            yield
    finally:
        logger.setLevel(level)
        logging.disable(disabled_level)
    for message in dict.fromkeys(" ".join(_COLOUR.sub("", record.getMessage()).split()) for record in heard.buffer):
        if _HARMLESS_MESSAGE.search(message):
            logging.getLogger("onnxloss").info(message)
        else:
            warn(f"While loading {name}, transformers warned: {message[:600]}")


def warn_of_unused_weights(name: str, weight_names: Iterable[str]) -> None:
    unused = [weight for weight in weight_names if not _HARMLESS_WEIGHT.search(weight)]
    if unused:
        warn(
            f"{name} holds {len(unused)} weight(s) that its config has no place for, so they are left out: "
            f"{list_some(unused)}. If it was trained with them, the loss is not that model's. Correct config.json, "
            "or merge an adapter before you save."
        )


def list_some(names: Iterable[str]) -> str:
    in_order = sorted(names)
    return ", ".join(in_order[:_LISTED_NAMES]) + (" and more" if len(in_order) > _LISTED_NAMES else "")
