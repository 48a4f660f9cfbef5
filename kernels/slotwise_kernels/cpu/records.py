"""The structures that Python fills in and compiled code reads. Unmarked fields are counts or addresses."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numpy.typing import NDArray

from slotwise_kernels.cpu.jit import inline
from slotwise_kernels.cpu.simd import operation

# What an operation does. CALL_ROWS and CALL_TASKS run the kernel that the operation names.
(
    EMBED, ROTATIONS, NORM, ADD_BRANCH, PRODUCT, LORA_DOWN, WRITE_CACHE, ATTEND, MERGE,
    CHOOSE, ROUTE, GATHER, COMBINE, TRIM, SAMPLE, CALL_ROWS, CALL_TASKS,
) = range(17)  # fmt: skip
# Which rows it runs over: the step's tokens, those that get logits, or (token, expert) pairs.
TOKENS, OUTPUTS, ASSIGNMENTS = range(3)
NO_ACTIVATION, SILU, GELU, GELU_TANH, SIGMOID, CLAMPED_SWIGLU = range(6)

BLOCK_ROWS = 64  # rows of one task in a product
FLOAT_TILE_ROWS = 6  # 12 of AVX2's 16 registers hold sums
QUERY_ROWS = 16  # tokens of one task in attention
SEGMENT_TOKENS = 256  # attention sums over aligned segments of keys, and merges these in order


def record(integers: str, reals: str = "") -> np.dtype[np.void]:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in reals.split()]
    return np.dtype(fields, align=True)


def reader(dtype: np.dtype[np.void]) -> Any:
    pointer = ir.ArrayType(ir.IntType(8), dtype.itemsize).as_pointer()
    return operation(from_dtype(dtype), types.int64)(lambda builder, at: builder.inttoptr(at, pointer))


# A buffer of float32 rows, zero beyond `width`. If `quantized` is set, writers keep that copy current.
ROWS = record("values stride_bytes width groups quantized group_bytes")

# A product with several `heads` has a matrix for each, as experts do. Head h has the rows from
# h * max_tokens on, in both buffers. A call runs `heads` tasks for each chunk, or one for each row.
OP = record(
    """
    code over source second target
    weights bias scales post_weights post_bias size
    format panels heads panel_bytes activation gated lora_target
    kind cache_offset kernel argument
    """,
    "eps scale cap alpha",
)

# The kernels of a `published_layout`, which a product or an embedding names as its `kernel`. They multiply
# so many rows by one panel, multiply one row by several panels, and read one row of a panel.
TILES = record("one two three four tallest most_rows stream row")

# One adapter's two factors for one product. Panel p reads `rank` of the down products, from `offsets[p]` on.
LORA = record("down down_panels up rank offsets format")

# Consecutive rows that share something: an expert's index, or the address of an adapter's LORA records.
RUN = record("first_row num_rows owner")

# Queries of one chunk. `region` is -1 for all keys, or names the region of the one `segment` to attend to.
QUERY_TILE = record("first_row num_rows blocks near_tables kept_blocks gap_blocks region segment part")

# For one AttentionKind: its pool, its shape, its rotary table, and then the step's plan.
# Row r's partial results are numbers first_part[r] up to first_part[r + 1].
KIND = record(
    """
    cache block_bytes
    num_heads num_kv_heads head_dim value_dim latent head_bytes padded_head_dim padded_value_dim
    frequencies pairs rotations query_period
    slots key_positions regions tiles num_tiles first_part
    """,
    "amplitude query_growth",
)

# `chunks` are RUN records, whose owner is the chunk's `state_source`. Only recurrent layers need them.
# The first two fields for pictures are a `batch.ChunkPictures`, or 0, and the last is `PictureSpec.axes`.
STATE = record(
    """
    ops num_ops kinds num_kinds threads scratch scratch_bytes max_tokens centered cache_format int8_cache
    num_experts active_experts sigmoid_scores renormalize num_groups active_groups group_ranked_by
    expert_runs num_expert_runs assigned_rows assignments shares
    states state_bytes chunks num_chunks state_slots
    num_tokens token_ids num_outputs output_rows partials
    adapter_runs num_adapter_runs lora_rows lora_stride_bytes
    product_kernel attention_kernel row_kernel num_draws sampler sampler_argument
    picture_table picture_embeddings picture_axes
    """
)

rows_at, op_at, lora_at, run_at, tile_at, kind_at, state_at = (
    reader(dtype) for dtype in (ROWS, OP, LORA, RUN, QUERY_TILE, KIND, STATE)
)
tiles_at = reader(TILES)
OP_BYTES, LORA_BYTES, RUN_BYTES, TILE_BYTES, KIND_BYTES = (
    dtype.itemsize for dtype in (OP, LORA, RUN, QUERY_TILE, KIND)
)


@inline
def count_rows(state: Any, op: Any) -> int:
    if op.over == OUTPUTS:
        return int(state.num_outputs)
    return int(state.num_tokens * (state.active_experts if op.over == ASSIGNMENTS else 1))


@inline
def rows_of_task(state: Any, op: Any, task: int, num_tasks: int) -> range:
    """One task's even share of an operation's rows."""
    num_rows = count_rows(state, op)
    return range(num_rows * task // num_tasks, num_rows * (task + 1) // num_tasks)


@inline
def scratch_of(state: Any, thread: int) -> int:
    return int(state.scratch + thread * state.scratch_bytes)


def address_of(values: NDArray[Any]) -> int:
    """Valid only while the caller holds `values`."""
    return values.ctypes.data


class StepArrays:
    """One step's lists of integers, where compiled code can read them.

    It avoids NumPy: a step's weights evict everything else from the processor's caches, and a cold call
    into NumPy then takes tens of microseconds.
    """

    def __init__(self) -> None:
        self._held: list[object] = []

    def add(self, integers: Sequence[int]) -> int:
        """Store the integers and return their address, which is valid for as long as this object lives."""
        words = array("q", integers)
        self._held.append(words)
        return words.buffer_info()[0]

    def hold(self, values: NDArray[Any]) -> int:
        self._held.append(values)
        return address_of(values)


def make(dtype: np.dtype[np.void], **fields: float) -> NDArray[np.void]:
    """One record, zero in all other fields."""
    record = np.zeros(1, dtype)
    for name, value in fields.items():
        record[name] = value
    return record
