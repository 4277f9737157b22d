"""Write a GPT-2 or a Llama as GGUF, for llama.cpp."""

import gguf
import numpy as np


def start(model, path):
    """A writer that knows the model's sizes. The caller adds a tokenizer, and then calls `finish`."""
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    return writer


def finish(writer, model, in_q8=False):
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        values = weight.numpy().T if ".c_" in name else weight.numpy()  # Conv1D stores [in, out]
        if ".q_proj." in name or ".k_proj." in name:  # llama.cpp rotates neighbours, and transformers a head's halves
            values = (
                values.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2).reshape(weight.shape)
            )
        is_quantised = in_q8 and values.ndim == 2 and ".wpe." not in name
        kind = gguf.GGMLQuantizationType["Q8_0" if is_quantised else "F32"]
        stored = gguf.quantize(np.ascontiguousarray(values), kind)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
