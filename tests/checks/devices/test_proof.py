"""The proof on first use, with a device that is the CPU in disguise, and goes wrong in chosen ways.

tests/runtime/backends has it on providers that are really wrong.
"""

import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import onnxloss
from onnxloss.errors import OutOfMemoryError
from onnxloss.runtime import backends
from onnxloss.runtime.backends.cpu import CPU
from onnxloss.runtime.backends.cuda import CUDA
from onnxloss.runtime.backends.others import Other
from onnxloss.runtime.backends.webgpu import WEBGPU
from onnxloss.runtime.runner import Runner
from onnxloss.store.manifest import ANSWERS_FILE, WEIGHTS_FILE
from support import truth

TEXT = "the cat sat on the mat"
FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def device(monkeypatch, tmp_path):
    """`--provider toy`. Set its `spoil`, which may change the feeds of a body or the outputs of a head in place."""
    toy = SimpleNamespace(spoil=lambda runner, values: None, runs=0, name="first")

    class Toy(Other):
        def ensure_usable(self):
            pass

        def describe_device(self, options):
            return toy.name

        def open(self, graph, settings, options, is_head):
            return CPU.open(graph, settings, options, is_head)

        def with_standard_operators(self):
            return self.with_lowering(attention=WEBGPU.lowering.attention, standard_operators=True)

    def spoiling(method):
        def spoilt(runner, *arguments):
            values = method(runner, *arguments)
            if runner.options.provider == "toy":
                toy.runs += 1
                toy.spoil(runner, values)
            return values

        return spoilt

    def run_one_slice_at_a_time(runner, batches, question):
        states = runner.run_bodies(batches)
        return [runner.run_head(own, np.arange(len(own.target_ids)), question) for own in states]

    monkeypatch.setenv("ONNXLOSS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setitem(backends._BY_NAME, "toy", Toy(**vars(CUDA) | {"name": "toy"}))
    monkeypatch.setattr(Runner, "_body_feeds", spoiling(Runner._body_feeds))
    monkeypatch.setattr(Runner, "run_head", spoiling(Runner.run_head))
    monkeypatch.setattr(Runner, "run", run_one_slice_at_a_time)
    return toy


def shifts(name, amount=1):
    def spoil(runner, values):
        if name in values:
            values[name] = ~values[name] if name == "greedy" else values[name] + amount

    return spoil


def kinds(result):
    return [notice.kind for notice in result.notices if notice.kind in ("provider-mismatch", "plainer-lowering")]


def assert_is_pytorchs(score, made):
    assert score.nll == pytest.approx(truth.losses(made.torch, made.words(TEXT).input_ids).sum(), abs=1e-4)


@pytest.mark.parametrize("name", ["mistral", "longrope", "bert", "t5"])
def test_only_the_first_load_pays(device, name, request):
    folder = request.getfixturevalue(name).folder
    assert not kinds(onnxloss.load(folder, "toy")) and device.runs > 10
    device.runs = 0
    onnxloss.load(folder, "toy", batch_tokens=100)
    assert device.runs == 0


def test_a_verdict_is_for_one_model_device_and_set_of_options(device, gpt2, mistral):
    def proves(folder, **options):
        device.runs = 0
        onnxloss.load(folder, "toy", **options)
        return device.runs > 0

    assert proves(gpt2.folder) and proves(mistral.folder) and proves(gpt2.folder, provider_options={"fast": 1})
    device.name = "second"
    assert proves(gpt2.folder) and not proves(gpt2.folder)


@pytest.mark.parametrize(
    "output", ["loss", "greedy", "rank", "entropy", "argmax", "top_ids", "top_log_probs", "set_log_probs", "log_probs"]
)
def test_each_wrong_output_is_refused(device, gpt2, output):
    device.spoil = shifts(output, 1 if output in ("rank", "argmax", "top_ids") else 0.01)
    with pytest.raises(onnxloss.OnnxLossError, match=r"right answers.*--allow provider-mismatch"):
        onnxloss.load(gpt2.folder, "toy")


def ignores_the_mask(runner, feeds):
    if "one_text_a_row" in feeds:
        feeds["one_text_a_row"] = np.array([True])


def is_wrong_on_long_rows_alone(runner, feeds):
    if runner.signature.has_causal_kernel and feeds.get("one_text_a_row") and feeds["input_ids"].shape[1] > 200:
        feeds["position_ids"] = feeds["position_ids"] * 2


def is_wrong_in_a_second_packed_row(runner, feeds):
    if runner.signature.has_causal_kernel and "subtree_ends" in feeds and not feeds["one_text_a_row"]:
        feeds["subtree_ends"] = np.repeat(feeds["subtree_ends"][:1], len(feeds["subtree_ends"]), axis=0)


@pytest.mark.parametrize("fault", [ignores_the_mask, is_wrong_on_long_rows_alone, is_wrong_in_a_second_packed_row])
def test_a_wrong_kernel_gives_way_to_standard_operators(device, chat, fault):
    device.spoil = fault
    for _ in ("when it is found", "and from the cache"):
        with pytest.warns(onnxloss.OnnxLossWarning, match="in standard operators"):
            first, _ = onnxloss.load(chat.folder, "toy").score([TEXT, "the dog ran"])
        assert_is_pytorchs(first, chat)
        assert kinds(first) == ["plainer-lowering"]


def test_what_was_allowed_stays_with_the_model_and_with_no_other(device, gpt2):
    device.spoil = shifts("loss")
    with pytest.warns(onnxloss.OnnxLossWarning, match="1 nats from PyTorch's"):
        model = pickle.loads(pickle.dumps(onnxloss.load(gpt2.folder, "toy", allow="provider-mismatch")))
    assert kinds(model.perplexity(TEXT)) == ["provider-mismatch"]
    with pytest.raises(onnxloss.OnnxLossError, match="right answers"):
        onnxloss.load(gpt2.folder, "toy")
    device.spoil = shifts("nothing")  # a new driver
    assert not kinds(onnxloss.load(gpt2.folder, "toy"))


def test_a_pickle_proves_the_device_that_it_lands_on(device, gpt2):
    pickled = pickle.dumps(onnxloss.load(gpt2.folder, "toy"))
    device.name, device.spoil = "another machine's", shifts("loss")
    with pytest.raises(onnxloss.OnnxLossError, match="right answers"):
        pickle.loads(pickled)


@pytest.mark.parametrize("stored", ["format-1/fp32", "format-1/int8", "format-1/attached", "format-2/masked"])
def test_a_folder_with_no_answers_is_compared_with_the_cpu(device, stored):
    assert not kinds(onnxloss.load(FIXTURES / stored, "toy"))
    device.name, device.spoil = "second", shifts("loss", 0.5)
    with pytest.raises(onnxloss.OnnxLossError, match="from the CPU's"):
        onnxloss.load(FIXTURES / stored, "toy")


def test_a_changed_folder_is_not_the_devices_fault(device, copy, mistral):
    (copy / WEIGHTS_FILE).write_bytes((np.fromfile(copy / WEIGHTS_FILE, np.float32) * 1.1).tobytes())
    with pytest.raises(onnxloss.OnnxLossError, match="neither toy nor the CPU"):
        onnxloss.load(copy, "toy")
    (copy / ANSWERS_FILE).write_text("{")
    with pytest.raises(onnxloss.OnnxLossError, match="answers is damaged"):
        onnxloss.load(copy, "toy")


def test_a_trial_that_found_no_room_is_made_next_time(device, chat):
    def is_full(runner, feeds):
        if "input_ids" in feeds and feeds["input_ids"].shape[1] > 200:
            raise OutOfMemoryError("Out of memory")

    device.spoil = is_full
    with pytest.warns(onnxloss.OnnxLossWarning, match="no room"):
        assert_is_pytorchs(onnxloss.load(chat.folder, "toy").score([TEXT])[0], chat)
    device.spoil = is_wrong_on_long_rows_alone
    with pytest.warns(onnxloss.OnnxLossWarning, match="two attention kernels differ"):
        onnxloss.load(chat.folder, "toy")
