"""Tensors from a GGUF file, decoded one at a time and put back in their checkpoint's order."""

import re
from dataclasses import replace

import torch
from torch import Tensor

from model_runtime.models.families.family import Family
from model_runtime.models.files import as_start_error
from model_runtime.models.gguf.architectures import architecture_of
from model_runtime.models.gguf.file import GgufFile, GgufTensor
from model_runtime.models.weights import CheckpointWeights
from slotwise_kernels.layers.spec import DecoderSpec, DeltaNet, WeightFormat

_EXPERTS = re.compile(r"(blk\.\d+\.ffn_)(\w+)_exps\.(weight|bias)")
_OF_LAYER = re.compile(r"layers\.(\d+)\.(\w+)(?:\.bias)?")
# Q4_K_M averages 4.9 bits and Q5_0 has 5.5. Going down to four bits from five would lose what the file kept.
_INT4_BELOW_BITS = 5.3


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


def nearest_format(file: GgufFile) -> WeightFormat | None:
    """By the bits that the layers' matrices average; None if they are not quantized."""
    matrices = [
        tensor for name, tensor in file.tensors.items() if name.startswith("blk.") and len(tensor.shape) > 1
    ]
    bits = 8 * sum(tensor.nbytes for tensor in matrices) / sum(tensor.size for tensor in matrices)
    return None if bits >= 16 else "int4" if bits < _INT4_BELOW_BITS else "int8"


class GgufWeights(CheckpointWeights):
    """Undoes the changes that llama.cpp's converter makes to the order and the sign of values."""

    def __init__(self, file: GgufFile, spec: DecoderSpec, family: Family, fingerprint: str) -> None:
        super().__init__(GgufSource(file), spec, family, fingerprint)
        self._spec, self._architecture = spec, architecture_of(file)

    def __getitem__(self, name: str) -> Tensor:
        tensor = super().__getitem__(name)
        if not (found := _OF_LAYER.fullmatch(name)):
            return tensor
        mixer, role = self._spec.layers[int(found[1])].mixer, found[2]
        if self._architecture.pairs_neighbours and role in ("q", "k"):  # we rotate i with i + head_dim / 2
            tensor = _transposed_rows(tensor, -1, self._spec.head_dim // 2, 2, 1)
        if self._architecture.tiles_value_heads and isinstance(mixer, DeltaNet):
            tensor = _grouped_by_key_head(tensor, role, mixer)
        return -tensor if role == "decay_rate" else tensor


def _transposed_rows(tensor: Tensor, *sizes: int) -> Tensor:
    """Take the first axis as four, of these sizes, and swap the middle two."""
    return tensor.reshape(*sizes, *tensor.shape[1:]).transpose(1, 2).reshape(tensor.shape)


def _grouped_by_key_head(tensor: Tensor, role: str, net: DeltaNet) -> Tensor:
    def grouped(rows: Tensor) -> Tensor:
        return _transposed_rows(rows, 1, net.num_value_heads // net.num_key_heads, net.num_key_heads, -1)

    match role:
        case "v" | "recall_gate" | "beta" | "decay" | "decay_rate" | "decay_bias":
            return grouped(tensor)
        case "o":
            return grouped(tensor.T).T.contiguous()
        case "conv":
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
