"""The instruction set that kernels are compiled for."""

from dataclasses import dataclass

import llvmlite.binding
from numba.core.registry import cpu_target

from slotwise_kernels.cpu.llvm import TO_L1, TO_L2

_PREFETCH_BYTES = 2048


@dataclass(frozen=True, slots=True)
class Target:
    triple: str
    features: frozenset[str]

    @classmethod
    def parse(cls, triple: str, features: str) -> "Target":
        """`features` is LLVM's list, such as "+avx2,-avx512f"."""
        return cls(triple, frozenset(name[1:] for name in features.split(",") if name.startswith("+")))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def converts_halves(self) -> bool:
        return self.is_arm or "f16c" in self.features

    @property
    def is_wide(self) -> bool:
        """Whether it has 32 registers of 16 floats each. Others have room for only 8 such vectors."""
        return "avx512bw" in self.features

    @property
    def stream_locality(self) -> int:
        """The cache into which data from main memory is prefetched.

        L2 can have more lines in flight than L1, which is faster. That has been measured only with AVX-512.
        """
        return TO_L2 if self.is_wide else TO_L1

    def prefetch_distance(self, num_streams: int) -> int:
        """How many bytes ahead to prefetch in each stream of weights, or 0 for no prefetching.

        Prefetching more than two streams into L1 is slower than leaving them to the hardware.
        """
        if num_streams <= 2:
            return _PREFETCH_BYTES
        return _PREFETCH_BYTES // 2 if self.stream_locality == TO_L2 else 0

    @property
    def multiplies_words(self) -> bool:
        """Whether one instruction multiplies pairs of 16-bit integers and adds each pair's products."""
        return self.integer_path.startswith("avx")

    @property
    def integer_path(self) -> str:
        """Which instructions multiply quantized weights."""
        if "avx512bw" in self.features:
            return "avx512-vnni" if "avx512vnni" in self.features else "avx512"
        if "avx2" in self.features:
            return "avx-vnni" if "avxvnni" in self.features else "avx2"
        return "arm-dotprod" if self.is_arm and "dotprod" in self.features else "portable"


def host() -> Target:
    """This processor, as Numba sees it: NUMBA_CPU_NAME=generic forces the portable code."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return Target.parse(llvmlite.binding.get_process_triple(), features)
