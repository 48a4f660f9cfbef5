"""How each library stores a quantized module: its tensors' shapes, and how they become a `Quantized`."""

from collections.abc import Mapping
from typing import NamedTuple

from model_runtime.models.quantized.schemes import Scheme
from slotwise_kernels.deferred import Tensor, torch
from slotwise_kernels.layers.quantized import Factor, Quantized, power_of_two

FLOATS = ("F32", "F16", "BF16")
INTEGERS = ("I32", "I64")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word's eight outputs, among its nibbles


class Expected(NamedTuple):
    shape: tuple[int, ...] | None  # None for a single value, with any number of axes
    dtypes: tuple[str, ...]
    required: bool = True


def codes_suffix(scheme: Scheme) -> str:
    """What follows the module's name in that of the tensor with its codes."""
    special = {"pack-quantized": ".weight_packed", "int8": ".weight", "fp8": ".weight", "mxfp4": "_blocks"}
    return special.get(scheme.packing, ".qweight")


def matrix_shape(scheme: Scheme, codes: tuple[int, ...]) -> tuple[int, ...]:
    """Outputs and inputs, from the shape of the codes. For MXFP4, experts come before those."""
    per_word = 32 // scheme.bits
    match scheme.packing:
        case "gptq" | "gptq_v2":
            return codes[1], codes[0] * per_word
        case "awq":
            return codes[1] * per_word, codes[0]
        case "pack-quantized":
            return codes[0], codes[1] * per_word
        case "mxfp4":
            return *codes[:2], 32 * codes[2]
    return codes


def expected_tensors(scheme: Scheme, codes: tuple[int, ...]) -> dict[str, Expected]:
    """By suffix."""
    *_, outputs, inputs = matrix_shape(scheme, codes)
    groups, words = -(-inputs // (scheme.group or inputs)), -(-outputs * scheme.bits // 32)
    if scheme.packing == "mxfp4":
        return {"_blocks": Expected((*codes[:3], 16), ("U8",)), "_scales": Expected(codes[:3], ("U8",))}
    if scheme.packing in ("gptq", "gptq_v2", "awq"):
        return {
            ".qweight": Expected(codes, ("I32",)),
            ".qzeros": Expected((groups, words), ("I32",)),
            ".scales": Expected((groups, outputs), FLOATS),
            ".g_idx": Expected((inputs,), INTEGERS, required=False),
        }
    scales = (-(-outputs // scheme.rows), groups) if scheme.rows else None
    zeros = Expected(scales, ("I8", "F8_E4M3"), required=not scheme.symmetric)
    if scheme.packing == "pack-quantized" and scheme.rows and not scheme.symmetric:
        zeros = Expected((words, groups), ("I32",))
    codes_type = {"fp8": "F8_E4M3", "int8": "I8"}.get(scheme.packing, "I32")
    return {
        codes_suffix(scheme): Expected(codes, (codes_type,)),
        ".weight_scale": Expected(scales, FLOATS),
        ".weight_zero_point": zeros,
        ".weight_g_idx": Expected((inputs,), INTEGERS, required=False),
        ".weight_shape": Expected((2,), INTEGERS, required=False),
    }


def unpack(scheme: Scheme, tensors: Mapping[str, Tensor]) -> Quantized:
    """`tensors` are one matrix's, by suffix. Raises ValueError."""
    bits, packed, zeros = scheme.bits, tensors[codes_suffix(scheme)], None
    if scheme.packing == "mxfp4":
        scales = power_of_two(tensors["_scales"])
        return Quantized(_fields(packed.flatten(1), 4), 4, (Factor("scale", 32, scales),), floating=True)
    if scheme.packing == "awq":
        codes, zeros = (
            _fields(words, 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
            for words in (packed, tensors[".qzeros"])
        )
    elif scheme.packing in ("gptq", "gptq_v2"):
        # The first version stores each zero less one, with borrows across the word.
        ones = (0x11111111 if bits == 4 else 0x01010101) * (scheme.packing == "gptq")
        codes, zeros = _fields(packed.T, bits), _fields(tensors[".qzeros"] + ones, bits).T
    else:
        codes = packed.view(torch.uint8) ^ 128 if scheme.packing == "int8" else _fields(packed, bits)
        if not scheme.symmetric:
            points = tensors[".weight_zero_point"]
            is_packed = points.dtype == torch.int32
            zeros = _fields(points.T, bits).T if is_packed else (points.int() + (1 << bits - 1)).byte()

    outputs, inputs = codes.shape
    group, zero = scheme.group or inputs, 0 if scheme.packing == "fp8" else 1 << bits - 1

    def by_row(values: Tensor) -> Tensor:
        values = values.reshape(-1, -(-inputs // group))
        return values.repeat_interleave(scheme.rows or outputs, 0)[:outputs].contiguous()

    factors = [
        Factor(
            "scale", group, by_row(tensors[".scales"].T if ".scales" in tensors else tensors[".weight_scale"])
        )
    ]
    # GPTQ stores zeros even for symmetric weights, which the kernels need not read.
    if zeros is not None and not bool((zeros[:outputs] == zero).all()):
        factors, zero = [*factors, Factor("zero", group, by_row(zeros))], 0
    order = input_order(tensors.get(".g_idx", tensors.get(".weight_g_idx")), group)
    codes = codes.contiguous() if order is None else codes[:, order]
    return Quantized(codes, bits, tuple(factors), zero, scheme.packing == "fp8", order, scheme.rounds_inputs)


def _fields(words: Tensor, bits: int) -> Tensor:
    """The bytes or the nibbles along the last axis, lowest first."""
    data = words.contiguous().view(torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def input_order(group_of_input: Tensor | None, group: int) -> Tensor | None:
    """With activation order, a group's inputs are scattered. This order brings them together."""
    if group_of_input is None or bool((group_of_input == -1).all()):
        return None
    groups, order = group_of_input.long().sort(stable=True)
    unchanged = torch.arange(len(order))
    if not torch.equal(groups, unchanged // group):
        raise ValueError(f"its g_idx does not make groups of {group}")
    return None if torch.equal(order, unchanged) else order
