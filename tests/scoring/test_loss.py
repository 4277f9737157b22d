"""What `.loss` takes and refuses."""

import numpy as np
import pytest
import torch

import onnxloss
from support import tiny, truth

ROWS = [[5, 6, 7, 8, 2], [9, 10, 2]]


def expected(made):
    return np.concatenate([truth.losses(made.torch, row) for row in ROWS]).mean()


@pytest.mark.parametrize(
    "convert", [list, lambda x: np.array(x, np.int32), lambda x: np.array(x, np.uint16), torch.tensor]
)
def test_a_final_eos_counts_and_eos_padding_does_not(gpt2, convert):
    ids, mask = [ROWS[0], [*ROWS[1], 2, 2]], [[1] * 5, [1, 1, 1, 0, 0]]
    found = gpt2.model.loss(
        input_ids=convert(ids), attention_mask=convert(mask), labels=None, past=None, use_cache=None
    )
    assert (found.loss, found.token_count) == (pytest.approx(expected(gpt2), abs=1e-5), 6)


@pytest.mark.parametrize("rows", [ROWS, [torch.tensor(row, dtype=torch.int16) for row in ROWS]])
def test_ragged_rows(gpt2, rows):
    assert gpt2.model.loss(input_ids=rows, labels=rows).loss == pytest.approx(expected(gpt2), abs=1e-5)


def test_what_a_tokenizer_gives(gpt2):
    batch = gpt2.words("the cat sat", return_token_type_ids=True, return_offsets_mapping=True)
    assert gpt2.model.loss(**batch).loss == pytest.approx(truth.losses(gpt2.torch, batch.input_ids).mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": [[1, 2], [3, tiny.VOCABULARY]]}, "input_ids at row 1, column 1 is 320, .* 320 ids"),
        ({"input_ids": [[1, 2]], "labels": [[1, -1]]}, "labels at row 0, column 1 is -1, .* 320 ids"),
        ({"input_ids": [[1] * (tiny.CONTEXT + 1)]}, "column 160 is 160, .* 160 positions"),
        ({"input_ids": [[1, 2]], "position_ids": [[0, 999]]}, "column 1 is 999, .* 160 positions"),
        ({"input_ids": [[1.5, 2]]}, "whole numbers"),
        ({"input_ids": "text"}, "whole numbers"),
        ({"input_ids": [[[1, 2]]]}, "shape"),
        ({"input_ids": [[1, 2]], "labels": [[2]]}, "must match"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1, 2]]}, "only 0 and 1"),
        ({"input_ids": [[1, 2]], "past_key_values": [1]}, "cannot honour past_key_values"),
        ({"labels": [[1, 2]]}, "no input_ids"),
    ],
)
def test_bad_batches_are_named(gpt2, batch, message):
    with pytest.raises(onnxloss.OnnxLossError, match=message):
        gpt2.model.loss(**batch)
