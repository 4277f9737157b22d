"""Stand-ins for the few modules and functions that cannot be traced.

For a module there is a function, in a small file of this folder, that changes that module in the copy that is
traced. A function of a model's Python file is replaced there, for the time of a trace. The self-check compares the
result with the untouched model.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onnxloss import patching
from onnxloss.exporters.families import dbrx, indexer, recurrent_gemma, rwkv, xlstm
from onnxloss.exporters.trace import mark_recurrence

ADAPTERS: dict[str, Callable[[torch.nn.Module], None]] = {  # by the module's class name
    "DbrxExperts": dbrx.adapt,
    "Qwen4ExpTextQSAIndexer": indexer.refuse_if_it_loops,  # changes nothing: FUNCTIONS adapts this module
    "RecurrentGemmaRglru": recurrent_gemma.adapt,
    "xLSTMBackend": xlstm.adapt,
}
FUNCTIONS: dict[str, Callable] = {  # by the name of the function that each replaces
    "torch_chunk_gated_delta_rule": mark_recurrence.delta_rule,
    "chunk_kimi_delta_attention": mark_recurrence.delta_rule,
    "mamba_selective_scan": mark_recurrence.mamba,
    "mamba2_chunk_scan": mark_recurrence.mamba2,
    "rwkv_linear_attention": rwkv.weighted_mean,
    "prepare_indexer_keys": indexer.keys_as_they_are,
    "prepare_compression_groups": indexer.in_groups,
    "select_indexer_tokens": indexer.best_tokens,
    "select_compression_indices": indexer.best_groups,
}
_WITH_OTHER_NAMESAKES = "transformers.models.deepseek_v4.modeling_deepseek_v4"  # its functions trace as they are


def adapt(model: torch.nn.Module) -> None:
    for module in model.modules():
        if change := ADAPTERS.get(type(module).__name__):
            change(module)


@contextlib.contextmanager
def replaced_functions(model: torch.nn.Module) -> Iterator[None]:
    """Within the block, and in this thread alone, the model calls ours in place of its `FUNCTIONS`."""
    tracing_thread = threading.get_ident()

    def in_this_thread(replacement: Callable, original: Callable) -> Callable:
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            chosen = replacement if threading.get_ident() == tracing_thread else original
            return chosen(*args, **kwargs)

        return dispatch

    names = {type(module).__module__ for module in model.modules()} - {_WITH_OTHER_NAMESAKES}
    with contextlib.ExitStack() as stack:
        for python_module in map(sys.modules.get, names):
            for name, replacement in FUNCTIONS.items():
                if hasattr(python_module, name):
                    dispatch = in_this_thread(replacement, getattr(python_module, name))
                    stack.enter_context(patching.replaced(python_module, name, dispatch))
        yield
