"""What each id adds to a text, where bytes are cut apart, against the tokenizer's own decoding."""

import numpy as np
import pytest

from onnxloss.scoring.generation.stopping import Stopping
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import ModelFacts
from support import tokenizer_family as family


@pytest.fixture(params=["bytes", "fallback", "fallback, legacy", "unigram", "word pieces"])
def tokenizer(request, tmp_path):
    return Tokenizer(family.write(request.param, tmp_path) / "tokenizer.json", ModelFacts(1000, None))


@pytest.mark.parametrize("text", ["the 下雪\n the cat", "caf\ufffd", "a\ufffd\ufffd the", "下" * 9 + " cat"])
def test_they_join_to_the_decoded_text(tokenizer, text):
    ids = tokenizer.split(text).ids
    assert "".join(tokenizer.spellings(ids, is_finished=True)) == tokenizer.decode(ids)
    assert b"".join(map(tokenizer.bytes_of, ids.tolist())).decode().strip() == tokenizer.decode(ids)


def test_a_stray_byte_takes_no_text_with_it(tokenizer):
    before, after = (tokenizer.split(text).ids for text in ("a下", "is the cat"))
    stray = before[-1:] if "\ufffd" in tokenizer.text_of(before[-1]) else before[:0]
    assert "".join(tokenizer.spellings(np.concatenate([before, stray, after]))).endswith("is the cat")


def test_a_stop_is_found_after_characters_of_several_tokens(tokenizer):
    ids = tokenizer.split("the 下雪雨雨\n0").ids.tolist()
    stops = Stopping(tokenizer, [], ["0"])
    assert [stops(ids[:length]) for length in range(1, len(ids) + 1)] == [False] * (len(ids) - 1) + [True]
