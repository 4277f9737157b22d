"""The peers that score token ids, behind one interface.

Each function takes a model's name and "fp32" or "int8", and yields the engine at the settings worth trying, each as
(settings, score). `score(texts, batch_size)` takes arrays of token ids, and gives the summed loss of all but each
one's first token.
"""

import contextlib
import ctypes
import functools
import itertools
import logging
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks import peers
from onnxloss.runtime import installation
from support import ggufs

CORES = installation.cores()


def pytorch(name, precision):
    assert precision == "fp32"
    yield "", functools.partial(peers.summed_whole, peers.pytorch(name))


def stock_export(name, precision):
    assert precision == "fp32"
    yield "", functools.partial(peers.summed_whole, peers.stock(name))


def ctranslate2(name, precision):
    import ctranslate2

    folder = peers.WORK / Path(name).name / "ctranslate2"
    if not (folder / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(name).convert(folder, quantization="float32", force=True)
    words = transformers.AutoTokenizer.from_pretrained(name)
    for at_once in sorted({1, CORES}):
        generator = ctranslate2.Generator(
            str(folder),
            compute_type={"fp32": "float32", "int8": "int8"}[precision],
            inter_threads=at_once,
            intra_threads=CORES // at_once,
        )

        def score(texts, batch_size, generator=generator):
            tokens = [words.convert_ids_to_tokens(ids.tolist()) for ids in texts]
            results = generator.score_batch(tokens, max_batch_size=batch_size, max_input_length=0)
            assert [len(result.log_probs) for result in results] == [len(ids) - 1 for ids in texts]
            return -sum(sum(result.log_probs) for result in results)

        yield f"{at_once} at once", score


def openvino(name, precision):
    """On the stock export. It takes bf16 by itself where the CPU has that, which only the race in int8 allows."""
    import nncf
    import openvino

    core = openvino.Core()
    model = core.read_model(peers.stock_file(name))
    if precision == "int8":
        nncf.set_log_level(logging.ERROR)
        with contextlib.redirect_stdout(None):
            model = nncf.compress_weights(model)
    has_bf16 = precision == "int8" and "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    for hint, at_once in itertools.product(["f32", "bf16"][: 1 + has_bf16], sorted({1, CORES})):
        settings = {"INFERENCE_PRECISION_HINT": hint, "NUM_STREAMS": at_once, "INFERENCE_NUM_THREADS": CORES}
        queue = openvino.AsyncInferQueue(core.compile_model(model, "CPU", settings), at_once)

        def score(texts, batch_size, queue=queue):
            sums = []
            queue.set_callback(lambda request, count: sums.append(request.get_output_tensor(0).data.item() * count))
            for batch, count in peers.padded([(ids, 1) for ids in texts], batch_size):
                queue.start_async(batch, count)
            queue.wait_all()
            return sum(sums)

        yield f"{at_once} at once" + (", bf16" if hint == "bf16" else ""), score


def llama_cpp(name, precision):
    """Through its C interface, since llama-perplexity scores only the second half of each window."""
    import llama_cpp

    llama_cpp.llama_backend_init()
    llama_cpp.llama_log_set(_SILENCE, None)
    settings = llama_cpp.llama_model_default_params()
    # In llama-cpp-python 0.3.38, the AMX kernels crash on gpt2's Q8_0 weights.
    avoids_amx = precision == "int8" and b"AMX_INT8 = 1" in llama_cpp.llama_print_system_info()
    settings.use_extra_bufts = not avoids_amx
    model = llama_cpp.llama_model_load_from_file(bytes(_gguf(name, precision)), settings)
    yield "flash attention" + (", no AMX" if avoids_amx else ""), _LlamaContext(model).score


_SILENCE = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


def _gguf(name, precision):
    path = peers.WORK / Path(name).name / f"{precision}.gguf"
    if not path.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        writer = ggufs.start(model, path)
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(model.config.vocab_size)
        ggufs.finish(writer, model, in_q8=precision == "int8")
    return path


class _LlamaContext:
    """The texts of a batch are fed end to end, STEP tokens at a time, with no padding.

    Without flash attention it is slower on short and long texts alike, and steps of 128 are no faster.
    """

    STEP = 512
    MOST_TOKENS, MOST_TEXTS = 8192, 64  # of one batch

    def __init__(self, model):
        import llama_cpp

        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.kv_unified = self.MOST_TOKENS, self.MOST_TEXTS, True
        settings.n_batch = settings.n_ubatch = self.STEP
        settings.n_threads = settings.n_threads_batch = CORES
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self.llama = llama_cpp
        self.context = llama_cpp.llama_init_from_model(model, settings)
        self.batch = llama_cpp.llama_batch_init(self.STEP, 0, 1)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def score(self, texts, batch_size):
        total = 0.0
        for start in range(0, len(texts), batch_size):
            self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), False)
            tokens = [
                (text, position, token, target)
                for text, ids in enumerate(texts[start : start + batch_size])
                for position, (token, target) in enumerate(itertools.pairwise(ids.tolist()))
            ]
            total += sum(self._feed(tokens[first : first + self.STEP]) for first in range(0, len(tokens), self.STEP))
        return total

    def _feed(self, tokens):
        batch = self.batch
        batch.n_tokens = len(tokens)
        for index, (text, position, token, _) in enumerate(tokens):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, True
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, text
        if status := self.llama.llama_decode(self.context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        logits = np.ctypeslib.as_array(self.llama.llama_get_logits(self.context), (len(tokens), self.vocab_size))
        targets = torch.tensor([target for *_, target in tokens])
        # A few rows at a time, so that the log-probabilities stay in the processor's cache.
        parts = zip(torch.from_numpy(logits).split(16), targets.split(16), strict=True)
        return sum(torch.nn.functional.cross_entropy(*part, reduction="sum").item() for part in parts)
