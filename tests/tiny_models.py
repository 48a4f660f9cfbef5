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
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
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
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:  # around a norm's or a bias's neutral value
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
