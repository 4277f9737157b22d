"""How an encoder-decoder model is examined and traced. Its task's graph.py lists its core's inputs."""

from typing import Any

import torch
import transformers

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load import behaviour, inspection
from onnxloss.exporters.load.behaviour import Behaviour
from onnxloss.exporters.recipes import seq2seq_tokenizer
from onnxloss.exporters.recipes.recipe import Recipe, Shortcut
from onnxloss.exporters.reference import own_loss
from onnxloss.exporters.trace.wrapper import Wrapper, assume_same_sizes
from onnxloss.graph import token_sets
from onnxloss.graph.contract import IGNORE
from onnxloss.scoring.tasks import seq2seq

# T5 has none of these. Its n_positions is only the length that it was trained on.
_LENGTH_KEYS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_decoder_position_embeddings")
_LABELS = [[5, 6, 7, IGNORE, IGNORE], [8, 9, 6, 7, 5]]


class Seq2SeqWrapper(torch.nn.Module):
    """The encoder runs once for each source, and the decoder once for each target."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model: Any = model

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        decoder_input_ids: torch.Tensor,
        source_of_row: torch.Tensor,
    ) -> torch.Tensor:
        assume_same_sizes(input_ids.shape, attention_mask.shape)
        assume_same_sizes(decoder_input_ids.shape[:1], source_of_row.shape)
        encoded = self.model.get_encoder()(input_ids=input_ids, attention_mask=attention_mask)
        encoded["last_hidden_state"] = encoded.last_hidden_state.index_select(0, source_of_row)
        inputs = {
            "attention_mask": attention_mask.index_select(0, source_of_row),
            "decoder_input_ids": decoder_input_ids,
        }
        if isinstance(self.model, transformers.EncoderDecoderModel):  # given labels, it hides the decoder's padding
            inputs["decoder_attention_mask"] = (decoder_input_ids != self.model.config.pad_token_id).long()
        return self.model(encoder_outputs=encoded, **inputs).logits


def observe(model: torch.nn.Module) -> Behaviour:
    vocab_size, _ = behaviour.vocab_sizes(model, behaviour.probe(Wrapper(model)))
    own_loss.refuse_unless_cross_entropy(model)
    encoder = model.get_encoder()  # type: ignore[operator]
    tables = (module for module in encoder.modules() if isinstance(module, torch.nn.Embedding))
    source_vocab_size = getattr(next(tables, None), "num_embeddings", vocab_size)
    if source_vocab_size != vocab_size:
        raise OnnxLossError(
            f"{type(model).__name__} has {source_vocab_size:,} ids for sources and {vocab_size:,} for targets. "
            "Only a model with one vocabulary size for both can be exported."
        )
    return Behaviour(vocab_size, vocab_size, task_facts=_how_labels_are_shifted(model))


def example(ids: torch.Tensor, _: Behaviour) -> dict[str, Any]:
    """No two of its axes have one size, or the trace could take them for one."""
    sources, length = ids.shape
    source_of_row = torch.arange(sources + 1) % sources
    targets = ids[source_of_row, : max(length - 2, 2)].clone()
    mask = torch.ones_like(ids)
    return {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": targets, "source_of_row": source_of_row}


def context_length(model: torch.nn.Module) -> int | None:
    """The most tokens that both a source and a target may have."""
    parts = (model, model.get_encoder(), model.get_decoder())  # type: ignore[operator]
    lengths = [getattr(getattr(part, "config", None), key, None) for part in parts for key in _LENGTH_KEYS]
    lengths += [inspection.longest_with_full_attention(model), *map(inspection.positions_after_padding, parts)]
    return min(filter(None, lengths), default=None)


def _how_labels_are_shifted(model: Any) -> dict[str, Any]:
    """`decoder_start_id` and `pad_token_id`, from the ids that the model hands to its own decoder."""
    seen: list[torch.Tensor | None] = []

    def note(_: torch.nn.Module, args: Any, kwargs: Any) -> None:
        seen.append(args[0] if args else kwargs.get("input_ids"))

    labels = inspection.valid_ids(model, _LABELS)
    padding = getattr(model.config, "pad_token_id", None) or 0
    labels[labels == padding] = abs(padding - 1)  # mBART would take such a label for padding
    last_labels = [int(row[row != IGNORE][-1]) for row in labels]
    with model.get_decoder().register_forward_pre_hook(note, with_kwargs=True):
        model(input_ids=labels.clamp(min=0), labels=labels)
    ids = seen[0] if seen else None
    if ids is not None and ids.shape == labels.shape:
        starts, pad_id = ids[:, 0].tolist(), int(ids[0, -1])
        is_shifted = torch.equal(ids[:, 1:], labels.masked_fill(labels == IGNORE, pad_id)[:, :-1])
        if is_shifted and (starts[0] == starts[1] or starts == last_labels):
            return {"decoder_start_id": starts[0] if starts[0] == starts[1] else None, "pad_token_id": pad_id}
    raise OnnxLossError(
        f"{type(model).__name__} does not make its decoder's ids by shifting the labels, so `labels` alone do not "
        "define its loss. Use another model."
    )


RECIPE = Recipe(
    task=seq2seq.TASK,
    auto_class=lambda *_: transformers.AutoModelForSeq2SeqLM,
    observe=observe,
    context_length=context_length,
    prepare_tokenizer=seq2seq_tokenizer.prepare,
    save_tokenizer=seq2seq_tokenizer.save_forms,
    wrapper=Seq2SeqWrapper,
    example=example,
    axes=[["sources", "sequence"], ["sources", "sequence"], ["batch", "target"], ["batch"]],
    mark_token_sets=token_sets.mark_all_steps,
    shortcut=Shortcut({"whole_rows": True}, "Sources are never padded"),
    answer_row=own_loss.answer_row,
)
