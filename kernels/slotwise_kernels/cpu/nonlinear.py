"""Activation functions and soft-capping, on one vector. Each keeps a NaN."""

from typing import Any

from slotwise_kernels.cpu import simd
from slotwise_kernels.cpu.jit import inline
from slotwise_kernels.cpu.records import GELU, SILU


@inline
def bounded_exp(x: Any) -> Any:
    """exp(x), or a very large number where that would overflow."""
    return simd.exp(simd.minimum(simd.splat(87.0), x))


@inline
def times_sigmoid(factor: Any, logit: Any) -> Any:
    return factor / (simd.splat(1.0) + bounded_exp(simd.splat(0.0) - logit))


@inline
def soft_cap(x: Any, cap: float) -> Any:
    """cap * tanh(x / cap)"""
    growth, one = simd.exp(simd.minimum(simd.splat(40.0), x * simd.splat(2.0 / cap))), simd.splat(1.0)
    return (growth - one) / (growth + one) * simd.splat(cap)


@inline
def activate(activation: int, x: Any) -> Any:
    """SILU, GELU or GELU_TANH."""
    one, zero = simd.splat(1.0), simd.splat(0.0)
    if activation == GELU:
        # erfc by Abramowitz and Stegun's 7.1.26, within 1.5e-7.
        z = simd.maximum(x, zero - x) * simd.splat(0.7071067811865476)
        t = one / simd.fma(z, simd.splat(0.3275911), one)
        series = simd.fma(
            simd.fma(t, simd.splat(1.061405429), simd.splat(-1.453152027)), t, simd.splat(1.421413741)
        )
        series = simd.fma(simd.fma(series, t, simd.splat(-0.284496736)), t, simd.splat(0.254829592))
        tail = series * t * simd.exp(zero - z * z) * simd.splat(0.5)
        return x * simd.select(simd.greater(x, zero), one - tail, tail)
    # GELU's tanh form is x * sigmoid(a cubic), as SiLU is x * sigmoid(x).
    logit = (
        x if activation == SILU else x * simd.fma(x * x, simd.splat(0.0713548163), simd.splat(1.5957691216))
    )
    return times_sigmoid(x, logit)


@inline
def clamped_swiglu(gate: Any, up: Any, alpha: float, limit: float) -> Any:
    """See `spec.ClampedSwiglu`."""
    high = simd.splat(limit)
    gate, up = simd.minimum(high, gate), simd.minimum(high, simd.maximum(simd.splat(-limit), up))
    return times_sigmoid(gate, gate * simd.splat(alpha)) * (up + simd.splat(1.0))
