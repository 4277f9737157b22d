"""Quantise a tiny model with each format's own library. Each function saves a folder, and returns the truth: a
plain model with the weights that the format's own reader finds there."""

import copy
import functools
import json
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import tiny

SIZES = {"hidden_size": 64, "intermediate_size": 128, "n_inner": 128, "head_dim": 16, "moe_intermediate_size": 64}


def model(model_type="llama", **changes):
    known = tiny.config(model_type).to_dict()
    made = tiny.model(model_type, **{name: size for name, size in SIZES.items() if name in known} | changes)
    for weight in made.parameters():  # some makers save in fp16 what they leave alone
        weight.data = weight.data.half().float()
    return made


def with_weights(source, weights):
    """`source` as its quantised form computes, if nothing but the weights is rounded."""
    result = copy.deepcopy(source)
    for name, weight in weights.items():
        layer = result.get_submodule(name)
        layer.weight.data = weight.float().T if isinstance(layer, transformers.Conv1D) else weight.float()
    return result


def _by_forward(layers):
    """A layer's matrix is what it makes of the identity."""
    with torch.no_grad():
        return {
            name: (layer(torch.eye(width)) - layer(torch.zeros(1, width))).T.float()
            for name, (layer, width) in layers.items()
        }


def _stored_layers(folder, part):
    stored = load_file(folder / "model.safetensors")
    names = [name.removesuffix(f".{part}") for name in stored if name.endswith(f".{part}")]
    return {
        name: {key.removeprefix(f"{name}."): x for key, x in stored.items() if key.startswith(f"{name}.")}
        for name in names
    }


def auto_round(source, folder, form, bits=4, sym=False):
    """GPTQ, AWQ, or its own format."""
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    options = {"bits": bits, "group_size": 32, "sym": sym, "iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}
    maker = AutoRound(copy.deepcopy(source), tiny.tokenizer(), **options)
    maker.quantize()
    maker.save_quantized(str(folder), format=form)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    packing, weights = settings.get("packing_format") or form, {}
    for name, parts in _stored_layers(folder, "qweight").items():
        if "awq" in packing:
            weights[name] = dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), bits, 32).T
            continue
        groups, outputs = parts["scales"].shape
        reader = qlinear_torch_zp if "auto_gptq" in packing else qlinear_torch
        layer = reader.QuantLinear(bits, 32, groups * 32, outputs, bias=False)
        layer.qweight, layer.qzeros, layer.scales = parts["qweight"], parts["qzeros"], parts["scales"].float()
        layer.post_init()
        weights |= _by_forward({name: (layer, groups * 32)})
    return with_weights(source, weights)


def gptq(folder, zeros_of=lambda words, zeros: words(zeros), bits_of=lambda name: 4, **settings):
    """Random codes, with scattered groups and zero points of 0, neither of which auto-round writes."""
    source, random = model(), np.random.default_rng(0)
    source.save_pretrained(folder)
    stored, weights = load_file(folder / "model.safetensors"), {}
    for name in [name.removesuffix(".weight") for name in stored if name.endswith("_proj.weight")]:
        (outputs, inputs), bits = stored.pop(f"{name}.weight").shape, bits_of(name)
        codes, zeros = (random.integers(2**bits, size=size) for size in ((outputs, inputs), (inputs // 32, outputs)))
        scales = (random.uniform(0.15, 0.3, zeros.shape) / 2**bits).astype(np.float16)
        groups, words = random.permutation(np.arange(inputs, dtype=np.int32) // 32), functools.partial(_words, bits)
        parts = {"qweight": words(codes).T.view(np.int32), "qzeros": zeros_of(words, zeros).view(np.int32)}
        parts |= {"scales": scales, "g_idx": groups, "bias": np.zeros(outputs, np.float16)}
        stored |= {f"{name}.{part}": torch.tensor(own.copy()) for part, own in parts.items()}
        weights[name] = torch.tensor((codes - zeros[groups].T) * scales[groups].T)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": True} | settings))
    return with_weights(source, weights)


def _words(bits, fields):
    shifted = fields.reshape(len(fields), -1, 32 // bits).astype(np.uint32) << np.arange(0, 32, bits, np.uint32)
    return shifted.sum(-1, np.uint32)


def compressed_tensors(source, folder, preset, ignore=("lm_head",), **changes):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    quantised = copy.deepcopy(source)
    settings = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    quantization.apply_quantization_config(quantised, settings)
    layers = {name: layer for name, layer in quantised.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        for name, own in layer.named_parameters():
            own.data.fill_(1) if name.startswith("input_") else None
        rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        tiles = layer.weight.detach().unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        overall = None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = overall = generate_gparam(tiles.min(), tiles.max())
        found = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights, overall)
        for name, values in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if hasattr(layer, name):
                getattr(layer, name).data = values.reshape(getattr(layer, name).shape)
    # Its reader rounds FP4's products to bf16, so for that the truth is what it simulates.
    simulated = {name: forward_quantize(own, own.weight.data, "weight", scheme.weights) for name, own in layers.items()}
    compressor = ModelCompressor.from_pretrained_model(quantised)
    compressor.compress_model(quantised)
    quantised.save_pretrained(folder)
    compressor.update_config(str(folder))
    for layer in layers.values():
        decompress_module(layer)
    read = {name: layer.weight.detach() for name, layer in layers.items()}
    return with_weights(source, simulated if "NVFP4" in preset else read)


def block_fp8(source, folder):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    source.save_pretrained(folder)
    settings = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))
    stored, maker = load_file(folder / "model.safetensors"), Fp8Quantize(SimpleNamespace(quantization_config=settings))
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        stored |= maker.convert({name: [stored[name]]})
    return _read_by_transformers(folder, stored, settings.to_dict())


def mxfp4(source, folder):
    """Its maker needs a GPU. Any bytes are valid codes, so these are random."""
    source.save_pretrained(folder)
    stored, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        stored[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), generator=random, dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.randint(120, 124, blocks, generator=random, dtype=torch.uint8)
    return _read_by_transformers(folder, stored, {"quant_method": "mxfp4"})


def _read_by_transformers(folder, stored, settings):
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    change_config(folder, quantization_config=settings)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).float().eval()


def change_config(folder, **changes):
    settings = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({name: own for name, own in settings.items() if own is not None}))


def bitsandbytes(source, folder, **settings):
    import bitsandbytes as bnb

    source.save_pretrained(folder / "plain")
    settings = transformers.BitsAndBytesConfig(**settings)
    loader = transformers.AutoModelForCausalLM
    loader.from_pretrained(folder / "plain", quantization_config=settings, device_map="cpu").save_pretrained(folder)
    read = dict(loader.from_pretrained(folder, device_map="cpu").named_modules())
    four = {name: own.weight for name, own in read.items() if isinstance(own, bnb.nn.Linear4bit)}
    eight = {name: own.weight for name, own in read.items() if isinstance(own, bnb.nn.Linear8bitLt)}
    weights = {name: bnb.functional.dequantize_4bit(own.data, own.quant_state) for name, own in four.items()}
    weights |= {name: bnb.functional.int8_vectorwise_dequant(own.data, own.SCB) for name, own in eight.items()}
    return with_weights(source, weights)


def modelopt(source, folder, recipe):
    """Where it has no reader, the truth is what it simulates before it packs."""
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers
    from modelopt.torch.quantization import qtensor

    quantised, ids = copy.deepcopy(source), torch.arange(3, 67)[None]
    quantised.config.architectures = [type(source).__name__]
    quantization.quantize(quantised, getattr(quantization, recipe), lambda own: own(ids))
    requantize_resmooth_fused_llm_layers(quantised)  # as its export begins
    layers = {name: layer for name, layer in quantised.named_modules() if name.endswith("_proj")}
    weights = {}
    for name, layer in layers.items():
        smoothing = layer.input_quantizer.pre_quant_scale
        simulated = None if recipe.startswith(("NVFP4", "MX")) else layer.weight_quantizer(layer.weight).detach()
        weights[name] = simulated if smoothing is None else simulated * smoothing
    weights |= {
        name: layer.weight.detach().clone() for name, layer in quantised.named_modules() if name.endswith("norm")
    }
    export_hf_checkpoint(quantised, export_dir=folder)
    for name, parts in _stored_layers(folder, "weight_scale").items():
        packed = (source.get_submodule(name).weight.shape, torch.float32, parts["weight"])
        if recipe.startswith("NVFP4"):
            scales = {"scale": parts["weight_scale"], "double_scale": parts["weight_scale_2"]}
            weights[name] = qtensor.NVFP4QTensor(*packed).dequantize(block_sizes={-1: 16}, **scales)
        elif recipe == "INT8_WEIGHT_ONLY_CFG":
            weights[name] = from_quantized_weight(parts["weight"], parts["weight_scale"], "int8_wo", torch.float32)
        elif recipe == "FP8_PER_CHANNEL_PER_TOKEN_CFG":
            weights[name] = from_quantized_weight(parts["weight"], parts["weight_scale"][:, None], "fp8", torch.float32)
        elif recipe.startswith("MX"):
            reader = getattr(qtensor, f"{recipe[:5]}QTensor")(*packed)
            weights[name] = reader.dequantize(scale=parts["weight_scale"], block_sizes={-1: 32})
    return with_weights(source, weights)
