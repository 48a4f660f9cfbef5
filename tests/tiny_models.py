"""Tiny random checkpoints, written by transformers itself so that they look like published ones."""

import copy
import hashlib
import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.resources import ROOT, real_text

VOCAB_SIZE = 384
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2; the last ends a turn
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
_SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED_EXPERT = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 48}
_GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": _SLIDING["layer_types"] * 2,
    "sliding_window": 20,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
}
_GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
_LATENT = _GROUPED_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.4,
    "logits_scaling": 0.8,
    "rms_norm_eps": 0.01,
}
# By transformers' model_type: the settings that bring out what is special in each.
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 20},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "gpt_neox": {"num_key_value_heads": 4},
    "phi": {"num_key_value_heads": 4},
    "stablelm": {"use_qkv_bias": True},
    "phi3": {"partial_rotary_factor": 0.75},
    "gemma3_text": _SLIDING | {"head_dim": 32, "query_pre_attn_scalar": 24},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _QWEN_EXPERTS,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _SHARED_EXPERT,
    "qwen3_next": _HYBRID | _SHARED_EXPERT | {"mlp_only_layers": [0]},
    "gemma2": _SLIDING
    | {"head_dim": 32, "query_pre_attn_scalar": 24}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma4_text": _GEMMA4
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB_SIZE},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": _SLIDING
    | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48}
    | {"rope_parameters": _YARN | {"truncate": False}},
    "deepseek_v2": _LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "glm4_moe": _GROUPED_EXPERTS | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _LATENT | {"n_group": 1, "topk_group": 1},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": _YARN
        | {"factor": 128.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3},
    },
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo2": {},
    "olmo3": _SLIDING | {"rope_scaling": _YARN},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "glm": {"head_dim": 16},
    "glm4": {"head_dim": 16},
}
# What turns the tiny Gemma 4 into a mixture, as the published one is.
GEMMA4_MIXTURE = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
}


def write_tiny_model(folder, family="llama", tokenizer=False, seed=0, **config) -> Path:
    """Fill `folder` with a checkpoint; `config` overrides keys of its config.json."""
    config = copy.deepcopy(_COMMON | FAMILIES[family] | config)  # transformers edits nested values
    # Importing transformers' models takes seconds, which a test run with a filled cache is spared.
    recipe = repr((Path(__file__).read_text(), version("transformers"), family, tokenizer, seed, config))
    cached = ROOT / ".pytest_cache" / "tiny-models" / hashlib.sha256(recipe.encode()).hexdigest()[:24]
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=cached.parent))
        _write_weights(draft, family, seed, config)
        if tokenizer:
            _write_tokenizer(draft, config["vocab_size"])
        try:
            draft.rename(cached)
        except OSError:  # another run was first
            shutil.rmtree(draft)
    return Path(shutil.copytree(cached, folder, dirs_exist_ok=True))


def write_tiny_adapter(folder, model_path, seed=0, **options):
    """Fill `folder` with a random LoRA adapter, written by PEFT; returns PEFT's adapted model."""
    import peft
    import torch

    from tests.dense import load_transformers

    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    model = peft.get_peft_model(load_transformers(model_path), peft.LoraConfig(**defaults | options))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def randomize(model, seed=0):
    """transformers' own initial weights are so small that attention and positions would not matter."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.state_dict(keep_vars=True).items():
        if name.endswith("lm_head.weight") and parameter is model.get_input_embeddings().weight:
            continue
        if parameter.ndim == 0:  # the limits to which Gemma 4's vision and audio models clip
            continue
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):  # a memory that lasts for many tokens
            parameter.data = noise - 3
        elif name.endswith("sinks"):
            parameter.data = noise + 2
        elif name.endswith("gate_up_proj_bias"):  # some values reach gpt-oss's limit
            parameter.data = 4 * noise
        elif name.endswith("experts.down_proj") and model.config.model_type == "gpt_oss":
            parameter.data = noise / 100
        elif parameter.ndim == 1:  # around a norm's or a bias's neutral value
            parameter.data += 0.2 * noise
        else:
            gain = 1.5 if "embed" in name or "head" in name else 1.2
            parameter.data = gain * noise / parameter.shape[-1] ** 0.5
    return model


def _write_weights(folder, family, seed, config):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config))
    randomize(model, seed).save_pretrained(folder)


def _write_tokenizer(folder, vocab_size):
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import TokenizersBackend

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([real_text()], vocab_size, show_progress=False, special_tokens=SPECIAL_TOKENS)
    TokenizersBackend(
        tokenizer_object=Tokenizer.from_str(trained.to_str()),
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)
