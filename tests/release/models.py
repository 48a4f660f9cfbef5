"""The models that the pinned requests run on. They depend on no other test, so that they never change."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

WIDTH = 64
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 256 to 258, after one token for each byte
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]  # ids 259 to 262
VOCAB_SIZE = 256 + len(SPECIAL) + len(MARKERS)
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% else %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 1024,
}


def write_models(folder):
    """Write `decoder`, `lora` and `encoder`, with random weights."""
    square, vector, table = (WIDTH, WIDTH), (WIDTH,), (VOCAB_SIZE, WIDTH)
    matrices = [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    norms = ["layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"]
    shapes = {f"model.layers.0.{name}_proj.weight": square for name in matrices}
    shapes |= {f"model.{name}.weight": vector for name in norms} | {"model.embed_tokens.weight": table}
    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    _write(folder / "decoder/config.json", _SIZES | llama | {"bos_token_id": 257, "eos_token_id": 258})
    _write_weights(folder / "decoder/model.safetensors", shapes)
    _write_tokenizer(folder / "decoder", chat_template=TEMPLATE, bos_token=SPECIAL[1], eos_token=SPECIAL[2])

    target = "base_model.model.model.layers.0.self_attn.q_proj"
    lora = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
    shapes = {f"{target}.lora_A.weight": (4, WIDTH), f"{target}.lora_B.weight": (WIDTH, 4)}
    _write(folder / "lora/adapter_config.json", lora)
    _write_weights(folder / "lora/adapter_model.safetensors", shapes)

    from transformers import BertConfig, BertModel

    BertModel(BertConfig(**_SIZES)).save_pretrained(folder / "encoder")
    _write_tokenizer(folder / "encoder", pad_token=SPECIAL[0])
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
    ]
    _write(folder / "encoder/modules.json", modules)
    pooling = {"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": True}
    _write(folder / "encoder/1_Pooling/config.json", pooling)


def _write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def _write_weights(path, shapes):
    random = np.random.RandomState(0)
    save_file({name: random.normal(0, 0.2, shape).astype("f4") for name, shape in shapes.items()}, path)


def _write_tokenizer(folder, **config):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    _write(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **config})
