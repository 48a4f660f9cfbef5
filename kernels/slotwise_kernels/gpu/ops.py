"""The Triton kernels under the signatures of `reference.ops`."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from slotwise_kernels.gpu import attention, experts, lora, matmul, pointwise, recurrence, rotary
from slotwise_kernels.gpu.tiles import Tiles
from slotwise_kernels.layers.ops import Matrix, Mixture
from slotwise_kernels.layers.spec import Activation


@dataclass(frozen=True)
class GpuOps:
    tiles: Tiles = field(default_factory=Tiles)

    pack = staticmethod(matmul.pack)
    embed = staticmethod(matmul.embed)
    normalize = staticmethod(pointwise.normalize)
    add_normalize = staticmethod(pointwise.add_normalize)
    activate = staticmethod(pointwise.activate)
    gate = staticmethod(pointwise.gate)
    rotate_and_store = staticmethod(rotary.rotate_and_store)
    attend = staticmethod(attention.attend)
    recur = staticmethod(recurrence.recur)
    add_adapters = staticmethod(lora.add_adapters)
    add_adapters_by_head = staticmethod(lora.add_adapters_by_head)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self.tiles.leaves_to_cublas(matrix.weight.dtype, len(x)):
            return functional.linear(x, matrix.weight, matrix.bias)
        return matmul.product(x, matrix, x.dtype, self.tiles)

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        return matmul.product_by_head(x, stack, self.tiles)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if x.dtype == torch.float32:
            return self.linear(x, matrix)
        if x.is_cuda and matrix.bias is None and self.tiles.leaves_to_cublas(matrix.weight.dtype, len(x)):
            return torch.mm(x, matrix.weight.T, out_dtype=torch.float32)
        return matmul.product(x, matrix, torch.float32, self.tiles)

    def mix(self, x: Tensor, router_x: Tensor, mixture: Mixture, activation: Activation) -> Tensor:
        return experts.mix(x, self.logits(router_x, mixture.router), mixture, activation, self.tiles)
