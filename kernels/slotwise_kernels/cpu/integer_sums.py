"""Exact sums of unsigned weights times any 8-bit activations, as LLVM IR for each instruction set.

Each of several rows has a sum. `add` gives it the next four inputs, and their weights for 16 outputs.
"""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir

from slotwise_kernels.cpu import llvm
from slotwise_kernels.cpu.formats import PANEL
from slotwise_kernels.cpu.llvm import I8, I16, I32, INTS, filled
from slotwise_kernels.cpu.target import Target

QUAD_BYTES = 4 * PANEL  # four inputs' weights for a panel's outputs
QUADS = ir.VectorType(I8, QUAD_BYTES)


class X86Products:
    """x86's integer products, on vectors of one or two registers. Of bytes, the weights are unsigned."""

    def __init__(self, builder: Any, target: Target) -> None:
        self._builder, self._wide = builder, target.integer_path.startswith("avx512")
        self.has_vnni = target.integer_path.endswith("vnni")

    def add_quads(self, total: Any, weights: Any, inputs: Any) -> Any:
        """To 32-bit sums. Without VNNI, each pair of products must fit 16 bits."""

        def emit(total: Any, weights: Any, inputs: Any) -> Any:
            if not self.has_vnni:
                return self._widened(total, self._pairs(weights, inputs), 1)
            name = f"llvm.x86.avx512.vpdpbusd.{512 if self._wide else 256}"
            factors = (self._builder.bitcast(factor, total.type) for factor in (weights, inputs))
            return llvm.call(self._builder, name, total.type, total, *factors)

        return self._by_register(emit, total, weights, inputs)

    def add_pairs(self, pairs: Any, weights: Any, inputs: Any) -> Any:
        """To 16-bit sums, or to None."""

        def emit(pairs: Any, weights: Any, inputs: Any) -> Any:
            products = self._pairs(weights, inputs)
            return products if pairs is None else self._builder.add(pairs, products)

        return self._by_register(emit, pairs, weights, inputs)

    def add_widened(self, total: Any, pairs: Any, factor: int = 1) -> Any:
        """Add a multiple of the result of `add_pairs` to 32-bit sums, or to None."""
        return self._by_register(lambda total, pairs: self._widened(total, pairs, factor), total, pairs)

    def add_words(self, total: Any, first: Any, second: Any) -> Any:
        """To 32-bit sums, which must not overflow. Each lane of a factor holds two signed 16-bit integers."""

        def emit(total: Any, *factors: Any) -> Any:
            words = [self._builder.bitcast(each, ir.VectorType(I16, 2 * each.type.count)) for each in factors]
            if not self.has_vnni:
                return self._builder.add(total, self._word_pairs(*words))
            # The saturating form, since for Intel's processors LLVM splits the plain one in two again.
            name = f"llvm.x86.avx512.vpdpwssds.{512 if self._wide else 256}"
            return llvm.call(self._builder, name, total.type, total, *factors)

        return self._by_register(emit, total, first, second)

    def _word_pairs(self, first: Any, second: Any) -> Any:
        name = "llvm.x86.avx512.pmaddw.d.512" if self._wide else "llvm.x86.avx2.pmadd.wd"
        return llvm.call(self._builder, name, ir.VectorType(I32, first.type.count // 2), first, second)

    def _pairs(self, weights: Any, inputs: Any) -> Any:
        name = "llvm.x86.avx512.pmaddubs.w.512" if self._wide else "llvm.x86.avx2.pmadd.ub.sw"
        return llvm.call(self._builder, name, ir.VectorType(I16, weights.type.count // 2), weights, inputs)

    def _widened(self, total: Any, pairs: Any, factor: int) -> Any:
        sums = self._word_pairs(pairs, filled(pairs.type, factor))
        return sums if total is None else self._builder.add(total, sums)

    def _by_register(self, emit: Callable[..., Any], *values: Any) -> Any:
        builder, count = self._builder, 1 if self._wide else 2
        parts = ([None] * count if value is None else llvm.split(builder, value, count) for value in values)
        return llvm.join(builder, [_opaque(builder, emit(*each)) for each in zip(*parts, strict=True)])


def _opaque(builder: Any, register: Any) -> Any:
    """Hide an x86 register's origin. Otherwise LLVM regroups the sums into trees, which spill."""
    return builder.asm(
        ir.FunctionType(register.type, [register.type]), "", "=v,0", [register], side_effect=True
    )


def add_signed_quads(builder: Any, target: Target, total: Any, weights: Any, inputs: Any) -> Any:
    """For other processors, on which both factors are signed."""
    if target.integer_path == "arm-dotprod":
        parts = (llvm.split(builder, value, 4) for value in (total, weights, inputs))
        return llvm.join(builder, [signed_dot(builder, *each) for each in zip(*parts, strict=True)])
    words = ir.VectorType(I16, QUAD_BYTES)
    products = builder.mul(builder.sext(weights, words), builder.sext(inputs, words))
    pairs = builder.sext(_add_neighbours(builder, products), ir.VectorType(I32, 2 * PANEL))
    return builder.add(total, _add_neighbours(builder, pairs))


def signed_dot(builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
    return llvm.call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, weights, inputs)


def _add_neighbours(builder: Any, vector: Any) -> Any:
    return builder.add(
        *(llvm.shuffle(builder, vector, range(first, vector.type.count, 2)) for first in (0, 1))
    )


class X86Sums:
    """Without VNNI, products are added in 16 bits while they fit. 8-bit weights fit as two nibbles."""

    bias = 0  # what the sums lack, as a multiple of the inputs' sum

    def __init__(self, builder: Any, target: Target, largest_weight: int) -> None:
        self._builder, self._x86 = builder, X86Products(builder, target)
        self._by_nibbles = largest_weight > 128
        self._most_quads = (2**15 - 1) // (2 * 127 * (15 if self._by_nibbles else largest_weight))
        self._num_quads = 0
        self._totals: dict[int, Any] = {}  # by row
        self._pairs: dict[tuple[int, int], Any] = {}  # by row, and by the factor with which they count

    def add(self, weights: Any, rows: Iterable[Any]) -> None:
        builder, x86 = self._builder, self._x86
        if x86.has_vnni:
            for row, inputs in enumerate(rows):
                self._totals[row] = x86.add_quads(self._totals.get(row, filled(INTS, 0)), weights, inputs)
            return
        parts = {1: weights}
        if self._by_nibbles:
            parts = {1: builder.and_(weights, filled(QUADS, 15)), 16: builder.lshr(weights, filled(QUADS, 4))}
        for row, inputs in enumerate(rows):
            for factor, part in parts.items():
                self._pairs[row, factor] = x86.add_pairs(self._pairs.get((row, factor)), part, inputs)
        self._num_quads += 1
        if self._num_quads % self._most_quads == 0:
            self.totals()

    def totals(self) -> list[Any]:
        for (row, factor), pairs in self._pairs.items():
            self._totals[row] = self._x86.add_widened(self._totals.get(row), pairs, factor)
        self._pairs.clear()
        return list(self._totals.values())


class SignedSums:
    """8-bit weights are made signed by taking 128 off them."""

    def __init__(self, builder: Any, target: Target, largest_weight: int) -> None:
        self._builder, self._target = builder, target
        self.bias = 128 if largest_weight > 127 else 0
        self._totals: dict[int, Any] = {}

    def add(self, weights: Any, rows: Iterable[Any]) -> None:
        signed = self._builder.sub(weights, filled(QUADS, self.bias))
        for row, inputs in enumerate(rows):
            total = self._totals.get(row, filled(INTS, 0))
            self._totals[row] = add_signed_quads(self._builder, self._target, total, signed, inputs)

    def totals(self) -> list[Any]:
        return list(self._totals.values())
