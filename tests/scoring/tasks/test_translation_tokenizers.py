"""Tokenizers that treat a target otherwise than a source, or that transformers has only in Python."""

import json

import numpy as np
import pytest
import sentencepiece
import transformers

import onnxloss
from onnxloss import OnnxLossError
from onnxloss.checks.parity.cases import PROSE
from support import tiny, truth

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(unknown token|tokenizer lacks|sacremoses|tokenizer dropped)"),
]
TEXTS = ["The ferry left at six.", "  Press it:\tif ready  ", ">>fr<< the wind</s> had", "Zoë's 東京 🙂 (values)", "."]


def pieces(path, text, **settings):
    """Trains a SentencePiece model, and returns its pieces."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.splitlines()), model_prefix=path, vocab_size=64, minloglevel=2, **settings
    )
    return [line.split("\t")[0] for line in path.with_suffix(".vocab").read_text().splitlines()]


def vocabulary(path, *piece_lists):
    """As in real ones, the ids are not SentencePiece's, and some pieces are missing."""
    special = ["<pad>", "<s>", "</s>", "<unk>", ">>fr<<"]
    others = sorted({piece for own in piece_lists for piece in own} - {*special, "▁the"})
    path.write_text(json.dumps({piece: index for index, piece in enumerate(special + others)}))
    return str(path)


def marian(folder):
    known = vocabulary(
        folder / "v.json", pieces(folder / "a", PROSE[0]), pieces(folder / "b", PROSE[1] + PROSE[2] + PROSE[3])
    )
    return transformers.MarianTokenizer(str(folder / "a.model"), str(folder / "b.model"), known)


def m2m_100(folder):
    known = vocabulary(folder / "v.json", pieces(folder / "a", PROSE[0], model_type="bpe"))
    return transformers.M2M100Tokenizer(known, str(folder / "a.model"))


def mbart(folder):
    own = pieces(folder / "a", PROSE[0])[3:]
    return transformers.MBartTokenizer([(piece, -1.0) for piece in ["<s>", "<pad>", "</s>", "<unk>", *own]])


@pytest.mark.parametrize(
    ("make", "languages"),
    [
        (marian, {}),
        (m2m_100, {"src_lang": "fr", "tgt_lang": "de"}),
        (mbart, {"src_lang": "fr_XX", "tgt_lang": "de_DE"}),
    ],
)
def test_text_is_scored_as_transformers_tokenises_it(make, languages, tmp_path):
    source, model = tmp_path / "source", tiny.of_task("seq2seq", make.__name__)
    model.save_pretrained(source)
    make(tmp_path).save_pretrained(source)
    folder = onnxloss.export(source, tmp_path / "out", **languages)
    model = type(model).from_pretrained(source)  # Marian's positions are not stored
    words = transformers.AutoTokenizer.from_pretrained(source, **languages)
    pairs = list(zip(TEXTS, [*TEXTS[1:], TEXTS[0]], strict=True))
    scores = onnxloss.load(folder).score([pair[1] for pair in pairs], contexts=TEXTS, per_token=True)
    for (text, target), score in zip(pairs, scores, strict=True):
        batch = words([text], text_target=[target], return_tensors="np")
        assert [token.id for token in score.per_token] == batch["labels"][0].tolist()
        expected, _ = truth.own_token_loss(model, **batch)
        np.testing.assert_allclose([token.loss for token in score.per_token], expected[0], atol=1e-5)
    assert onnxloss.check(folder, max_length=40).passed
    (folder / "target_tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    (folder / "target.spm").write_bytes((tmp_path / "a.model").read_bytes())
    if make is not mbart:
        assert [case.name for case in onnxloss.check(folder, max_length=40).failures] == ["tokenizer"]
    (folder / "target_tokenizer.json").unlink()
    with pytest.raises(OnnxLossError, match="has no target_tokenizer"):
        onnxloss.load(folder).score(["a"], contexts=["b"])


def test_languages_are_never_guessed(tmp_path, t5):
    from onnxloss.exporters.load import hf_tokenizer
    from onnxloss.exporters.recipes import seq2seq_tokenizer

    found = hf_tokenizer.Found(mbart(tmp_path))
    assert "--src-lang and --tgt-lang" in seq2seq_tokenizer.prepare(found, None, None)[0].problem
    with pytest.raises(OnnxLossError, match=r"no language 'de'.*ar_AR"):
        seq2seq_tokenizer.prepare(found, "en_XX", "de")
    found.tokenizer.tgt_lang = "ro_RO"
    with pytest.raises(OnnxLossError, match=r"as en_XX and targets as ro_RO.*--allow guessed-language"):
        seq2seq_tokenizer.prepare(found, None, None)
    with pytest.raises(OnnxLossError, match="marks no text with a language"):
        onnxloss.export(t5.source, tmp_path / "out", tgt_lang="de")
