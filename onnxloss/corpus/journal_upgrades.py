"""Take up the journal of an earlier release.

Format 1    Its chunks are not bounded by bytes, its identity has fewer parts, and some of its figures may be wrong.
Format 2    The filter is part of its identity, and the output's digest is part of `finished`. Its words have no rank
            and no entropy. Format 1 is the same in these.

A run whose figures still hold goes on in its own format, with its facts brought up to date.
"""

from onnxloss import progress
from onnxloss.corpus import journal, run_identity
from onnxloss.corpus.corpus_run import CorpusRun
from onnxloss.corpus.journal import Journal
from onnxloss.corpus.outputs import Destination
from onnxloss.corpus.run_identity import Identity
from onnxloss.notices import warn
from onnxloss.store import cache


def upgrade(saved: Journal, run: CorpusRun, identity: Identity, destination: Destination) -> None:
    stored_format = saved.fact("format")
    if stored_format not in (1, 2) or saved.fact("identity") is None:
        return
    _move_facts(saved)
    changed = run_identity.changed_parts(identity, saved.fact("identity"))
    may_be_wrong = stored_format == 1 and not changed and _figures_differ_from_format_1(run)
    if saved.fact("finished") and not saved.has_chunk(0):
        if may_be_wrong and destination.path.exists():
            output = destination.path
            warn(f"An earlier release wrote {output}, and may have got some rows wrong. Pass --overwrite to mend them.")
        return
    # The cache prepares a model again where an earlier release may have misread its tokenizer.
    is_in_cache = run.model.folder.is_relative_to(cache.root().resolve())
    was_prepared_again = stored_format == 1 and changed == ["model"] and is_in_cache
    options = run.task.options
    words_lack_fields = not changed and options.per_word and (options.rank or options.entropy)
    if was_prepared_again or may_be_wrong or words_lack_fields:
        progress.status.info("An earlier release began this run, and its figures may differ. Scoring those rows again.")
        saved.clear(keep_facts=True)
        saved.save_fact("identity", identity)
        saved.save_fact("format", journal.FORMAT_VERSION)


def _move_facts(saved: Journal) -> None:
    """The identity goes last, so a kill in between only means that this is done again."""
    identity, finished = saved.fact("identity"), saved.fact("finished")
    if "max_perplexity" not in identity["options"]:
        return
    bounds = {name: identity["options"].pop(name) for name in ("min_perplexity", "max_perplexity")}
    if finished:
        saved.save_fact("wrote", finished["digest"])
        saved.save_fact("finished", finished | {"filter": bounds})
    saved.save_fact("identity", identity)


def _figures_differ_from_format_1(run: CorpusRun) -> bool:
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
