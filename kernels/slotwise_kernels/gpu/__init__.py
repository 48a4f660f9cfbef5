"""Triton kernels."""

from slotwise_kernels.gpu.releases import even_out

even_out()
