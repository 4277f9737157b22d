"""Tiny random models of any architecture, with biases and norms random too."""

import copy
import inspect

import tokenizers
import torch
import transformers

VOCABULARY = 320
CONTEXT = 160
WINDOW = 6
# For Phi-3: its rotary scaling switches for rows longer than 16.
LONGROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [3.0] * 8,
    },
    "original_max_position_embeddings": 16,
}

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    CONTEXT: "max_position_embeddings n_positions max_seq_len max_target_positions n_ctx context_length",
    WINDOW: "sliding_window window_size attention_chunk_size attention_window_size sliding_window_size",
    64: "hidden_size n_embd d_model emb_dim word_embed_proj_dim embedding_size embedding_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size mamba_d_ssm embed_dim dim",
    48: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff d_inner dim_ff "
    "intermediate_size_mlp shared_intermediate_size dense_intermediate_size prefix_dense_intermediate_size "
    "d_ff hidden_dim",
    32: "index_n_heads indexer_n_heads",  # with few, many keys score exactly 0, and PyTorch takes any of those
    24: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size",
    16: "d_kv head_dim kv_lora_rank q_lora_rank v_head_dim kv_channels d_head linear_key_head_dim global_head_dim "
    "linear_value_head_dim index_head_dim swa_head_dim attention_head_dim linear_head_dim o_lora_rank "
    "indexer_head_dim",
    12: "index_topk indexer_budget",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size laurel_rank "
    "hidden_size_per_layer_input time_step_rank mamba_dt_rank",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "attention_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads "
    "swa_num_attention_heads linear_num_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_key_value_heads "
    "num_experts_per_tok moe_k moe_topk moe_top_k linear_num_key_heads top_k_experts zero_expert_num "
    "swa_num_key_value_heads o_groups",
    1: "n_group topk_group n_groups first_k_dense_replace num_dense_layers mamba_n_groups",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SETTINGS = {name: size for size, names in _SIZES.items() for name in names.split()}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_OVERRIDES = {
    "bamba": {**_MAMBA, "attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2, "hidden_size": 64},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {**_MAMBA, "layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "zaya": {"num_experts_per_tok": 1},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}
_FOR_OTHER_TASKS = {
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16},
    "esm": {"pad_token_id": 0, "mask_token_id": 4},
    "esmc": {"num_key_value_heads": 4},
    "luke": {"entity_vocab_size": 10},
    "perceiver": {"d_latents": 64, "num_latents": 8, "num_self_attends_per_block": 1},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlm": {"causal": False},
    "modernbert": {"local_attention": 12},
}


CLASSIFIERS = {
    "classification": transformers.AutoModelForSequenceClassification,
    "token-classification": transformers.AutoModelForTokenClassification,
}
LOADERS = {"masked": transformers.AutoModelForMaskedLM, "seq2seq": transformers.AutoModelForSeq2SeqLM} | CLASSIFIERS
CLASSES = ["bad", "fair", "good"]
HEADS = {
    "several": {"problem_type": "multi_label_classification"},
    "numbers": {"problem_type": "regression"},
    "reward": {"id2label": {0: "LABEL_0"}},
}


def config(model_type, **changes):
    """The default config of `model_type` with every size shrunk."""
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**{**_shrunk(kind()), **copy.deepcopy(_OVERRIDES.get(model_type, {})), **copy.deepcopy(changes)})


def _shrunk(default):
    stored = default.to_dict()
    stored.pop("per_layer_config", None)
    accepted = set(inspect.signature(type(default).__init__).parameters)
    changes = {name: size for name, size in _SETTINGS.items() if name in accepted}
    for name in ("sliding_window", "q_lora_rank", "attention_chunk_size"):
        if stored.get(name) is None:
            changes.pop(name, None)
    if "kv_lora_rank" in changes:
        changes |= {name: size for name, size in _LATENT.items() if name in accepted}
    depth = getattr(default, "num_hidden_layers", None)
    for name in accepted & stored.keys():
        value = stored[name]
        if name.endswith(("token_id", "token_index")) and value is not None:
            changes[name] = {"pad": 0, "bos": 1, "eos": 2}.get(name[:3], VOCABULARY - 1)
        elif isinstance(value, list) and len(value) == depth and name not in changes:
            other = next((item for item in value if item != value[0]), value[0])
            changes[name] = [value[0], other]  # one layer of each of the first two kinds
        elif isinstance(value, dict) and isinstance(inner := getattr(default, name), transformers.PreTrainedConfig):
            changes[name] = {"model_type": inner.model_type, **_shrunk(inner)}
    if "is_decoder" in accepted:
        changes["is_decoder"] = True
    return changes


def model(model_type, loader=transformers.AutoModelForCausalLM, **changes):
    return _random_model(loader, config(model_type, **changes), may_be_large=bool(changes))


def _random_model(loader, settings, may_be_large):
    with torch.device("meta"):
        size = sum(p.numel() for p in loader.from_config(copy.deepcopy(settings)).parameters())
    if size > 3e7 and not may_be_large:
        raise ValueError(f"{settings.model_type} still has {size:,} parameters")
    torch.manual_seed(0)
    return randomise(loader.from_config(settings, attn_implementation="eager", dtype=torch.float32))


def of_task(task, model_type, **changes):
    if task == "causal":
        return model(model_type, **changes)
    may_be_large = bool(changes)
    if task in CLASSIFIERS:
        changes = {"id2label": dict(enumerate(CLASSES)), "pad_token_id": 0} | changes
    if model_type == "encoder-decoder":
        parts = (config("bert", is_decoder=False), config("bert"))
        settings = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts, pad_token_id=0)
    else:
        settings = config(model_type, **_FOR_OTHER_TASKS.get(model_type, {}) | changes)
    if getattr(settings, "is_decoder", False):
        settings.is_decoder = False
    if task == "seq2seq" and getattr(settings, "decoder_start_token_id", None) is None:
        settings.decoder_start_token_id = 2
    return _random_model(LOADERS[task], settings, may_be_large)


def randomise(module):
    """Weights large enough that attention, positions and every bias move the loss."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in module.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(noise * 0.12 if parameter.ndim > 1 else parameter + noise * 0.12)
    return module.eval()


def on_a_grid(model):
    """Weights that four bits hold exactly, whatever their balance: in each row and column, one in 32 is not 0."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in (own for own in model.parameters() if own.ndim >= 2):
            rows, columns = weight.shape[-2:]
            places = (torch.arange(rows)[:, None] - torch.arange(columns)) % 32 == 0
            signs = torch.randint(2, weight.shape, generator=generator) * 2 - 1
            weight.copy_(places * signs * torch.randint(32, 128, weight.shape, generator=generator) / 128)
            if rows == model.config.vocab_size:  # its rows come in opposite pairs, around a mean
                pairs = weight.view(-1, 2, 32, columns)
                pairs[:, 1] = -pairs[:, 0]
                weight += torch.randint(-16, 16, (columns,), generator=generator) / 128
    return model


def tokenizer(add_bos=False):
    """Byte-level BPE that fits the tiny vocabulary."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words = "the cat sat on the mat and the dog ran in the park while it was raining there is one more text"
    backend.train_from_iterator([words], trainer)
    if add_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def tokenizer_for(task):
    """An encoder-decoder's text stands before </s>, and any other between <s> and </s>. Id 0 pads."""
    backend = tokenizer().backend_tokenizer
    template = "$A </s>" if task == "seq2seq" else "<s> $A </s>"
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, f"{template} $B:1 </s>:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    own = {"mask_token": "<mask>"} if task == "masked" else {}
    if task in CLASSIFIERS:
        own = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<unk>", **own)
