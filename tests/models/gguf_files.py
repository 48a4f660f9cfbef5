"""Writes a checkpoint as GGUF by llama.cpp's conventions, with the `gguf` library's own writer and names."""

import json

import gguf
import numpy as np
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.models.gguf_tensors import converted_tensors

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    "gpt_neox": "gptneox",
    "phi": "phi2",
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), "gemma4"),
    "gpt_oss": "gpt-oss",
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), "deepseek2"),
    "glm": "chatglm",
    "glm4_moe": "glm4moe",
    "ministral3": "mistral3",
    "olmo3": "olmo2",
}


def write_gguf(path, folder, matrix_type="F32", extra=None, architecture=None, edit=None, **writer_options):
    """`extra` maps further metadata keys to values; it may replace others. `edit` changes the tensors."""
    whole = AutoConfig.from_pretrained(folder)
    config = whole.per_layer_config[whole.num_hidden_layers - 1]  # Gemma 4's last layer has full attention
    architecture = architecture or ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    _write_shape(writer, config)
    _write_rotary(writer, config)
    _write_particulars(writer, config, whole)
    if (folder / "tokenizer.json").exists():
        _write_vocabulary(writer, folder)
    for key, value in (extra or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tensors = converted_tensors(folder, config, architecture)
    if edit:
        edit(tensors)
    for name, data in tensors.items():
        stored = gguf.GGMLQuantizationType[matrix_type if data.ndim > 1 else "F32"]
        if data.shape[-1] % gguf.GGML_QUANT_SIZES[stored][0]:
            stored = gguf.GGMLQuantizationType.F32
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
        (writer.add_expert_count, "n_routed_experts"),
        (writer.add_expert_count, "num_local_experts"),
        (writer.add_expert_used_count, "top_k_experts"),
        (writer.add_expert_shared_feed_forward_length, "shared_expert_intermediate_size"),
        (writer.add_expert_shared_count, "n_shared_experts"),
        (writer.add_expert_group_count, "n_group"),
        (writer.add_expert_group_used_count, "topk_group"),
        (writer.add_expert_weights_scale, "routed_scaling_factor"),
        (writer.add_leading_dense_block_count, "first_k_dense_replace"),
        (writer.add_q_lora_rank, "q_lora_rank"),
        (writer.add_kv_lora_rank, "kv_lora_rank"),
        (writer.add_ssm_conv_kernel, "linear_conv_kernel_dim"),
        (writer.add_ssm_state_size, "linear_key_head_dim"),
        (writer.add_ssm_group_count, "linear_num_key_heads"),
        (writer.add_ssm_time_step_rank, "linear_num_value_heads"),
        (writer.add_attn_logit_softcapping, "attn_logit_softcapping"),
        (writer.add_final_logit_softcapping, "final_logit_softcapping"),
        (writer.add_shared_kv_layers, "num_kv_shared_layers"),
        (writer.add_embedding_length_per_layer_input, "hidden_size_per_layer_input"),
        (writer.add_attention_scale, "attention_multiplier"),
        (writer.add_embedding_scale, "embedding_multiplier"),
        (writer.add_residual_scale, "residual_multiplier"),
        (writer.add_logit_scale, "logits_scaling"),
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
    if factor := rope["rope_type"] == "yarn" and rope.get("attention_factor", rope.get("attn_factor")):
        writer.add_rope_scaling_yarn_attn_factor(factor)
    if rope["rope_type"] == "proportional":
        turned = np.arange(head_dim // 2) < rope["partial_rotary_factor"] * head_dim // 2
        writer.add_tensor("rope_freqs.weight", np.where(turned, 1, 1e30).astype(np.float32))
        writer.add_rope_dimension_count(head_dim)
    if sliding := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(sliding["rope_theta"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        divisors = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0].numpy()
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](config)[1])
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))


def _write_particulars(writer, config, whole):
    kinds, rope = getattr(config, "layer_types", None), config.rope_parameters
    if hasattr(config, "n_routed_experts"):
        writer.add_expert_weights_norm(bool(config.norm_topk_prob))
    if writer.arch in ("olmo2", "gemma4") and kinds:
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in kinds])
    if "linear_attention" in (kinds or ()):
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        writer.add_full_attention_interval(kinds.index("full_attention") + 1)
    match writer.arch:
        case "qwen35" | "qwen35moe":
            writer.add_rope_dimension_sections([11, 11, 10, 0])
        case "gpt-oss":
            writer.add_expert_feed_forward_length(config.intermediate_size)
        case "mistral3" if "llama_4_scaling_beta" in rope:
            writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
            writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
        case "deepseek2":
            writer.add_head_count_kv(1)
            writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
            writer.add_value_length(config.kv_lora_rank)
            writer.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)
            writer.add_value_length_mla(config.v_head_dim)
            writer.add_rope_dimension_count(config.qk_rope_head_dim)
            writer.add_leading_dense_block_count(1)
            writer.add_rope_scaling_yarn_log_mul(0.1 * rope.get("mscale_all_dim", 0))
        case "gemma4":
            layers = [whole.per_layer_config[number] for number in range(len(kinds))]
            wide = config.num_kv_shared_layers if config.use_double_wide_mlp else 0
            width = config.intermediate_size
            writer.add_key_length_swa(layers[0].head_dim)
            writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
            writer.add_feed_forward_length([width] * (len(kinds) - wide) + [2 * width] * wide)


def _write_vocabulary(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if token in control else "NORMAL"] for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
