"""`compare`, once its models turn out to be classifiers."""

import dataclasses
from collections.abc import Iterable, Sequence

from onnxloss import notices
from onnxloss.checks.compare import classifiers
from onnxloss.checks.compare.classifiers import ClassComparison
from onnxloss.jobs import inputs
from onnxloss.jobs.compare_sides import LoadedSide
from onnxloss.notices import Notice
from onnxloss.options.jobs import CompareJob
from onnxloss.options.scoring import ScoreOptions
from onnxloss.scoring.perplexity.documents import AnyDocument
from onnxloss.scoring.tasks.task import WORDS


def run(
    first: LoadedSide, others: Sequence[LoadedSide], documents: Iterable[AnyDocument], job: CompareJob
) -> ClassComparison:
    base, task, options = first.model, first.model.engine.task, job.part(ScoreOptions)
    task.refuse_given(job, "html", "save_base", "max_ppl_increase", "max_windows", "protocol", "wikitext")
    task.refuse_for_score(options, job.chat, has_contexts=True)
    for side in others:
        classifiers.refuse_unless_alike(base, side.model, side.description.name, job)
    validate = inputs.validator(task, base.tokenizer, options)
    examples = list(inputs.validated(inputs.examples(documents, WORDS in task.takes), validate))
    notices.add(
        Notice(own.kind, f"{side.description.name}: {own.message}") for side in (first, *others) for own in side.notices
    )

    # All read the same tokens of a long text, as far as their tokenizers allow.
    lengths = (side.model.manifest.model.context_length for side in (first, *others))
    window = job.window or min(filter(None, lengths), default=None)
    expected = classifiers.predict(base, examples, window, job.progress)
    variants = []
    for side in others:
        found = classifiers.predict(side.model, examples, window, job.progress, classes_of=base)
        variants.append(classifiers.compare(expected, found, (first.description, side.description), side.model, job))
    if len(variants) == 1:
        return variants[0]
    failures = [f"{variant.other_name}: {failure}" for variant in variants for failure in variant.failures]
    return dataclasses.replace(
        variants[0], passed=not failures, failures=failures, notices=notices.so_far(), variants=variants
    )
