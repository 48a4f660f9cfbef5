"""Tensors from a GGUF file, read one at a time and put back in their checkpoint's order."""

import re
from dataclasses import replace

from model_runtime.models.families.family import Family
from model_runtime.models.files import as_start_error
from model_runtime.models.gguf.architectures import architecture_of
from model_runtime.models.gguf.blocks import BLOCK_TYPES
from model_runtime.models.gguf.file import GgufFile, GgufTensor
from model_runtime.models.gguf.names import unused_tensors
from model_runtime.models.weights import CheckpointWeights
from slotwise_kernels.deferred import Tensor, torch
from slotwise_kernels.layers.quantized import Quantized, Stored, as_floats, join, map_rows, widen_to_int8
from slotwise_kernels.layers.spec import DecoderSpec, DeltaNet

_EXPERTS = re.compile(r"(blk\.\d+\.ffn_)(\w+)_exps\.(weight|bias)")
_OF_LAYER = re.compile(r"layers\.(\d+)\.(\w+)(?:\.bias)?")
_FLOATS = ("F32", "F16", "BF16")
_WIDENED_BITS = 8.5


def with_stored_frequencies(spec: DecoderSpec, file: GgufFile) -> DecoderSpec:
    """Llama 3's scaling is stored as a divisor for each frequency. Gemma 4's are in its config by now."""
    if "rope_freqs.weight" not in file.tensors or spec.family == "gemma4_text":
        return spec
    divisors = file.tensors["rope_freqs.weight"].read().tolist()
    kinds = (
        replace(kind, frequencies=tuple(f / d for f, d in zip(kind.frequencies, divisors, strict=True)))
        for kind in spec.kinds
    )
    return replace(spec, kinds=tuple(kinds))


def is_quantized(file: GgufFile) -> bool:
    """Whether any matrix of the layers is."""
    return any(
        name.startswith("blk.") and each.type.name not in _FLOATS for name, each in file.tensors.items()
    )


def _held_bytes(tensor: GgufTensor) -> int:
    """In a backend's "published" format."""
    kind = tensor.type.name
    bits = BLOCK_TYPES[kind].held_bits if kind in BLOCK_TYPES else 16 if kind in _FLOATS else _WIDENED_BITS
    return int(tensor.size * bits / 8)


def widening_notice(file: GgufFile) -> str | None:
    widened = [each for each in file.tensors.values() if _held_bytes(each) > 1.1 * each.nbytes]
    if not widened:
        return None
    held, stored = sum(map(_held_bytes, widened)), sum(each.nbytes for each in widened)
    return (
        f"The {', '.join(sorted({each.type.name for each in widened}))} tensors have no kernel of their own. "
        f"They are widened, from {stored / 2**20:,.0f} MB in the file to {held / 2**20:,.0f} MB in memory."
    )


class GgufWeights(CheckpointWeights):
    """Undoes the changes that llama.cpp's converter makes to the order and the sign of values."""

    def __init__(self, file: GgufFile, spec: DecoderSpec, family: Family, fingerprint: str) -> None:
        super().__init__(GgufSource(file), spec, family, fingerprint, None, unused_tensors(file))
        self._spec, self._architecture = spec, architecture_of(file)
        self.stored_bytes = sum(map(_held_bytes, file.tensors.values()))

    def __getitem__(self, name: str) -> Tensor:
        return as_floats(self._restored(name, super().__getitem__(name)))

    def stored(self, name: str) -> Stored:
        return self[name] if name.endswith(".bias") else self._restored(name, super().stored(name))

    def _restored(self, name: str, tensor: Stored) -> Stored:
        if not (found := _OF_LAYER.fullmatch(name)):
            return tensor
        mixer, role = self._spec.layers[int(found[1])].mixer, found[2]
        if self._architecture.pairs_neighbours and role in ("q", "k"):  # we rotate i with i + head_dim / 2
            tensor = map_rows(tensor, lambda rows: _transposed_rows(rows, -1, self._spec.head_dim // 2, 2, 1))
        if self._architecture.tiles_value_heads and isinstance(mixer, DeltaNet):
            tensor = _grouped_by_key_head(tensor, role, mixer)
        return -as_floats(tensor) if role == "decay_rate" else tensor


def _transposed_rows(tensor: Tensor, *sizes: int) -> Tensor:
    """Take the first axis as four, of these sizes, and swap the middle two."""
    return tensor.reshape(*sizes, *tensor.shape[1:]).transpose(1, 2).reshape(tensor.shape)


def _grouped_by_key_head(tensor: Stored, role: str, net: DeltaNet) -> Stored:
    def grouped(rows: Tensor) -> Tensor:
        return _transposed_rows(rows, 1, net.num_value_heads // net.num_key_heads, net.num_key_heads, -1)

    match role:
        case "v" | "recall_gate" | "beta" | "decay" | "decay_rate" | "decay_bias":
            return map_rows(tensor, grouped)
        case "o":
            columns = grouped(torch.arange(tensor.shape[1]))
            # A block can span heads, so its columns stay, and the inputs are reordered.
            return (
                replace(tensor, order=columns.argsort())
                if isinstance(tensor, Quantized)
                else tensor[:, columns]
            )
        case "conv":
            tensor = as_floats(tensor)
            first_value = 2 * net.num_key_heads * net.key_dim
            return torch.cat([tensor[:first_value], grouped(tensor[first_value:])])
    return tensor


class GgufSource:
    """Implements `weights.TensorSource`, with each tensor in the shape that a checkpoint gives it.

    Stacked experts appear one by one, as ffn_up.E.weight.
    """

    def __init__(self, file: GgufFile) -> None:
        self._tensors: dict[str, GgufTensor] = {}
        self._latent_halves: dict[str, tuple[GgufTensor, GgufTensor]] = {}
        for name, tensor in file.tensors.items():
            if experts := _EXPERTS.fullmatch(name):
                self._add_experts(tensor, *experts.groups())
            elif name.endswith("ssm_conv1d.weight"):
                self._tensors[name] = replace(tensor, shape=(tensor.shape[0], 1, tensor.shape[-1]))
            elif name.endswith("ffn_gate_inp_shexp.weight"):  # quantizing drops its axis of 1
                self._tensors[name] = replace(tensor, shape=(1, tensor.size))
            elif name.endswith("attn_k_b.weight"):
                values = file.tensors[name.replace("k_b", "v_b")]
                self._latent_halves[name.replace("k_b", "kv_b")] = (tensor, values)
            elif not name.endswith("attn_v_b.weight"):
                self._tensors[name] = tensor
        self.shapes = {
            name: ((keys.size + values.size) // values.shape[-1], values.shape[-1])
            for name, (keys, values) in self._latent_halves.items()
        } | {name: tensor.shape for name, tensor in self._tensors.items()}

    def read(self, name: str) -> Tensor:
        if name in self._tensors:
            return _decoded(name, self._tensors[name])
        keys, values = (_decoded(name, half) for half in self._latent_halves[name])
        return torch.cat([keys.mT, values], 1).flatten(0, 1)

    def read_stored(self, name: str) -> Stored:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.type.name in _FLOATS:
            return self.read(name)
        if tensor.type.name not in BLOCK_TYPES:
            return widen_to_int8(self.read(name))
        with as_start_error(f"cannot read {name} from {tensor.path}"):
            return join([BLOCK_TYPES[tensor.type.name].unpack(slab) for slab in tensor.read_blocks()])

    def read_slice(self, name: str, axis: int, span: slice) -> None:
        """`GgufWeights` reorders rows, so it needs them all."""

    def _add_experts(self, stack: GgufTensor, prefix: str, matrices: str, kind: str) -> None:
        """`matrices` is gate, up or down; or gate_up, which has those two one after the other."""
        names = matrices.split("_")
        experts, outputs, *inputs = stack.shape
        parts = replace(stack, shape=(experts * len(names), outputs // len(names), *inputs)).split()
        for index, part in enumerate(parts):
            expert, matrix = divmod(index, len(names))
            self._tensors[f"{prefix}{names[matrix]}.{expert}.{kind}"] = part


def _decoded(name: str, stored: GgufTensor) -> Tensor:
    with as_start_error(f"cannot read {name} from {stored.path}"):
        if stored.type.name == "BF16":
            return torch.from_numpy(stored.read_bytes()).view(torch.bfloat16).reshape(stored.shape)
        return torch.from_numpy(stored.read())
