"""Small inputs for the kernels, without a checkpoint."""

import random
from dataclasses import fields, replace

import torch

from benchmarks.gpu_check.models import SHAPES
from model_runtime.models.description import describe_settings
from model_runtime.models.families import FAMILIES
from slotwise_kernels.batch import BLOCK_TOKENS, Chunk
from slotwise_kernels.gpu.layout import LIST_HEADER, MERGE_WORDS, StepLayout
from slotwise_kernels.gpu.step import StepPacker
from slotwise_kernels.gpu.tiles import Tiles
from slotwise_kernels.layers.ops import Norm
from slotwise_kernels.layers.spec import Attention, AttentionKind, DecoderSpec, KeysValues, LayerSpec, Mlp

# The interpreter truncates to bfloat16 where a GPU rounds, which doubles that error.
TOLERANCE = {torch.float32: 5e-5, torch.bfloat16: 3e-2}
_NARROWER = {
    "qwen3.5-moe": {"num_experts": 16},
    "gemma-4-moe": {"num_experts": 16},
    "deepseek-v3": {"q_lora_rank": 128, "num_attention_heads": 16, "num_key_value_heads": 16},
    "smollm3": {"head_dim": 128},
    "olmo-3": {"head_dim": 128},
}


def assert_close(actual, expected, dtype=torch.float32):
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(actual.cpu().float(), expected.float(), atol=tolerance, rtol=tolerance)


def moved(record, device):
    """A copy of a dataclass, with its tensors on `device`."""
    if record is None:
        return None
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return replace(record, **{name: x.to(device) for name, x in values.items() if torch.is_tensor(x)})


def random_norm(width, centered):
    return Norm(1 + 0.3 * torch.randn(width), torch.randn(width) if centered else None, 1e-5, centered)


def attention_kind(pairs, **options):
    return AttentionKind(tuple(10_000 ** (-pair / pairs) for pair in range(pairs)), **options)


def small_spec(
    heads=4, kv_heads=2, head_dim=32, kind=None, layers=1, experts=None, intermediate_size=96, **options
):
    mixer, cache = Attention(heads, head_dim**-0.5), KeysValues(kv_heads, head_dim)
    return DecoderSpec(
        layers=(LayerSpec(mixer, cache, experts or Mlp(intermediate_size)),) * layers,
        kinds=(kind or attention_kind(head_dim // 2),),
        trained_tokens=2048,
        **{"vocab_size": 96, "hidden_size": 64, "tied_head": True} | options,
    )


def narrow_settings(name, vocab_size=96):
    """A config of `gpu_check` with its heads as they are, but with small matrices and few experts."""
    settings = SHAPES[name] | {"hidden_size": 128, "intermediate_size": 32, "moe_intermediate_size": 32}
    settings |= dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), vocab_size)
    settings |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    return settings | _NARROWER.get(name, {})


def narrow_spec(name, vocab_size=96):
    settings = narrow_settings(name, vocab_size)
    family = FAMILIES[settings["model_type"]]
    return describe_settings(settings, family).spec


def shuffled_blocks(count, seed=0):
    return random.Random(seed).sample(range(count), count)


def chunk_at(free, start, length, n_keep=0, dropped=0, **options):
    """A chunk whose table takes blocks from `free`, and leaves out those that a shift has released."""
    gap = max(0, (n_keep + dropped) // BLOCK_TOKENS - -(-n_keep // BLOCK_TOKENS))
    blocks = [free.pop() for _ in range((start + length - 1) // BLOCK_TOKENS + 1 - gap)]
    return Chunk([0] * length, start, blocks, length, n_keep, dropped, gap, **options)


def gpu_step(chunks, spec, dtype, device, addresses=None, buckets=None, deterministic=False):
    """Without `buckets` it has no padding."""
    tokens = sum(len(chunk.token_ids) for chunk in chunks)
    layout = StepLayout(spec, dtype, Tiles(deterministic), tokens, device)
    packed = StepPacker(buckets or (tokens,), layout.contents).pack(chunks, addresses or {})
    tables = layout.new_tables(packed.table_entries)
    return layout.expand(packed.shape, torch.tensor(packed.data, dtype=torch.int32, device=device), tables)


def listed(entries, words):
    """The entries of a list of work items or of merges."""
    return entries[LIST_HEADER.value :][: entries[0] * words.value].view(-1, words.value).tolist()


def splits_by_token(step):
    """Of the tokens that have several."""
    return {token: splits for token, _, splits in listed(step.work[0].merges, MERGE_WORDS)}


class RandomWeights(dict):
    """The tensors of a spec, without biases."""

    fingerprint = "random"

    def __init__(self, spec):
        for name, shape in spec.shapes().items():
            self[name] = torch.ones(shape) if len(shape) == 1 else torch.randn(shape) / shape[-1] ** 0.5
