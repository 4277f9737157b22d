"""How results name their figures, so that nobody takes a pseudo-perplexity for a perplexity."""

from onnxloss.store.manifest import MASKED, SEQ2SEQ

_PSEUDO_NAMES = {
    "perplexity": "pseudo-perplexity",
    "Perplexity": "Pseudo-perplexity",
    "Perplexity ratio": "Pseudo-perplexity ratio",
    "Word perplexity": "Word pseudo-perplexity",
    "Bits per byte": "Pseudo-bits per byte",
}
ABOUT_PSEUDO = "This is a masked model. Its figures are pseudo-perplexities, and do not compare with a causal model's."


def figure_name(name: str, task: str) -> str:
    return _PSEUDO_NAMES[name] if task == MASKED else name


def describe_method(task: str, protocol: str, masking: str | None, window: int, stride: int) -> str:
    if task == SEQ2SEQ:
        return f"{protocol}, each target given its source"
    masks = f" (masked model, {masking} masking)" if task == MASKED else ""
    return f"{protocol}{masks}, window {window:,}, stride {stride:,}"
