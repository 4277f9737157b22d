"""What PyTorch says, computed without any of onnxloss."""

import numpy as np
import onnxruntime
import torch

from support import classes


def logits(model, ids):
    with torch.no_grad():
        return model(torch.as_tensor(np.asarray(ids), dtype=torch.int64)[None], use_cache=False).logits[0].double()


def losses(model, ids, labels=None):
    """The loss of each token after the first, for one unpadded row."""
    targets = torch.as_tensor(np.asarray(ids if labels is None else labels), dtype=torch.int64)[1:]
    return torch.nn.functional.cross_entropy(logits(model, ids)[:-1], targets, reduction="none").numpy()


def entropy_and_variance(log_probs):
    """Of log p under p, over the last axis."""
    mean = (log_probs.exp() * log_probs).sum(-1)
    return -mean, (log_probs.exp() * log_probs.square()).sum(-1) - mean.square()


def token_loss(model, ids, mask, labels=None):
    """[batch, sequence], each row alone and unpadded."""
    labels = ids if labels is None else labels
    result = np.zeros(ids.shape)
    for row in range(len(ids)):
        columns = np.flatnonzero(mask[row])
        if len(columns) > 1:
            result[row, columns[1:]] = losses(model, ids[row, columns], labels[row, columns])
    result[:, 1:] *= mask[:, :-1]
    return result


def padded(lengths, vocabulary, left=(), seed=5):
    """Random ids and their mask. `left` numbers the rows that are padded on the left."""
    ids = np.random.default_rng(seed).integers(3, vocabulary - 1, (len(lengths), max(lengths)))
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    for row in left:
        mask[row] = mask[row, ::-1].copy()
    return ids, mask


def session(path):
    return onnxruntime.InferenceSession(str(path / "model.onnx" if path.is_dir() else path))


def run(bare, **feeds):
    return dict(zip([output.name for output in bare.get_outputs()], bare.run(None, feeds), strict=True))


def worst_error(model, loaded):
    """The largest gap to PyTorch, in a bare session and on the runner's path, at shapes that export never saw."""
    if loaded.manifest.model.labels:
        return _worst_error_of_classifier(model, loaded)
    if loaded.task != "causal":
        return _worst_error_of_task(model, loaded)
    facts = loaded.manifest.model
    bare, worst = session(loaded.folder), 0.0
    for lengths in ([3], [29, 14, 5, 2, 29], [min(facts.context_length or 300, 300)]):
        ids, mask = padded(lengths, facts.input_vocab_size, left=[1] if len(lengths) > 1 else [])
        expected = token_loss(model, ids, mask)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids}
        for found in (run(bare, **batch)["token_loss"], loaded.loss(**batch).token_loss):
            worst = np.maximum(worst, np.abs(found - expected).max())
    return float(worst)


def own_token_loss(model, **batch):
    """For a masked or an encoder-decoder model: each label's loss, and the model's own `loss`, on the whole batch."""
    batch = {name: torch.as_tensor(np.asarray(values)) for name, values in batch.items()}
    with torch.no_grad():
        output = model(**batch)
    losses = torch.nn.functional.cross_entropy(output.logits.double().mT, batch["labels"], reduction="none")
    return losses.numpy(), output.loss.item()


def batches_for(task, vocabulary, longest):
    """Shapes that export never saw. Padding is on both sides, and two targets share a source and a beginning."""
    for lengths in ([3], [29, 29, 14, 5, 2, 27], [longest]):
        ids, mask = padded(
            [min(length, longest) for length in lengths], vocabulary, left=[2] if len(lengths) > 1 else []
        )
        if task == "masked":
            labels = np.where((ids % 3 > 0) | (np.arange(ids.shape[1]) == 1), ids[::-1], -100)
            yield {"input_ids": ids, "attention_mask": mask, "labels": np.where(mask == 1, labels, -100)}
            continue
        labels, is_real = padded([min(length + 4, longest) for length in lengths], vocabulary, seed=6)
        ids[1:2], labels[1:2, :6] = ids[0], labels[0, :6]
        yield {"input_ids": ids, "attention_mask": mask, "labels": np.where(is_real == 1, labels, -100)}


def _worst_error_of_task(model, loaded):
    facts = loaded.manifest.model
    bare, worst = session(loaded.folder), 0.0
    for batch in batches_for(loaded.task, facts.input_vocab_size, min(facts.context_length or 300, 300)):
        expected, loss = own_token_loss(model, **batch)
        for found in (run(bare, **batch), vars(loaded.loss(**batch))):
            worst = np.max([worst, np.abs(found["token_loss"] - expected).max(), abs(found["loss"] - loss)])
    return float(worst)


def _worst_error_of_classifier(model, loaded):
    facts = loaded.manifest.model
    bare, worst = session(loaded.folder), 0.0
    for batch in batches_for_classifier(facts):
        expected = classes.answers(model, batch, facts.is_causal)
        fed = {own.name: batch.get(own.name, 0 * batch["input_ids"]) for own in bare.get_inputs()}
        of_graph = run(bare, **fed)
        gaps = np.abs(of_graph["logits"] - expected.logits)
        worst = np.max([worst, (gaps[batch["attention_mask"] == 1] if gaps.ndim == 3 else gaps).max()])
        for found in (of_graph, vars(loaded.loss(**batch))):
            worst = np.max(
                [worst, np.abs(found["token_loss"] - expected.losses).max(), abs(found["loss"] - expected.loss)]
            )
    return float(worst)


def batches_for_classifier(facts):
    """Shapes that export never saw, with padding on both sides."""
    longest = min(facts.context_length or 300, 300)
    for lengths in ([3], [29, 29, 14, 5, 2, 27], [longest]):
        ids, mask = padded(np.minimum(lengths, longest), facts.input_vocab_size, left=[2] if len(lengths) > 1 else [])
        batch = {"input_ids": ids * mask, "attention_mask": mask, "labels": classes.labels_for(ids, mask, facts)}
        yield batch | ({"token_type_ids": ids % 2} if facts.token_types > 1 and facts.task == "classification" else {})


def clustered_stderr(groups):
    """Of the mean of all values, where whole groups are independent. Under ten, at least that of single values."""
    values = np.concatenate(groups)
    of_values = values.std(ddof=1) / len(values) ** 0.5
    deviations = np.array([(group - values.mean()).sum() for group in groups])
    of_groups = (np.square(deviations).sum() * len(groups) / max(len(groups) - 1, 1)) ** 0.5 / len(values)
    return of_groups if len(values) ** 2 / sum(len(group) ** 2 for group in groups) >= 10 else max(of_groups, of_values)
