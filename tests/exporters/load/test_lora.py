"""Adapters that peft saved, against the model that peft had in memory."""

import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

import onnxloss
from support import damage, tiny, truth

TEXT = "the cat sat on the mat"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::peft")]


def adapt(base, words=None, config=peft.LoraConfig, **settings):
    """As after training: each trainable weight is random. `words` has the added tokens, if any."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    if words is not None:
        model.resize_token_embeddings(tiny.VOCABULARY + 2)
    return as_if_trained(peft.get_peft_model(model, config(task_type="CAUSAL_LM", **settings)))


def as_if_trained(adapted):
    generator = torch.Generator().manual_seed(2)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return adapted.eval()


def with_added_tokens():
    words = tiny.tokenizer()
    words.add_tokens([f"<filler{number}>" for number in range(tiny.VOCABULARY - len(words))])
    words.add_tokens(["<user>", "<bot>"])
    return words


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (False, {"target_modules": "all-linear", "modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        (True, {"target_modules": ["q_proj", "embed_tokens"], "use_rslora": True}),
        (True, {"target_modules": ["up_proj"], "use_dora": True, "trainable_token_indices": [320, 321]}),
    ],
    ids=["saved modules", "an adapter on one of a tied pair", "DoRA and trainable tokens"],
)
def test_an_adapter_with_added_tokens_on_a_bf16_base_equals_peft(tied, settings, cli, tmp_path):
    base = tiny.model("llama", tie_word_embeddings=tied, num_hidden_layers=1)
    base.bfloat16().save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    adapted = adapt(tmp_path / "base", words := with_added_tokens(), **settings)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    words.save_pretrained(tmp_path / "adapter")

    loaded = onnxloss.load(onnxloss.export(tmp_path / "adapter", tmp_path / "out"))
    assert truth.worst_error(adapted, loaded) < 1e-4
    ids = words("<user>the cat<bot> sat").input_ids
    assert {320, 321} < set(ids)
    assert loaded.perplexity("<user>the cat<bot> sat").nll == pytest.approx(truth.losses(adapted, ids).sum(), abs=1e-4)
    assert b"lora_" not in (loaded.folder / "model.onnx").read_bytes()
    report = cli("check", loaded.folder, "--max-length", 8, "--json").json()
    assert report["passed"] and "weights" not in str(report["notes"])


def test_an_adapter_on_the_hub_is_checked_against_the_commits_that_were_exported(gpt2, mistral, hub, cli, tmp_path):
    hub.push("team/base", gpt2.source)
    adapted = adapt("team/base", fan_in_fan_out=True)
    adapted.save_pretrained(tmp_path / "adapter")
    hub.push("team/adapter", tmp_path / "adapter", revision="step-100", subfolder="last")
    cli("export", "team/adapter", "--revision", "step-100", "--subfolder", "last", "-o", tmp_path / "out")
    expected = truth.losses(adapted, gpt2.words(TEXT).input_ids).mean()
    assert onnxloss.load(tmp_path / "out").perplexity(TEXT).loss == pytest.approx(expected, abs=1e-5)

    hub.push("team/base", mistral.source)
    hub.push("team/adapter", mistral.source, revision="step-100", subfolder="last")
    shutil.rmtree(tmp_path / "hub-cache")
    assert onnxloss.check(tmp_path / "out", max_length=8).passed


@pytest.fixture
def adapter(mistral, tmp_path):
    adapt(mistral.source, target_modules=["q_proj"]).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_a_base_that_has_moved_is_named_with_base(mistral, adapter, cli, tmp_path):
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    moved = {"base_model_name_or_path": str(tmp_path / "gone")}
    damage.edit_json(adapter / "adapter_config.json", lambda config: config.update(moved))
    assert "Say where it is with --base" in cli("perplexity", adapter, "--text", TEXT, status=2).err
    found = cli("perplexity", adapter, "--base", mistral.source, "--text", TEXT, "--json").json()
    assert found["loss"] == pytest.approx(truth.losses(theirs, mistral.words(TEXT).input_ids).mean(), abs=1e-5)


def test_an_adapter_never_loads_in_part(gpt2, adapter, cli, tmp_path):
    export = ("export", adapter, "-o", tmp_path / "out")
    assert "does not fit its base" in cli(*export, "--base", gpt2.source, status=2).err
    weights = safetensors.torch.load_file(file := adapter / "adapter_model.safetensors")
    safetensors.torch.save_file({name: x.clone() for name, x in weights.items() if "layers.1" not in name}, file)
    assert "lacks weights for" in cli(*export, status=2).err


def test_added_tokens_never_get_random_embeddings(mistral, cli, tmp_path):
    adapted = adapt(mistral.source, with_added_tokens(), target_modules=["q_proj"], modules_to_save=["embed_tokens"])
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert "would be random" in cli("export", tmp_path / "adapter", "-o", tmp_path / "out", status=2).err


def test_learnt_tokens_before_the_text_are_refused(mistral, cli, tmp_path):
    adapt(mistral.source, config=peft.PromptTuningConfig, num_virtual_tokens=2).save_pretrained(tmp_path / "adapter")
    assert "before the text" in cli("export", tmp_path / "adapter", "-o", tmp_path / "out", status=2).err


def test_an_adapter_that_rewrites_a_bf16_base_and_lies_beside_it(cli, tmp_path):
    place = tmp_path / "run" / "last"
    tiny.model("llama", num_hidden_layers=1).bfloat16().save_pretrained(place)
    (adapted := adapt(place, target_modules=["q_proj"], init_lora_weights="olora")).save_pretrained(place)
    export = ("export", tmp_path / "run", "--subfolder", "last", "-o", tmp_path / "out")
    assert "pass the same folder as --base" in cli(*export, status=2).err
    cli(*export, "--base", place)
    assert truth.worst_error(adapted, onnxloss.load(tmp_path / "out")) < 1e-4
    assert onnxloss.check(tmp_path / "out", max_length=8).passed


def test_merged_weights_beside_their_adapter_are_not_adapted_twice(mistral, adapter, tmp_path):
    peft.AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload().save_pretrained(adapter)
    with pytest.raises(onnxloss.OnnxLossError, match=r"move adapter_config.json out.* --base"):
        onnxloss.export(adapter, tmp_path / "out")


@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["q_proj"], "lora_bias": True}, {"config": peft.LNTuningConfig, "target_modules": ["norm"]}],
    ids=["a bias that cannot be merged", "tuned norms"],
)
def test_an_adapter_that_is_no_sum_of_matrices_equals_peft(settings, mistral, tmp_path):
    (adapted := adapt(mistral.source, **settings)).save_pretrained(tmp_path / "adapter")
    assert truth.worst_error(adapted, onnxloss.load(onnxloss.export(tmp_path / "adapter", tmp_path / "out"))) < 1e-4


def test_an_adapter_of_a_multimodal_class_equals_peft(tmp_path):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    tiny.model("qwen3_5", transformers.AutoModelForImageTextToText, vision_config=vision).save_pretrained(
        tmp_path / "b"
    )
    base = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(tmp_path / "b", attn_implementation="eager")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj", "qkv"])
    (adapted := as_if_trained(peft.get_peft_model(base, config))).save_pretrained(tmp_path / "adapter")
    assert truth.worst_error(adapted, onnxloss.load(onnxloss.export(tmp_path / "adapter", tmp_path / "out"))) < 2e-4


def test_a_masked_models_adapter_is_judged_by_its_weights_and_not_its_label(bert, tmp_path):
    def saved(loader, label):
        adapted = peft.get_peft_model(loader.from_pretrained(bert.source), peft.LoraConfig(task_type=label))
        as_if_trained(adapted).save_pretrained(tmp_path / "adapter")
        return adapted.get_base_model()

    adapted = saved(transformers.BertForMaskedLM, "FEATURE_EXTRACTION")
    assert truth.worst_error(adapted, onnxloss.load(onnxloss.export(tmp_path / "adapter", tmp_path / "out"))) < 1e-4
    saved(transformers.BertModel, "FEATURE_EXTRACTION")
    with pytest.raises(onnxloss.OnnxLossError, match=r"trained on BertModel.*--allow untrained-head"):
        onnxloss.export(tmp_path / "adapter", tmp_path / "out")
    saved(transformers.BertForQuestionAnswering, "QUESTION_ANS")
    with pytest.raises(onnxloss.OnnxLossError, match="trained to find answers"):
        onnxloss.export(tmp_path / "adapter", tmp_path / "out")


@pytest.mark.parametrize("start", ["pissa_niter_4", "corda", "lora_ga"])
def test_a_start_that_cannot_be_repeated_is_refused(start, adapter, tmp_path):
    damage.edit_json(adapter / "adapter_config.json", lambda config: config.update(init_lora_weights=start))
    with pytest.raises(onnxloss.OnnxLossError, match="path_initial_model_for_weight_conversion"):
        onnxloss.export(adapter, tmp_path / "out")


def test_pefts_conversion_of_a_random_start_is_a_fix(mistral, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa_niter_4")
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(mistral.source), config)
    adapted.peft_config["default"].init_lora_weights = True
    adapted.save_pretrained(start := str(tmp_path / "start"))
    as_if_trained(adapted).save_pretrained(tmp_path / "adapter", path_initial_model_for_weight_conversion=start)
    assert truth.worst_error(adapted, onnxloss.load(onnxloss.export(tmp_path / "adapter", tmp_path / "out"))) < 1e-4


def test_a_setting_that_peft_does_not_know_is_refused_if_it_is_in_use(adapter, tmp_path):
    settings = {"use_new_scaling": True, "use_other_scaling": False, "new_config": None}
    damage.edit_json(adapter / "adapter_config.json", lambda config: config.update(settings))
    with pytest.raises(onnxloss.OnnxLossError, match=r"peft ignores use_new_scaling in .*--allow adapter-settings"):
        onnxloss.export(adapter, tmp_path / "out")
