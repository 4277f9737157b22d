"""All that the results of a scoring run depend on. A run resumes only while it stays the same."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from onnxloss import strict_json
from onnxloss.corpus.corpus_run import CorpusRun
from onnxloss.corpus.sources import InputFile
from onnxloss.errors import OnnxLossError
from onnxloss.store import cache, chat_files
from onnxloss.store.manifest import CORE_FILE, MODEL_FILE, SEQ2SEQ_TOKENIZER_FILES, TOKENIZER_FILE, WEIGHTS_FILE

Identity = dict[str, Any]  # its keys are part of the journal's format, and name the parts in messages

# Options that earlier releases lack. At these values they are left out, so that the runs of those releases resume.
_LEFT_OUT: dict[str, Any] = {
    "provider_options": {},
    "top_k": None,
    "word_boundary": False,
    "turns": "assistant",
    "chat": False,
    "choices": (),
    "separator": None,
    "group_by": (),
    "rows": None,
    "masking": None,
}


def of(run: CorpusRun) -> Identity:
    """The filter is no part of it, since the same scores serve any."""
    runner, reading = run.model.engine.runner, run.reader.options
    facts = runner.manifest.model
    names = (MODEL_FILE, WEIGHTS_FILE, CORE_FILE, TOKENIZER_FILE, *SEQ2SEQ_TOKENIZER_FILES)
    model_files = [runner.folder / name for name in names]
    options = {
        **vars(run.task.options),
        **{name: value for name, value in vars(reading).items() if name != "for_score"},
        "field": reading.text_field,
        "unit": reading.text_unit,
        "limit_files": True,  # format 1 has this key
        "rows": run.task.rows,
        "html": run.task.keep_windows,
        "provider": runner.provider.name,
        "tf32": runner.options.tf32,
        "batch_tokens": runner.options.batch_tokens,
        "provider_options": dict(runner.options.provider_options),
    }
    identity = {
        "model": [cache.file_digest(file) for file in model_files if file.exists()],
        "model's settings": {
            "context": facts.context_length,
            "bos": facts.bos_token_id,
            "eos": facts.eos_token_id,
            "split_special_tokens": run.model.tokenizer.splits_special_tokens,
            **dataclasses.asdict(runner.manifest.capabilities),
        },
        "options": {name: value for name, value in options.items() if (name, value) not in _LEFT_OUT.items()},
        "input": input_digests(run.reader.inputs),
        "input's format": [file.format for file in run.reader.inputs],
    }
    if reading.chat or reading.context_field is not None:
        identity["chat template"] = cache.digest(chat_files.read(runner.folder))
    return json.loads(json.dumps(identity))  # as the journal gives it back


def changed_parts(now: Identity, earlier: Identity) -> list[str]:
    """A journal of format 1 has only the model, the options and the input."""
    return [part for part in now if part in earlier and now[part] != earlier[part]]


def input_digests(inputs: Sequence[InputFile]) -> list[str]:
    try:
        return [
            cache.file_digest(file.path) if file.path else cache.digest(strict_json.dumps(file.rows)) for file in inputs
        ]
    except OSError as error:
        raise OnnxLossError(f"Cannot read {error.filename}: {error.strerror}.") from error
