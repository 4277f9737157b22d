"""All that the results of a scoring run depend on. A run resumes only while it stays the same."""

import dataclasses
from typing import Any

from onnxloss.corpus.corpus_run import CorpusRun
from onnxloss.corpus.reader import Reader
from onnxloss.errors import OnnxLossError
from onnxloss.store import cache
from onnxloss.store.manifest import CORE_FILE, MODEL_FILE, TOKENIZER_FILE, WEIGHTS_FILE

Identity = dict[str, Any]  # its keys are part of the journal's format, and name the parts in messages


def of(run: CorpusRun) -> Identity:
    runner, reading = run.model.engine.runner, run.reader.options
    facts = runner.manifest.model
    provider_options = dict(runner.options.provider_options)
    model_files = [runner.folder / name for name in (MODEL_FILE, WEIGHTS_FILE, CORE_FILE, TOKENIZER_FILE)]
    return {
        "model": [cache.file_digest(file) for file in model_files if file.exists()],
        "model's settings": {
            "context": facts.context_length,
            "bos": facts.bos_token_id,
            "eos": facts.eos_token_id,
            "split_special_tokens": run.model.tokenizer.splits_special_tokens,
            **dataclasses.asdict(runner.manifest.capabilities),
        },
        "options": {
            **vars(run.task.options),
            **{name: value for name, value in vars(reading).items() if name != "for_score"},
            "unit": reading.text_unit,
            "limit_files": True,  # format 1 has this key
            **vars(run.filter),
            "html": run.task.keep_windows,
            "provider": runner.provider.name,
            "tf32": runner.options.tf32,
            "batch_tokens": runner.options.batch_tokens,
            # Only when there are some, so that a run which was begun without this key still resumes.
            **({"provider_options": provider_options} if provider_options else {}),
        },
        "input": input_digests(run.reader),
        "input's format": [file.format for file in run.reader.inputs],
    }


def changed_parts(now: Identity, earlier: Identity) -> list[str]:
    """A journal of format 1 has only the model, the options and the input."""
    return [part for part in now if part in earlier and now[part] != earlier[part]]


def input_digests(reader: Reader) -> list[str]:
    try:
        return [cache.file_digest(file.path) for file in reader.inputs if file.path is not None]
    except OSError as error:
        raise OnnxLossError(f"Cannot read {error.filename}: {error.strerror}.") from error


def figures_differ_from_format_1(run: CorpusRun) -> bool:
    """Whether the releases that wrote journals of format 1 may have got this run's figures wrong."""
    options, tokenizer = run.task.options, run.model.tokenizer
    return (
        run.reader.options.context_field is not None
        or options.lists_tokens
        or options.per_word
        or (options.bos and tokenizer.opening_ids != [tokenizer.prefix_id])
        or tokenizer.splits_special_tokens
        or tokenizer.was_stored_to_sample
    )
