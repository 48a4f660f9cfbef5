"""The memory layout of packed matrices and quantized activations.

A matrix is a run of panels, each holding 16 outputs for all inputs, so that a product reads memory once,
in order. Inputs are padded with zeros to whole groups of 64. A panel is, by format:

    fp32, bf16   [input][16]
    int8         per group: [16 input quads][16][4] bytes, each a level plus 128; then 16 bf16 scales
    int4         per half group: [4][16][4] bytes, each with the levels plus 8 of two successive quads,
                 the first in its low nibble; then 16 bf16 scales

For the integer formats, activations are rounded to 8 bits too. That would cost much quality, since a few
large ones would set each group's scale. So each group of weights and of activations first has its signs
flipped by FLIPS and is multiplied by the orthogonal Hadamard matrix. That leaves every product as it
was, and spreads an outlier over the whole group.

A group of activations is 64 int8 levels, a float32 scale, and the int32 values that sums start from to
cancel the weights' offset: one for int8, and one for each half for int4.

A checkpoint's own quantization is kept as `published_layout` describes. Its products read "plain" groups of
activations: 64 int8 levels, a float32 scale for each 32, and the float32 sums of each 32 and of each 16.
"""

FP32, BF16, INT8, INT4, FP16, PUBLISHED, INT16 = range(7)
FORMAT_CODES = {"fp32": FP32, "bf16": BF16, "int8": INT8, "int4": INT4}

PANEL = 16
GROUP = 64
INT4_GROUP = 32
SCALES_BYTES = 2 * PANEL
# One panel's bytes for a group of inputs, by format code.
GROUP_BYTES = (
    4 * PANEL * GROUP,
    2 * PANEL * GROUP,
    PANEL * GROUP + SCALES_BYTES,
    PANEL * GROUP // 2 + 2 * SCALES_BYTES,
)
ACTIVATION_SCALE, INT8_START, INT4_STARTS, ACTIVATION_GROUP_BYTES = GROUP, GROUP + 4, GROUP + 8, GROUP + 16
PLAIN_GROUP, PLAIN_SCALES, PLAIN_GROUP_BYTES = 32, GROUP, GROUP + 32
PLAIN_SUMS_32, PLAIN_SUMS_16 = GROUP + 8, GROUP + 16
# Bounds each level, and also the sum of two neighbours, because x86 adds their two products in 16 bits.
ACTIVATION_LIMIT = 127
# These signs spread a group's mean evenly too, which the Hadamard matrix alone would gather in one place.
FLIPS = tuple((-1.0) ** (index & index >> 3).bit_count() for index in range(GROUP))


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
