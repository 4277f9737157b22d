"""The real onnxruntime-gpu, on CUDA libraries that compute nothing. tests/standin says what that can show."""

import functools
import json

import pytest
from filelock import FileLock

import onnxloss
import standin
from support import lowerings, tiny

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not standin.IS_BUILT, reason=standin.MISSING)]

# The heads, vocabularies and contexts of real models. They have two layers, and a narrow residual stream.
SHAPES = {
    "gpt2": {"n_embd": 128, "n_head": 2, "vocab_size": 50_257, "n_positions": 1024},
    "llama": {
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "vocab_size": 151_936,
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": True,
    },
    "gemma2": {
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 1000,
        "max_position_embeddings": 8192,
    },
}
NAMES = [f"{model_type}-{precision}" for model_type in SHAPES for precision in ("fp32", "fp16")]
FLASH, EFFICIENT = "flash", "memory-efficient"
# The attention kernels for long texts, for texts of mixed lengths, and for choices behind one context. A soft cap has
# a kernel only in fp16 and without a mask.
KERNELS = {
    "gpt2-fp32": [[EFFICIENT], [EFFICIENT], [EFFICIENT]],
    "gpt2-fp16": [[FLASH], [FLASH, EFFICIENT], [EFFICIENT]],
    "llama-fp32": [[EFFICIENT], [EFFICIENT], [EFFICIENT]],
    "llama-fp16": [[FLASH], [FLASH, EFFICIENT], [EFFICIENT]],
    "gemma2-fp32": [[], [], []],
    "gemma2-fp16": [[FLASH], [FLASH], []],
}
JOBS = ["long", "mixed", "choices", "ranks"]
MIB = 2**20


@pytest.fixture(scope="session")
def shaped(shared):
    """The folder that holds each of NAMES."""
    root = shared / "shaped"
    with FileLock(shared / "shaped.lock"):
        for model_type, sizes in SHAPES.items():
            if not (fp32 := root / f"{model_type}-fp32").exists():
                onnxloss.export(tiny.model(model_type, **sizes), fp32, tokenizer=tiny.tokenizer())
                lowerings.in_fp16(fp32, root / f"{model_type}-fp16")
    return root


@pytest.fixture(scope="session")
def seen(shaped):
    """What standin/dry_run.py saw of a model on a GPU. Any warning, as of a heavy node on the CPU, fails it."""

    @functools.cache
    def on(gpu):
        report = shaped / f"{gpu}.json"
        with FileLock(shaped / f"{gpu}.lock"):
            if not report.exists():
                report.write_text(dry_run(*(shaped / name for name in NAMES), gpu=gpu))
        return json.loads(report.read_text())

    return lambda name, gpu: on(gpu)[name]


def dry_run(*folders, **settings):
    result = standin.run("-m", "standin.dry_run", *folders, **settings)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize("gpu", ["A100", "H100"])
@pytest.mark.parametrize("name", NAMES)
def test_kernels_launches_shapes_and_memory(seen, name, gpu):
    found = seen(name, gpu)
    assert [found[job]["attention"] for job in JOBS[:3]] == KERNELS[name]
    assert all(found[job]["launches"] > 0 and found[job]["bad_launches"] == 0 for job in JOBS)
    assert max(found[job]["peak_bytes"] for job in JOBS) < 2048 * MIB

    mixed = found["mixed"]  # 1,500 texts of 2 to 2,000 tokens
    assert len({tuple(shape) for shape in mixed["shapes"]}) <= 25 < len(mixed["shapes"])
    assert all(width % 16 == 0 for _, width in mixed["shapes"])
    fed = sum(rows * width for rows, width in mixed["shapes"])
    assert mixed["padding"] < 0.15 * fed
    assert mixed["downloaded_bytes"] <= 5 * mixed["targets"]  # a loss and a flag for each: no logits, no hidden states


@pytest.mark.parametrize("name", ["llama-fp32", "llama-fp16"])
def test_a_tied_embedding_is_held_once(seen, shaped, name):
    stored = (shaped / name / "model.onnx.data").stat().st_size
    assert seen(name, "A100")["load"]["peak_bytes"] == pytest.approx(stored, rel=0.02)


def test_masked_and_encoder_decoder_models(bert, t5, exported, tmp_path):
    folders = []
    for made in (bert, t5):
        int8 = exported(made.torch.config.model_type, task=made.model.task, precision="int8")
        folders += [made.folder, lowerings.in_fp16(made.folder, tmp_path / made.model.task), int8.folder]
    report = json.loads(dry_run(*folders, gpu="H100"))
    assert len(report) == 6
    for found in (own["texts"] for own in report.values()):
        assert found["launches"] > 0 and found["bad_launches"] == 0
        assert found["downloaded_bytes"] <= 33 * found["targets"]  # the figures of each, and no hidden states
        assert found["syncs"] <= 6 * len(found["shapes"])


def test_classifiers(classifier, tagger, reward, exported):
    folders = [made.folder for made in (classifier, tagger, reward)]
    folders += [exported("bert", task="classification", precision=name).folder for name in ("fp16", "int8")]
    report = json.loads(dry_run(*folders, gpu="H100"))
    assert len(report) == 5
    for found in (own["texts"] for own in report.values()):
        assert found["launches"] > 0 and found["bad_launches"] == 0
        assert found["syncs"] <= 6 * len(found["shapes"])


def test_the_host_waits_for_no_layer(seen):
    """It waits twice for each run of a session. Gemma 2's small vocabulary takes one run of the head a batch."""
    assert [seen(name, "A100")["choices"]["syncs"] for name in NAMES] == [4] * len(NAMES)
    causal = seen("gemma2-fp16", "A100")["long"]
    assert causal["syncs"] == 4 * len(causal["shapes"])


def test_sinks_get_flash_unless_it_would_split_the_keys():
    code = """
from onnxloss.jobs import doctor
from onnxloss.options.models import RunOptions
from standin import device
for length in (2100, 600):
    doctor._TRIAL_LENGTHS = [length]
    device.reset()
    doctor._trial_losses("fp16", [RunOptions(provider="cuda")])
    print(device.launches_of("flash_fwd") - device.launches_of("combine"))
"""
    result = standin.run("-W", "error", "-c", code, gpu="H100")
    assert result.stdout.split() == ["2", "1"], result.stderr  # of two layers, the second has sinks


def test_a_gpu_without_flash_keeps_soft_caps_and_sinks_out_of_the_kernel(shaped):
    found = json.loads(dry_run(shaped / "llama-fp16", shaped / "gemma2-fp16", gpu="T4"))
    assert [found[name]["long"]["attention"] for name in ("llama-fp16", "gemma2-fp16")] == [[EFFICIENT], []]


def test_a_masked_kernel_takes_rows_of_any_width(tmp_path):
    """Past its rotary switch a row is not padded, and past its window it takes a mask."""
    fp32 = onnxloss.export(tiny.model("phi3", **tiny.LONGROPE, sliding_window=20), tmp_path / "fp32")
    code = """
import sys
from standin import device, dry_run
for model in map(dry_run.load, sys.argv[1:]):
    device.reset()
    for width in range(48, 54):
        model.loss([list(range(width))])
    print(device.attention_kernels())
"""
    result = standin.run("-c", code, fp32, lowerings.in_fp16(fp32, tmp_path / "fp16"), gpu="T4")
    assert result.stdout.splitlines() == [str([EFFICIENT])] * 2 and "aligned" not in result.stderr, result.stderr


def test_int8_runs_its_products_on_the_gpu(tmp_path):
    """The last tile is as wide as GPT-2's, which is no multiple of 4."""
    model = tiny.model("gpt2", vocab_size=2048 + 1105)
    folder = onnxloss.export(model, tmp_path / "int8", tokenizer=tiny.tokenizer(), precision="int8")
    found = json.loads(dry_run(folder))[folder.name]
    assert found["load"]["peak_bytes"] > 0 and all(found[job]["bad_launches"] == 0 for job in JOBS)


def test_experts_and_model_onnx_have_kernels(exported):
    """Opened and not run, since the shapes in a mixture of experts depend on computed values."""
    code = """
import sys, warnings, onnxloss
from onnxloss.options.models import RunOptions
from onnxloss.runtime.session import Session
warnings.filterwarnings("error", ".*to the CPU")
for folder in sys.argv[1:]:
    Session(onnxloss.load(folder, "cuda", allow="provider-mismatch").folder / "model.onnx", RunOptions(provider="cuda"))
"""
    made = [exported("gpt2"), exported("gpt_oss"), exported("mixtral", precision="fp16")]
    result = standin.run("-c", code, *(model.folder for model in made))
    assert result.returncode == 0, result.stderr


def test_the_stand_in_sees_an_unfused_kernel_and_an_impossible_launch(gpt2):
    code = """
import sys, ctypes, onnxloss
from standin import device
model = onnxloss.load(sys.argv[1], "cuda", provider_options={"sdpa_kernel": 16}, allow="provider-mismatch")
model.score("the cat sat")
class Sizes(ctypes.Structure):
    _fields_ = [(axis, ctypes.c_uint) for axis in "xyz"]
ctypes.CDLL("libcudart.so.13").cudaLaunchKernel(None, Sizes(1, 70_000, 1), Sizes(1, 1, 1))
print(device.attention_kernels(), device.counters()["bad_launches"])
"""
    result = standin.run("-c", code, gpt2.folder)
    assert result.stdout == "['unfused'] 1\n", result.stderr
