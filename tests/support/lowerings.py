"""Run, on the CPU provider, the graphs and batches that another provider would get."""

import dataclasses
import shutil

import numpy as np

from onnxloss.graph import onnx_io
from onnxloss.graph.precision.fp16 import halves
from onnxloss.jobs.export import folders
from onnxloss.options.models import RunOptions
from onnxloss.runtime.runner import Runner
from onnxloss.scoring import tasks, tensors
from onnxloss.scoring.engine import Engine
from onnxloss.store.manifest import ANSWERS_FILE, WEIGHTS_FILE, read_manifest, write_manifest
from support import classes, truth


def engine(folder, provider):
    return Engine(Runner(folder, read_manifest(folder), RunOptions(), tuned_for=provider))


def errors(model, folder, provider):
    return errors_of(model, engine(folder, provider))


def errors_of(model, scorer):
    """Each token's gap to PyTorch: for texts that are packed, two of them behind one prefix, and then for one alone."""
    longest = min(scorer.facts.context_length or 160, 160)
    if scorer.facts.labels:
        return np.concatenate(list(_errors_of_classifier(model, scorer)), axis=None)
    if scorer.facts.task != "causal":
        return np.concatenate(list(_errors_of_task(model, scorer, longest)), axis=None)
    lengths = [min(length, longest) for length in (160, 150, 120, 33, 33, 20, 17, 16, 2)]
    ids, mask = truth.padded(lengths, scorer.facts.input_vocab_size, left=[4])
    ids[1, :100] = ids[0, :100]
    expected = truth.token_loss(model, ids, mask)
    gaps = []
    for rows in (slice(None), slice(2, 3)):
        found = scorer.loss(tensors.Tensors(ids[rows], mask[rows], ids[rows])).token_loss
        gaps.append(np.abs(found - expected[rows])[mask[rows] == 1])
    return np.concatenate(gaps)


def _errors_of_task(model, scorer, longest):
    facts = scorer.facts
    for batch in truth.batches_for(facts.task, facts.input_vocab_size, longest):
        found = scorer.loss(tasks.named(facts.task).read_tensors(batch, facts)).token_loss
        yield np.abs(found - truth.own_token_loss(model, **batch)[0])[batch["labels"] != -100]


def _errors_of_classifier(model, scorer):
    facts = scorer.facts
    for batch in truth.batches_for_classifier(facts):
        found = scorer.loss(tasks.named(facts.task).read_tensors(batch, facts)).token_loss
        yield np.abs(found - classes.answers(model, batch, facts.is_causal).losses)


def in_fp16(folder, destination):
    """The folder with every matrix in fp16, without the time of a second trace and self-check. It has no answers."""
    shutil.copytree(folder, destination, ignore=shutil.ignore_patterns(WEIGHTS_FILE, ANSWERS_FILE))
    manifest = read_manifest(folder)
    manifest = dataclasses.replace(manifest, options=dataclasses.replace(manifest.options, precision="fp16"))
    core = onnx_io.load_core(folder)
    folders.write_graphs(destination, halves.narrow(core, halves.matrices(core)), manifest)
    write_manifest(destination, manifest)
    return destination
