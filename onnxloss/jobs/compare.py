"""Can I ship this quantised, or fine-tuned, model?"""

import dataclasses
import math
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from typing import Any

from onnxloss.checks import comparison
from onnxloss.checks.comparison import Comparison
from onnxloss.checks.page import Page, refuse_overwrite
from onnxloss.corpus import files
from onnxloss.corpus.reader import Reader, ReadOptions
from onnxloss.errors import OnnxLossError
from onnxloss.jobs.load import load
from onnxloss.scoring import protocols
from onnxloss.scoring.model import Model, as_documents
from onnxloss.scoring.perplexity import Method
from onnxloss.store import layouts


def compare(
    base: Any,
    other: Any,
    text: str | Path | Iterable[str],
    *,
    max_ppl_increase: float | None = None,
    max_kl: float | None = None,
    protocol: str = "sliding",
    window: int | None = None,
    stride: int | None = None,
    max_windows: int | None = None,
    html: str | Path | None = None,
    progress: bool = False,
    **options: Any,
) -> Comparison:
    """Compare two models on a text, some documents, or the file at a `Path`. Other keywords go to `load`."""
    if protocol in ("hf", "evaluate"):
        raise OnnxLossError(
            f"The {protocol} protocol does not weigh tokens alike, so it has no paired ratio. Use sliding."
        )
    for name, limit in (("--max-ppl-increase", max_ppl_increase), ("--max-kl", max_kl)):
        if limit is not None and (not isinstance(limit, Real) or math.isnan(limit)):
            raise OnnxLossError(f"{name} must be a number, not {limit!r}.")
    if isinstance(text, str) and files.format_of(Path(text[-200:])) and Path(text[-200:]).is_file():
        raise OnnxLossError(f"{text!r} would be scored as text. To read that file, pass pathlib.Path({text!r}).")
    documents = Reader(files.expand([text]), ReadOptions()).texts() if isinstance(text, Path) else as_documents(text)
    refuse_overwrite(html)
    tokenizer = options.pop("tokenizer", None)
    a, b = (_load(model, tokenizer, options) for model in (base, other))
    context = min((m.manifest.model.context for m in (a, b) if m.manifest.model.context), default=None)
    method = Method(protocol, protocols.windows(protocol, context, window, stride).window, stride, None, max_windows)

    page = Page(a.tokenizer)
    if a.tokenizer.shares_vocabulary(b.tokenizer):
        result = comparison.by_token(a, b, documents, method, progress, page.add if html else None)
    elif max_ppl_increase is not None or max_kl is not None or max_windows is not None:
        raise OnnxLossError(
            "The tokenizers differ, so perplexity, KL divergence and windows do not compare. Leave out "
            "--max-ppl-increase, --max-kl and --max-windows to compare bits per byte."
        )
    else:
        result = comparison.by_byte(a, b, list(documents), method, progress)

    failures = []
    increase = 100 * ((result.perplexity_ratio or 1) - 1)
    if max_ppl_increase is not None and not increase <= max_ppl_increase:
        failures.append(f"Perplexity rose by {increase:.3f}%, past the limit of {max_ppl_increase:g}%.")
    if max_kl is not None and not (result.kl_mean or 0) <= max_kl:
        failures.append(f"The mean KL divergence is {result.kl_mean:.3g}, past the limit of {max_kl:g}.")
    result = dataclasses.replace(result, passed=not failures, failures=failures)
    if html is not None:
        names = [Path(x).name if isinstance(x, str | Path) else m.folder.name for x, m in ((base, a), (other, b))]
        notes = [result.method, *result.notes, *failures]
        page.write(Path(html), " against ".join(reversed(names)), result.rows(), notes)
    return result


def _load(model: Any, tokenizer: Any, options: dict[str, Any]) -> Model:
    """`tokenizer` is for whichever model brings none."""
    if isinstance(model, Model):
        return model
    ours = isinstance(model, str | Path) and layouts.our_folder(Path(model))
    return load(model, tokenizer=None if ours else tokenizer, **options)
