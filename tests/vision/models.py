"""Tiny random models that see, and what transformers makes of a prompt with pictures."""

import base64
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image

from model_runtime.models.vision.layouts import read_vision
from tests.tiny_models import _COMMON, FAMILIES, _write_tokenizer, edit_json, randomize

IMAGE, OPEN, CLOSE = 384, 385, 386
TOKENS = [
    "<image>",
    "<open>",
    "<close>",
    "[IMG_BREAK]",
    "[IMG_END]",
    "<fake_token_around_image>",
    "<global-img>",
]
TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_GEMMA4 = {"image_token_id": IMAGE, "boi_token_id": OPEN, "eoi_token_id": CLOSE, "audio_config": None}
_GEMMA4_PROCESSOR = {"max_soft_tokens": 70, "patch_size": 4, "pooling_kernel_size": 2}
_QWEN = {
    "image_token_id": IMAGE, "vision_start_token_id": OPEN, "vision_end_token_id": CLOSE,
    "vision_config": {
        "hidden_size": 16, "intermediate_size": 8, "depth": 2, "num_heads": 1, "out_hidden_size": 64,
        "patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1],
    },
}  # fmt: skip
_QWEN_PROCESSOR = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 2048}}
_IDEFICS = {
    "image_token_id": IMAGE,
    "pad_token_id": 0,
    "vision_config": _TOWER | {"image_size": 16, "patch_size": 4},
}
_IDEFICS_PROCESSOR = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}


def _axes(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}}


# By model_type: its text model's type, our family whose options that takes, more of those, and the configs.
MODELS = {
    "idefics3": ("llama", "llama", {"tie_word_embeddings": False}, _IDEFICS, _IDEFICS_PROCESSOR),
    "smolvlm": ("llama", "llama", {"tie_word_embeddings": False}, _IDEFICS, _IDEFICS_PROCESSOR),
    "gemma3": (
        "gemma3_text", "gemma3_text", {},
        {"image_token_index": IMAGE, "boi_token_index": OPEN, "eoi_token_index": CLOSE}
        | {"mm_tokens_per_image": 16, "vision_config": _TOWER | {"image_size": 32, "patch_size": 4}},
        {"size": {"height": 32, "width": 32}},
    ),
    "gemma4": (
        "gemma4_text", "gemma4_text",
        {"vocab_size_per_layer_input": 400, "use_bidirectional_attention": "vision"},
        _GEMMA4 | {"vision_config": _TOWER | {
            "num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 64, "patch_size": 4,
            "pooling_kernel_size": 2,
        }},
        _GEMMA4_PROCESSOR,
    ),
    "gemma4_unified": (
        "gemma4_unified_text", "gemma4_unified_text",
        {"use_bidirectional_attention": "vision", "sliding_window": 72},  # a picture fits, as in real ones
        _GEMMA4 | {"vision_config": {
            "mm_embed_dim": 8, "output_proj_dims": 8, "patch_size": 4, "pooling_kernel_size": 2,
        }},
        _GEMMA4_PROCESSOR,
    ),
    "mistral3": (
        "ministral3", "ministral3", {},
        {"image_token_index": IMAGE}
        | {"vision_config": _TOWER | {"patch_size": 4, "image_size": 48, "head_dim": 16}},
        {"size": {"longest_edge": 48}, "patch_size": 4},
    ),
    "qwen3_vl": ("qwen3_vl_text", "qwen3", {"num_hidden_layers": 3} | _axes(6, 5, 5), _QWEN, _QWEN_PROCESSOR),
    "qwen3_vl_moe": (
        "qwen3_vl_moe_text", "qwen3_moe", {"head_dim": 32, "moe_intermediate_size": 48} | _axes(8, 4, 4),
        _QWEN, _QWEN_PROCESSOR,
    ),
    "qwen3_5": ("qwen3_5_text", "qwen3_5_text", _axes(2, 1, 1), _QWEN, _QWEN_PROCESSOR),
    "qwen3_5_moe": ("qwen3_5_moe_text", "qwen3_5_moe_text", _axes(2, 1, 1), _QWEN, _QWEN_PROCESSOR),
}  # fmt: skip


def write_seeing_model(folder, model_type, **text_options):
    """Fill `folder`, and return transformers' model."""
    text_type, family, more, options, processor = MODELS[model_type]
    text = _COMMON | FAMILIES[family] | more | {"model_type": text_type, "vocab_size": 400, "pad_token_id": 0}
    settings = json.loads(json.dumps({"text_config": text | text_options, **options}))
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    randomize(model).eval().save_pretrained(folder)
    _write_tokenizer(folder, 384)
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    marker = {"gemma3": "<open>"}.get(
        model_type, "<open><image><close>" if "qwen" in model_type else "<image>"
    )
    tokenizer.chat_template = TEMPLATE.replace("MARKER", marker)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "processor_config.json").write_text('{"image_seq_len": 4}')
    edit_json(folder / "config.json", dtype="float32")
    return model


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return (
        "data:image/png;base64,"
        + base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()
    )


def image_part(image, **fields):
    return {"type": "image_url", "image_url": {"url": data_url(image), **fields}}


def process(folder, images, **options):
    """By transformers' own processor, with the checkpoint's settings."""
    vision = read_vision(folder)
    processor = getattr(transformers, vision.processor_class).from_dict(dict(vision.image_processor))
    own = {"mistral3": {"patch_size": 8}, "gemma4_unified": {"patch_size": 8, "pooling_kernel_size": 1}}
    return processor(images, return_tensors="pt", **own.get(vision.config["model_type"], {}) | options)


@torch.no_grad()
def logits_with_pictures(model, folder, tokens, images):
    """`tokens` have IMAGE for each embedding. transformers refuses them if their number is wrong."""
    ids, inputs = torch.tensor([tokens]), dict(process(folder, images))
    inputs = {name: torch.as_tensor(each) for name, each in inputs.items() if not name.startswith("num_")}
    kinds = {"gemma3": "token_type_ids"}.get(model.config.model_type, "mm_token_type_ids")
    if model.config.model_type.startswith(("gemma", "qwen")):
        inputs[kinds] = (ids == IMAGE).long()
    return model(ids, **inputs, use_cache=False).logits[0].numpy()
