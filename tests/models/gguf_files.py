"""Writes a checkpoint as GGUF by llama.cpp's conventions, with the `gguf` library's own writer and names."""

import json
import re

import gguf
import numpy as np
from safetensors.numpy import load_file
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    "gpt_neox": "gptneox",
    "phi": "phi2",
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
}


def write_gguf(path, folder, matrix_type="F32", extra=None, **writer_options):
    """`extra` maps further metadata keys to values; it may replace others."""
    config = AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, ARCHITECTURES.get(config.model_type, config.model_type), **writer_options)
    _write_shape(writer, config)
    _write_rotary(writer, config)
    if (folder / "tokenizer.json").exists():
        _write_vocabulary(writer, folder)
    for key, value in (extra or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, data in _tensors(folder, config, writer.arch).items():
        stored = gguf.GGMLQuantizationType[matrix_type if data.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(data, stored), raw_dtype=stored)
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_shape(writer, config):
    for write, name in [
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_key_length, "head_dim"),
        (writer.add_value_length, "head_dim"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_layer_norm_eps, "layer_norm_eps"),
        (writer.add_parallel_residual, "use_parallel_residual"),
        (writer.add_sliding_window, "sliding_window"),
        (writer.add_expert_count, "num_experts"),
        (writer.add_expert_used_count, "num_experts_per_tok"),
        (writer.add_expert_feed_forward_length, "moe_intermediate_size"),
    ]:
        if (value := getattr(config, name, None)) is not None:
            write(value)


def _write_rotary(writer, config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head_dim * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        divisors = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](config)[1])
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))


def _write_vocabulary(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if token in control else "NORMAL"] for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def _tensors(folder, config, architecture):
    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    tensors, experts = {}, {}
    for name, data in sorted(load_file(folder / "model.safetensors").items()):
        if architecture == "llama" and re.search("[qk]_proj", name):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            data = data.reshape(heads, 2, -1, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        if "query_key_value" in name:
            data = data.reshape(config.num_attention_heads, 3, -1).swapaxes(0, 1).reshape(data.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            data = data + 1
        if ".experts." in name:
            name = re.sub(r"experts\.\d+", "experts", name)
            name = re.sub(r"model\.(.+)\.block_sparse_moe", r"\1.feed_forward", name)
            experts.setdefault(name, []).append(data)
            data = np.stack(experts[name])
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = data
    return tensors
