"""How matrices and activations lie in memory.

A matrix is a run of panels, each holding 16 outputs for all inputs, so that a product reads memory once,
in order. Inputs are padded with zeros to whole groups of 64. A panel is, by format:

    fp32, bf16   [input][16]
    int8         per group: [32 input pairs][16][2] bytes, then 16 bf16 scales
    int4         per half group: [4][16][2] words, each with the nibbles of 4 successive pairs,
                 lowest first; then 16 bf16 scales

Activations for the integer formats are, per group, 64 int16 values and a float32 scale. Sixteen bits cost
no more multiplications than eight on AVX2, and make their rounding negligible beside the weights'.
"""

FP32, BF16, INT8, INT4, FP16 = range(5)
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
ACTIVATION_GROUP_BYTES = 2 * GROUP + 4
# Leaves room to split a value into two signed bytes, for Arm's dot product.
ACTIVATION_LIMIT = 32639


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
