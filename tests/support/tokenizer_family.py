"""Small tokenizers of each common kind, with the oddities that real ones have, and a model for any vocabulary."""

import json

import numpy as np
import onnx
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIAL = ["<unk>", "<s>", "</s>", "<x>"]
CONTEXT = 128
_WORDS = "the cat sat on the mat. The capital is Paris, and it was raining there; é 12"
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def byte_level(prefix_space=False):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(prefix_space), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([_WORDS, "下 下 下雪"], trainer)  # some tokens hold parts of two characters
    return backend


def _pieces():
    """The vocabulary and merges that BPE finds for words with a ▁ in front."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.train_from_iterator([_WORDS], trainers.BpeTrainer(show_progress=False))
    model = json.loads(backend.to_str())["model"]
    return list(model["vocab"]), list(map(tuple, model["merges"]))


def byte_fallback(legacy=False):
    pieces, merges = _pieces()
    vocabulary = {piece: index for index, piece in enumerate(SPECIAL + _BYTES + pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


def unigram():
    scored = [(piece, -5 - 0.01 * index) for index, piece in enumerate(SPECIAL + _pieces()[0] + list("qxz0\n"))]
    backend = tokenizers.Tokenizer(models.Unigram(scored, unk_id=0))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return backend


def word_piece():
    letters = list("abcdefghijklmnopqrstuvwxyz0123456789")
    pieces = [*SPECIAL, *letters, *(f"##{letter}" for letter in letters), *".,;", "the", "cat", "paris", "##at"]
    backend = tokenizers.Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="<unk>"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece(cleanup=False)
    return backend


_NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
# How to make it, what it adds, its tokenizer_config.json, and its special_tokens_map.json.
MEMBERS = {
    "bytes": (byte_level, "$A", _NAMED, None),
    "bytes, both ends, trimmed": (lambda: byte_level(prefix_space=True), "roberta", _NAMED, None),
    "bytes, dropout": (byte_level, "$A </s>", {"eos_token": "</s>", "split_special_tokens": True}, None),
    "fallback": (byte_fallback, "<s> $A", {**_NAMED, "add_bos_token": False, "add_eos_token": True}, None),
    "fallback, legacy": (lambda: byte_fallback(legacy=True), "<s> $A </s>", {"bos_token": "<x>"}, _NAMED),
    "unigram": (unigram, "<x> <s> $A </s> <x>", {**_NAMED, "added_tokens_decoder": {}}, {"bos_token": "<x>"}),
    "word pieces": (word_piece, "<x> $A </s>", {"eos_token": {"content": "</s>", "__type": "AddedToken"}}, None),
}


def write(name, folder):
    """Each is saved with the truncation and padding that a trainer leaves on."""
    make, template, config, special_tokens_map = MEMBERS[name]
    backend = make()
    backend.add_special_tokens(SPECIAL)
    if template == "roberta":
        backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    else:
        special_ids = [(token, index) for index, token in enumerate(SPECIAL)]
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=special_ids)
    if "dropout" in name:
        backend.model.dropout = 0.5
    backend.enable_truncation(3)
    backend.enable_padding(length=9, pad_id=2, pad_token="</s>")
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **config}))
    if special_tokens_map is not None:
        (folder / "special_tokens_map.json").write_text(json.dumps(special_tokens_map))
    return folder


class Model(torch.nn.Module):
    """Each token sees the sum of those up to it."""

    def __init__(self, vocabulary):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.table = torch.nn.Parameter(torch.randn(vocabulary, 4, generator=generator) * 0.4)
        self.head = torch.nn.Parameter(torch.randn(4, vocabulary, generator=generator))

    def forward(self, ids):
        return self.table[ids].cumsum(1).tanh() @ self.head

    def losses(self, ids):
        ids = torch.tensor(ids, dtype=torch.int64)
        logits = self(ids[None])[0, :-1].detach()
        return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").double().numpy()

    def write(self, folder):
        """As ONNX, beside a config whose BOS and EOS are not the tokenizer's."""
        graph = onnx.parser.parse_model(
            """<ir_version: 7, opset_import: ["": 17]> model (int64[b, s] input_ids) => (float[b, s, v] logits) {
                axis = Constant<value = int64 {1}>()  embedded = Gather(table, input_ids)
                sums = CumSum(embedded, axis)  hidden = Tanh(sums)  logits = MatMul(hidden, head) }"""
        )
        for name, weight in self.named_parameters():
            graph.graph.initializer.append(onnx.numpy_helper.from_array(np.array(weight.detach().numpy()), name))
        folder.mkdir(exist_ok=True)
        onnx.save(graph, folder / "model.onnx")
        (folder / "config.json").write_text(json.dumps({"n_positions": CONTEXT, "bos_token_id": 7, "eos_token_id": 8}))
        return folder / "model.onnx"
