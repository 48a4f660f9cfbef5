"""Philox4x32-10 (Salmon et al., 2011): randomness as a pure function, with no state to share or restore."""

ROUNDS = 10
MULTIPLIER_0, MULTIPLIER_1 = 0xD2511F53, 0xCD9E8D57
KEY_STEP_0, KEY_STEP_1 = 0x9E3779B9, 0xBB67AE85
WORD = 0xFFFFFFFF


def philox(counter: tuple[int, int, int, int], key: tuple[int, int]) -> tuple[int, int, int, int]:
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(ROUNDS):
        left, right = MULTIPLIER_0 * c0, MULTIPLIER_1 * c2
        c0, c1, c2, c3 = (right >> 32) ^ c1 ^ k0, right & WORD, (left >> 32) ^ c3 ^ k1, left & WORD
        k0, k1 = (k0 + KEY_STEP_0) & WORD, (k1 + KEY_STEP_1) & WORD
    return c0, c1, c2, c3


def uniform(seed: int, choice: int, position: int, purpose: int) -> float:
    """53 random bits, as a number from 0 below 1."""
    high, low, _, _ = philox((position, choice, purpose, 0), (seed & WORD, seed >> 32))
    return (high << 21 | low >> 11) / 2**53
