"""Rotary frequencies under each kind of scaling, in float64.

A cached key is never rotated again, so a table that transformers varies with the sequence's length
(dynamic NTK, LongRoPE) is fixed here, for the server's window.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from model_runtime.errors import StartError


class RotaryTable(NamedTuple):
    frequencies: NDArray[np.float64]
    trained_tokens: int  # the longest context that this table supports
    amplitude: float = 1.0


@dataclass(frozen=True, slots=True)
class _Unscaled:
    base: float
    dimensions: int
    max_positions: int
    window: int

    def frequencies(self, base_factor: float = 1.0) -> NDArray[np.float64]:
        exponents = np.arange(0, self.dimensions, 2, dtype=np.float64) / self.dimensions
        return (self.base * base_factor) ** -exponents


def rotary_table(
    parameters: Mapping[str, Any], head_dim: int, max_positions: int, window: int | None = None
) -> RotaryTable:
    """The table for transformers' `rope_parameters`; `window` is the server's, if one is set."""
    given = {name: value for name, value in parameters.items() if value is not None}
    scaling = given.get("rope_type", "default")
    if scaling not in _SCALINGS:
        raise StartError(f"rope_type {scaling!r} is not supported; these are: {', '.join(_SCALINGS)}")
    scale, options = _SCALINGS[scaling]
    if unknown := given.keys() - {*_COMMON_OPTIONS, *options.split()}:
        raise StartError(f"the rotary option {min(unknown)} is not supported with rope_type {scaling!r}")
    # Proportional rotary pairs up all dimensions, and then leaves the slowest pairs unturned.
    share = 1.0 if scaling == "proportional" else given.get("partial_rotary_factor", 1.0)
    dimensions = int(head_dim * share)
    if dimensions % 2 or not 0 < dimensions <= head_dim:
        raise StartError(f"partial_rotary_factor {share} of head_dim {head_dim} is not a number of pairs")
    with np.errstate(all="ignore"):
        table = scale(_Unscaled(float(given["rope_theta"]), dimensions, max_positions, window or 0), given)
    if not (np.isfinite(table.frequencies).all() and 0 < table.amplitude < math.inf):
        raise StartError("rope_theta and the rotary scaling factors must be positive")
    return table


def _default(plain: _Unscaled, given: Mapping[str, Any]) -> RotaryTable:
    return RotaryTable(plain.frequencies(), plain.max_positions)


def _linear(plain: _Unscaled, given: Mapping[str, Any]) -> RotaryTable:
    return RotaryTable(plain.frequencies() / given["factor"], plain.max_positions)


def _proportional(plain: _Unscaled, given: Mapping[str, Any]) -> RotaryTable:
    turned = (
        np.arange(plain.dimensions // 2) < given.get("partial_rotary_factor", 1.0) * plain.dimensions // 2
    )
    return RotaryTable(plain.frequencies() * turned / given.get("factor", 1.0), plain.max_positions)


def _dynamic(plain: _Unscaled, given: Mapping[str, Any]) -> RotaryTable:
    factor = given["factor"]
    length = max(plain.max_positions, min(plain.window, int(plain.max_positions * factor)))
    stretch = factor * length / plain.max_positions - (factor - 1)
    return RotaryTable(plain.frequencies(stretch ** (plain.dimensions / (plain.dimensions - 2))), length)


def _llama3(plain: _Unscaled, given: Mapping[str, Any]) -> RotaryTable:
    frequencies = plain.frequencies()
    turns = frequencies * given["original_max_position_embeddings"] / math.tau
    low, high = given["low_freq_factor"], given["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return RotaryTable(frequencies * (kept + (1 - kept) / given["factor"]), plain.max_positions)


def _yarn(plain: _Unscaled, given: Mapping[str, Any]) -> RotaryTable:
    original = given["original_max_position_embeddings"]
    factor = given.get("factor", plain.max_positions / original)

    def pair_making(turns: float) -> float:
        return plain.dimensions / 2 * math.log(original / (turns * math.tau), plain.base)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_making(given.get("beta_fast") or 32), pair_making(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, plain.dimensions - 1)
    slowed = np.clip((np.arange(plain.dimensions // 2) - first) / (last - first or 0.001), 0, 1)
    weights = given.get("mscale"), given.get("mscale_all_dim")
    amplitude = gain(weights[0]) / gain(weights[1]) if weights[0] and weights[1] else gain(1)
    # YaRN's authors multiply the amplitude by this option, whereas transformers' own replaces it.
    amplitude *= given.get("attn_factor", given.get("yarn_attn_factor", 1.0))
    if given.get("extrapolation_factor", 1) != 1:
        raise StartError("the rotary option extrapolation_factor is supported only as 1")
    return RotaryTable(
        plain.frequencies() * (1 - slowed + slowed / factor),
        max(plain.max_positions, int(original * factor)),
        given.get("attention_factor", amplitude),
    )


def _longrope(plain: _Unscaled, given: Mapping[str, Any]) -> RotaryTable:
    original = given["original_max_position_embeddings"]
    factor = given.get("factor", plain.max_positions / original)
    amplitude = given.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))
    if plain.window > original:
        return RotaryTable(plain.frequencies() / given["long_factor"], plain.max_positions, amplitude)
    return RotaryTable(plain.frequencies() / given["short_factor"], original, amplitude)


_COMMON_OPTIONS = (
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "original_max_position_embeddings",
)
_SCALINGS: Mapping[str, tuple[Callable[[_Unscaled, Mapping[str, Any]], RotaryTable], str]] = {
    "default": (_default, ""),
    "linear": (_linear, "factor"),
    "proportional": (_proportional, "factor"),
    "dynamic": (_dynamic, "factor"),
    "llama3": (_llama3, "factor low_freq_factor high_freq_factor"),
    # `finetuned` is a remark in published configs, which changes nothing for static YaRN.
    "yarn": (
        _yarn,
        "factor attention_factor attn_factor yarn_attn_factor extrapolation_factor beta_fast beta_slow "
        "mscale mscale_all_dim truncate finetuned",
    ),
    "longrope": (_longrope, "factor attention_factor short_factor long_factor"),
}
