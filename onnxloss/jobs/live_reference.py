"""Load the PyTorch model that a folder is checked against, and get its answers."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss import notices, progress
from onnxloss.checks.parity import cases, reference
from onnxloss.checks.parity.reference import Reference
from onnxloss.errors import OnnxLossError, require_torch
from onnxloss.exporters.load.origin import Origin
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.gguf_location import locate
from onnxloss.store.manifest import Manifest, ModelFacts, Source

LayerOutputs = Callable[[np.ndarray], list[np.ndarray]]  # from one row's ids to its hidden states after each layer


@dataclass(frozen=True)
class ReferenceOptions:
    origin: Origin | None  # None for the folder's recorded source
    texts: list[str]  # the user's own
    max_length: int
    trust_remote_code: bool
    roundings: list[str]


def ask_pytorch(
    folder: Path, manifest: Manifest, folder_tokenizer: Tokenizer | None, options: ReferenceOptions
) -> tuple[Reference, LayerOutputs]:
    require_torch("Checking without --reference-file")
    progress.stage("Loading the PyTorch model")
    from onnxloss.exporters import recipes
    from onnxloss.exporters.load import hf_tokenizer, inspection, loading
    from onnxloss.exporters.quiet import quiet
    from onnxloss.exporters.reference import torch_losses

    origin = options.origin or _recorded_origin(folder, manifest, options.trust_remote_code)
    task = manifest.model.task
    origin = dataclasses.replace(origin, task=task)
    # What was allowed when the folder was made holds for the same source now.
    words = [notice.kind for notice in manifest.notices if notice.kind in notices.WORDS and options.origin is None]
    with quiet(), notices.gathering(words):
        model = loading.load(origin)
        recipe, fingerprint = recipes.of(model), inspection.fingerprint(model)
        if options.origin is None:
            _refuse_other_than_live_source(manifest.source, fingerprint, inspection.buffers_digest(model))
        facts = _facts_of_both(model, manifest)
        found = hf_tokenizer.load(origin)
        if facts.target_language is not None and found.tokenizer is not None:
            found, _ = recipe.prepare_tokenizer(found, facts.source_language, facts.target_language)
        source_tokenizer = found.tokenizer
        encode = _encoder(source_tokenizer, folder_tokenizer)
        if encode is None and options.texts:
            raise OnnxLossError("There is no tokenizer for your text. Export with --tokenizer.")
        all_cases, notes = cases.for_check(facts, encode, options.texts, options.max_length)
        progress.stage("Computing PyTorch's losses, to compare with")
        expected = reference.compute(all_cases, functools.partial(recipe.answer_row, model, options.roundings))

    tokenised, as_targets = {}, {}
    if source_tokenizer is not None and encode is not None:
        tokenised = {text: list(encode(text)) for text in (*cases.PROSE, *options.texts)}
        if recipe.task.needs_contexts and folder_tokenizer is not None:
            as_targets = {text: source_tokenizer(text_target=text)["input_ids"] for text in tokenised}
    elif folder_tokenizer is not None:
        notes.append("The reference has no tokenizer, so the folder's was not compared with one.")
    expected = dataclasses.replace(
        expected, fingerprint=fingerprint, tokenised=tokenised, notes=notes, task=task, tokenised_targets=as_targets
    )
    return expected, functools.partial(torch_losses.layer_outputs, model)


def _recorded_origin(folder: Path, manifest: Manifest, trust_remote_code: bool) -> Origin:
    source = manifest.source
    if any(name.endswith(".safetensors") for name in manifest.files):  # fine-tuned: it carries its own source
        return Origin(str(folder), trust_remote_code=trust_remote_code)
    if source.name is None or source.attached:
        raise OnnxLossError(
            "This model records no PyTorch source. Pass --reference with the model that it was made from, "
            "or --reference-file."
        )
    if _is_gone(path := Path(source.name, source.subfolder or "")):
        raise OnnxLossError(f"The recorded source, {path}, is gone. Pass --reference or --reference-file.")
    if source.base is not None and _is_gone(Path(source.base)):
        raise OnnxLossError(f"The adapter's base, {source.base}, is gone. Pass --reference {path} --base NEW_PLACE.")
    base = None if source.base is None else locate(source.base, source.base_revision)
    return Origin(source.name, source.revision, source.subfolder, base, trust_remote_code)


def _is_gone(recorded: Path) -> bool:
    """A local source is recorded by its absolute path, and one on the Hub by its name."""
    return recorded.is_absolute() and not recorded.exists()


def _refuse_other_than_live_source(source: Source, fingerprint: str, buffers_digest: str) -> None:
    """A live model keeps the name that it was loaded from, though not the revision, and whatever is done to it."""
    if source.live and (source.fingerprint, source.state) != (fingerprint, buffers_digest):
        raise OnnxLossError(
            f"This folder was exported from a model in memory that differs from {source.name}, as another revision, "
            "an adapter or a fine-tune does. Pass that model as the reference, or save it and pass --reference."
        )


def _facts_of_both(model: Any, manifest: Manifest) -> ModelFacts:
    """The folder's limits, narrowed to what the PyTorch model can take as well."""
    from onnxloss.exporters import recipes
    from onnxloss.exporters.load import inspection

    facts = manifest.model
    observed = recipes.of(model).observe(model)
    vocab_size, embedded_ids = observed.vocab_size, min(observed.input_vocab_size, facts.input_vocab_size)
    its_classes = (observed.task_facts.get("problem_type"), observed.task_facts.get("is_causal", False), vocab_size)
    if facts.labels and its_classes != (facts.problem_type, facts.is_causal, facts.vocab_size):
        raise OnnxLossError(
            "The reference is another kind of classifier, or has other classes. Give this one's source."
        )
    if vocab_size > facts.vocab_size:
        raise OnnxLossError(
            f"The reference has {vocab_size:,} token ids, and this model {facts.vocab_size:,}. "
            "Give the model that it was made from."
        )
    context_length = facts.context_length
    if manifest.source.attached:  # its own may be unknown, or only an estimate
        context_length = min(filter(None, (context_length, inspection.context_length(model))), default=None)
    return dataclasses.replace(facts, vocab_size=vocab_size, embedded_ids=embedded_ids, context=context_length)


def _encoder(source_tokenizer: Any, folder_tokenizer: Tokenizer | None) -> cases.Encode | None:
    """The source's own tokenizer is the truth. The folder's stands in where it has none."""
    if source_tokenizer is not None:
        return functools.cache(lambda text: source_tokenizer(text)["input_ids"])
    if folder_tokenizer is not None:
        return lambda text: folder_tokenizer.for_sources.encode(text).ids.tolist()
    return None
