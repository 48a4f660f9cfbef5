"""Which models the GPU backend can run, decided before any weight is read."""

import math

from slotwise_kernels.backend import BackendError
from slotwise_kernels.gpu.device import gibibytes
from slotwise_kernels.gpu.experts import MAX_EXPERTS
from slotwise_kernels.gpu.language import HEAD_DIMS
from slotwise_kernels.gpu.matmul import INT8_GROUP
from slotwise_kernels.gpu.pointwise import MAX_HIDDEN_SIZE
from slotwise_kernels.gpu.recurrence import MAX_CONV_WIDTH, MAX_KEY_DIM
from slotwise_kernels.layers.spec import DecoderSpec, DeltaNet, WeightFormat, Weights
from slotwise_kernels.layers.splitting import possible_splits

_WEIGHTS_SHARE = 0.9  # of a GPU, at most, so that a step and a pool fit too
_WEIGHT_BYTES = {"fp32": 4.0, "bf16": 2.0, "int8": 1 + 4 / INT8_GROUP, "fp8": 1 + 4 / INT8_GROUP, "int4": 0.6}


def check_supported(spec: DecoderSpec) -> None:
    nets = [layer.mixer for layer in spec.layers if isinstance(layer.mixer, DeltaNet)]
    norms = (shape[0] for name, shape in spec.shapes().items() if name.endswith("norm"))
    for name, value, limit in (
        ("head size", max(cache.value_dim for _, cache in spec.attention), max(HEAD_DIMS)),
        ("hidden size", spec.hidden_size, MAX_HIDDEN_SIZE),
        ("widest norm", max(norms), MAX_HIDDEN_SIZE),
        ("recurrent key size", max((net.key_dim for net in nets), default=0), MAX_KEY_DIM),
        ("convolution's width", max((net.conv_width for net in nets), default=0), MAX_CONV_WIDTH),
        ("number of experts", spec.experts.total if spec.experts else 0, MAX_EXPERTS),
    ):
        if value > limit:
            raise BackendError(f"the model's {name} is {value}, and the gpu kernels take at most {limit}")


def check_fits(spec: DecoderSpec, weights: Weights, weight_format: WeightFormat, free_bytes: int) -> None:
    count = count_weights(spec)
    sizes = {name: count * size for name, size in _WEIGHT_BYTES.items()}
    needed = weights.stored_bytes if weight_format == "published" else sizes[weight_format]
    if needed > free_bytes:
        shares = {n: needed * count_weights(part) / count for n, part in possible_splits(spec).items()}
        ranks = next((n for n, share in shares.items() if share < _WEIGHTS_SHARE * free_bytes), None)
        smaller = next((name for name in ("int8", "int4") if sizes[name] < free_bytes), None)
        remedies = (
            [f"--tensor-parallel-size {ranks} needs {gibibytes(shares[ranks])} on each"] if ranks else []
        )
        remedies += [f"--weights {smaller} needs {gibibytes(sizes[smaller])}"] if smaller else []
        raise BackendError(
            f"the model needs {gibibytes(needed)} of a GPU for {weight_format} weights alone, but this "
            f"replica has {gibibytes(free_bytes)}: {', and '.join(remedies) or 'use larger GPUs'}"
        )


def count_weights(spec: DecoderSpec) -> int:
    """The values in all matrices; norms and biases are negligible."""
    return sum(math.prod(shape) for shape in spec.shapes().values() if len(shape) > 1)
