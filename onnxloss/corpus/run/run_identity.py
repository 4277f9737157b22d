"""All that the results of a scoring run depend on. Stored scores serve only a run with the same identity.

Its version is `journal.FORMAT_VERSION`, which stands for our own code. What is not set is left out, so a new option
or fact that is off by default changes no stored identity.
"""

import json
from collections.abc import Sequence
from typing import Any

from onnxloss import notices, strict_json
from onnxloss.corpus.read.sources import InputFile
from onnxloss.corpus.run.corpus_run import CorpusRun
from onnxloss.errors import OnnxLossError
from onnxloss.options.group import given
from onnxloss.options.reading import RowOptions
from onnxloss.store import cache, identity

Identity = dict[str, Any]  # its keys are part of the journal's format, and name the parts in messages

# The words of --allow that can change a row. The others bear on loading, on the choice of files, or on filters.
_WORDS_FOR_ROWS = {"dropped-parts", "guessed-format", "split-groups", "unknown-role"}


def of(run: CorpusRun) -> Identity:
    """The filter is no part of it, since the same scores serve any."""
    runner, reading = run.model.engine.runner, run.reader.options
    runner.ensure_same_model()  # or the files would not be those of the tokenizer that is in memory
    options = {
        **vars(run.spec.options),
        **vars(reading.part(RowOptions)),
        **vars(runner.options),
        "turns": reading.counted_turns,
        "field": reading.text_field,
        "unit": reading.text_unit,
        "choices": list(reading.choice_fields),
        "group_by": list(reading.group_fields),
        "rows": run.spec.rows,
        "html": run.spec.keep_windows,
        "provider": runner.backend.name,  # any GPU will do
        "provider_options": runner.options.provider_settings,
        "threads": None,
        "allow": sorted(notices.allowed() & _WORDS_FOR_ROWS),
    }
    record = {
        "model": identity.of_contents(runner.folder),
        "model's settings": given(runner.manifest.model) | given(runner.manifest.capabilities),
        "options": those_set(options),
        "input": input_digests(run.reader.inputs),
        "input's format": [file.format for file in run.reader.inputs],
    }
    return json.loads(json.dumps(record))  # as the journal gives it back


def those_set(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not False and value not in (None, [], {})}


def changed_parts(now: Identity, earlier: Identity) -> list[str]:
    return [part for part in now if now[part] != earlier.get(part)]


def input_digests(inputs: Sequence[InputFile]) -> list[str]:
    try:
        return [
            cache.file_digest(file.path) if file.path else cache.digest(strict_json.dumps(file.rows)) for file in inputs
        ]
    except OSError as error:
        raise OnnxLossError(f"Cannot read {error.filename}: {error.strerror}.") from error
