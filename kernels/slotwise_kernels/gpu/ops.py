"""The Triton kernels under the signatures of `reference.ops`."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from slotwise_kernels.gpu import attention, experts, lora, matmul, pointwise, rotary
from slotwise_kernels.spec import Activation
from slotwise_kernels.torch_ops import Matrix, Mixture


@dataclass(frozen=True)
class GpuOps:
    deterministic: bool = False

    pack = staticmethod(matmul.pack)
    embed = staticmethod(matmul.embed)
    normalize = staticmethod(pointwise.normalize)
    add_normalize = staticmethod(pointwise.add_normalize)
    activate = staticmethod(pointwise.activate)
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    attend = staticmethod(attention.attend)
    add_adapters = staticmethod(lora.add_adapters)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        # cuBLAS chooses its order of summation by the number of rows.
        if self.deterministic or matrix.scales is not None:
            return matmul.product(x, matrix, x.dtype, self.deterministic)
        return functional.linear(x, matrix.weight, matrix.bias)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if x.dtype == torch.float32:
            return self.linear(x, matrix)
        return matmul.product(x, matrix, torch.float32, self.deterministic)

    def mix(self, x: Tensor, mixture: Mixture, activation: Activation) -> Tensor:
        return experts.mix(x, mixture, activation, self.deterministic)
