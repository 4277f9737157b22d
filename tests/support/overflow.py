"""Tiny models that fp16 is hard on."""

import torch

from support import tiny


def t5():
    """As in flan-t5, the results of `wo` pass 65,504."""
    model = tiny.of_task("seq2seq", "t5")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight *= 400 if ".wi" in name or ".wo" in name else 1
    return model


def llama(values=5e4):
    """No list of its own names a module to keep in fp32. One layer's values overflow, and the other's MLP."""
    model = tiny.model("llama")
    first, second = model.model.layers
    with torch.no_grad():
        first.self_attn.v_proj.weight *= values
        first.self_attn.o_proj.weight /= values
        second.mlp.up_proj.weight *= 300
        second.mlp.down_proj.weight *= 300
    return model


def gpt2(vocabulary=5000):
    """As in GPT-2, all logits lie near -105. Its layers are all 0, so that only the head can round."""
    model = tiny.model("gpt2", vocab_size=vocabulary)
    with torch.no_grad():
        for weight in model.transformer.h.parameters():
            weight.zero_()
        table, norm = model.transformer.wte.weight, model.transformer.ln_f
        table.copy_(table.half())
        table[:, 0], norm.weight[0], norm.bias[0] = 1, 0, -105
    return model
