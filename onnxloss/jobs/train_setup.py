"""All that comes before the first step of training: check the input, load the model, and write its training files."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices
from onnxloss.errors import OnnxLossError, require_torch
from onnxloss.exporters.load.origin import Origin
from onnxloss.graph.public.trainable import AdamW
from onnxloss.jobs import inputs
from onnxloss.jobs.export import export_stages, exporting
from onnxloss.options.jobs import TrainJob
from onnxloss.options.models import RunOptions
from onnxloss.options.scoring import WindowOptions
from onnxloss.options.training import TrainSettings
from onnxloss.runtime import backends
from onnxloss.scoring import tasks
from onnxloss.scoring.arguments import as_documents, as_items, as_texts, refuse_table
from onnxloss.scoring.tasks.task import CHAT, LABELS, WORDS
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store import cache, layouts, staging
from onnxloss.store.manifest import TOKENIZER_FILE, read_manifest, write_manifest
from onnxloss.training import artifacts, new_head, training_data
from onnxloss.training.trainer import SAVED_CHECKPOINT_FILE
from onnxloss.training.training_data import TrainingData

IDENTITY_FILE = "run.json"  # in the work folder: what a run must match to resume from it
_DEFAULT_BLOCK, _DEFAULT_CHAT_BLOCK, _DEFAULT_ROW = 128, 2048, 512


@dataclass(frozen=True)
class Setup:
    """A model and a corpus that have passed every check that needs no export."""

    model: Any  # a private PyTorch copy
    tokenizer: Any  # transformers', or None
    fingerprint: str
    trainable: list[str]  # the names of parameters
    corpus: Iterable[Any]  # texts, conversations, examples, or dict batches
    corpus_is_text: bool  # also for conversations and examples
    settings: TrainSettings  # with `block` filled in
    run: RunOptions

    def export_job(self) -> exporting.Export:
        return self.run.part(
            exporting.Export, origin=Origin(self.model), tokenizer=self.tokenizer, is_to_be_trained=True
        )


def load(model: Any, corpus: Any, options: TrainJob) -> Setup:
    settings = options.part(TrainSettings)
    if backends.of(options.run).is_device:
        raise OnnxLossError("Training runs on the CPU only: the train extra is the CPU wheel. Use --provider cpu.")
    artifacts.require_runtime()
    require_torch("Training")
    has_labels = options.label_field is not None
    if options.context_field is not None and not has_labels:
        raise OnnxLossError("--context-field names the first text of a classifier's pair. Pass --label-field too.")
    if has_labels:
        corpus_is_text = True
    elif not settings.chat:
        corpus, corpus_is_text = _look_at(corpus)
    else:  # files are read once the chat template is at hand
        corpus, corpus_is_text = corpus if inputs.files_behind(corpus) else list(as_documents(corpus, chat=True)), True
    if not corpus_is_text:
        settings.warn_of_unused(("block", "batch_size", "held_out", "seed"), "on batches that are already made")
    from onnxloss.exporters.load import hf_tokenizer, inspection, kinds, lazy_weights, loading, parameters
    from onnxloss.exporters.quiet import quiet

    patterns = settings.patterns
    origin = Origin.of(model, options)
    folder = None if origin.is_live else layouts.our_folder(origin.path)
    with quiet():
        found = hf_tokenizer.load(origin, options.tokenizer)
        if folder is not None:
            manifest = read_manifest(folder)
            if not has_labels:
                _refuse_other_tasks(manifest.model.task)
            patterns = patterns or manifest.trainable
            rebuilt = parameters.rebuild(folder, manifest)
            if rebuilt is None:
                raise OnnxLossError(f"{folder} does not hold all of its source's fp32 weights. Train from that source.")
            origin = Origin(rebuilt, base=origin.base)
        module = loading.for_export(loading.load(origin), origin)
    if lazy_weights.is_quantised(module):
        raise artifacts.quantised_error()
    lazy_weights.replace_all(module, lazy_weights.values)
    if has_labels:
        with quiet():
            module, found, corpus = _as_classifier(module, found, corpus, settings.seed)
    task = tasks.named(kinds.task_of_model(module))
    _refuse_other_tasks(task.name)
    task.refuse({CHAT: settings.chat, "--turns": settings.turns})
    if corpus_is_text and not has_labels and LABELS in task.takes:
        raise OnnxLossError(f"This is {task.title}, which learns from labels. Name their field with --label-field.")
    if corpus_is_text and not found.can_be_saved:
        raise OnnxLossError(f"Training on text needs a tokenizer. {found.problem or 'Pass --tokenizer.'}")
    if settings.chat and not found.tokenizer.chat_template:
        raise OnnxLossError("This model has no chat template. Pass --tokenizer with that of a chat model.")
    block = _choose_block(settings, inspection.context_length(module), has_labels)
    return Setup(
        model=module,
        tokenizer=found.tokenizer,
        trainable=export_stages.trainable_parameters(module, patterns),
        fingerprint=inspection.fingerprint(module),
        corpus=corpus,
        corpus_is_text=corpus_is_text,
        settings=dataclasses.replace(settings, block=block),
        run=options.run,
    )


def _as_classifier(module: Any, found: Any, rows: Iterable[Any], seed: int) -> tuple[Any, Any, Iterable[Any]]:
    """The model, with a new head unless it is a classifier, its tokenizer, and the rows as examples."""
    from onnxloss.exporters.load import heads, kinds

    task = tasks.named(kinds.task_of_model(module))
    if LABELS in task.takes:
        return module, found, inputs.examples(rows, takes_words=WORDS in task.takes)
    examples = list(inputs.examples(rows, takes_words=True))
    head = new_head.for_examples(examples)
    notices.tell("new-head", f"The model gets a new head for {head}.")
    if WORDS in tasks.named(head.task).takes:
        found = dataclasses.replace(found, tokenizer=heads.for_lists_of_words(found.tokenizer))
    elif any(isinstance(example.content, tuple) for example in examples):  # a text that only looks like a list
        examples = list(inputs.examples(rows, takes_words=False))
    return heads.with_new_head(module, head.task, head.problem_type, head.names, seed), found, examples


def _refuse_other_tasks(task: str) -> None:
    tasks.named(task).refuse({"`train`": True}, "Fine-tune it in PyTorch, and export the result")


def write_work_folder(setup: Setup, work_folder: Path) -> None:
    """Export the model there with its training files, unless an earlier try of this very run has."""
    settings = vars(setup.settings) | {"turns": setup.settings.chat_turns}
    settings = {name: value for name, value in settings.items() if name not in ("save_every", "trainable", "chat")}
    identity = {"model": setup.fingerprint, "trainable": setup.trainable, **settings, **_digests(setup)}
    if setup.settings.chat:
        identity["chat template"] = cache.digest(setup.tokenizer.chat_template)
    if (work_folder / IDENTITY_FILE).exists():
        earlier_identity = json.loads((work_folder / IDENTITY_FILE).read_text())
        if "tokenizer" not in earlier_identity:  # the first form of this file had no `_digests`
            earlier_identity |= _digests(dataclasses.replace(setup, tokenizer=_stored_tokenizer(work_folder)))
        changed = [name for name in identity if identity[name] != (vars(TrainSettings()) | earlier_identity).get(name)]
        if not changed:
            return
        if (work_folder / SAVED_CHECKPOINT_FILE).exists():
            raise OnnxLossError(
                f"{work_folder} holds a run with another {', '.join(changed)}. "
                "Remove it to start again, or choose another -o."
            )
    with staging.staged_folder(work_folder) as folder:
        exporting.write(setup.export_job(), folder)
        manifest = read_manifest(folder)
        optimizer = AdamW(setup.settings.weight_decay, setup.settings.clip)
        artifacts.write(folder, manifest, setup.trainable, optimizer, accumulating=True)
        (folder / IDENTITY_FILE).write_text(json.dumps(identity))
        write_manifest(folder, manifest)  # again, so that it lists the new files


def read_data(setup: Setup, work_folder: Path) -> TrainingData:
    facts = read_manifest(work_folder).model
    if not setup.corpus_is_text:
        return training_data.from_batches(setup.corpus, facts, setup.settings)
    tokenizer = Tokenizer(work_folder / TOKENIZER_FILE, facts)
    task = tasks.named(facts.task)
    if setup.settings.chat or LABELS in task.takes:
        corpus = inputs.validated(setup.corpus, inputs.validator(task, tokenizer, setup.settings.part(WindowOptions)))
        read = training_data.from_examples if LABELS in task.takes else training_data.from_conversations
        return read(corpus, tokenizer, facts, setup.settings)
    return training_data.from_texts(setup.corpus, tokenizer, facts, setup.settings)


def _digests(setup: Setup) -> dict[str, str]:
    """Of what the losses depend on, besides the parameters and the settings."""
    from onnxloss.exporters.load import hf_tokenizer, inspection

    config = inspection.config_document(setup.model)
    config.pop("transformers_version", None)
    return {
        "tokenizer": hf_tokenizer.digest(setup.tokenizer),
        "config": cache.digest(json.dumps(config, sort_keys=True, default=str), inspection.buffers_digest(setup.model)),
    }


def _stored_tokenizer(work_folder: Path) -> Any:
    from onnxloss.exporters.load import hf_tokenizer

    return hf_tokenizer.load(Origin(work_folder)).tokenizer


def _look_at(corpus: Any) -> tuple[Iterable[Any], bool]:
    """The corpus without any blank texts at its start, and whether it is text."""
    given = as_items(corpus)
    remaining = iter(given)
    first = next((item for item in remaining if not isinstance(item, str) or item.strip()), None)
    if first is None:
        raise OnnxLossError("The corpus is empty. Give some text, or batches with input_ids.")
    if isinstance(first, str):
        refuse_table(given)
        return list(as_texts([first, *remaining], "the corpus")), True
    if isinstance(given, Iterator):  # looking has used up its first batch
        return itertools.chain([first], remaining), False
    return given, False


def _choose_block(settings: TrainSettings, context_length: int | None, has_labels: bool) -> int:
    block = settings.block
    default = _DEFAULT_CHAT_BLOCK if settings.chat else _DEFAULT_ROW if has_labels else _DEFAULT_BLOCK
    if block is None:
        return min(default, context_length or default)
    if context_length is not None and block > context_length:
        raise OnnxLossError(f"A block of {block:,} is past the model's context length. Use {context_length:,} or less.")
    return block
