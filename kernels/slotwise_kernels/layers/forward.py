"""The order of a decoder's operations, written once. `TorchModel` runs this list, and the CPU compiles it.

The operations share three arrays with a row for each token: `residual`, the residual stream, which starts as
the embeddings; `x`, a normalized copy of it; and `branch`, the result of a mixer or a feed-forward part.
Norms and matrices are named as in `Weights`, and None stands for a norm that the model does not have.
"""

from typing import NamedTuple

from slotwise_kernels.layers.spec import Attention, DecoderSpec, Experts, Mlp


class Normalize(NamedTuple):
    """x = norm(residual)"""

    norm: str


class AddBranch(NamedTuple):
    """residual += post_norm(branch); then x = norm(residual). One operation, since backends fuse them."""

    post_norm: str | None
    norm: str | None


class Attend(NamedTuple):
    """branch = attention(x), which also writes the layer's cache."""

    layer: int
    attention: Attention
    q_norm: str | None
    k_norm: str | None


class FeedForward(NamedTuple):
    """branch = part(x)"""

    layer: int
    part: Mlp | Experts


Operation = Normalize | AddBranch | Attend | FeedForward


def forward_pass(spec: DecoderSpec) -> list[Operation]:
    """Everything between the embedding and the head, which reads the last `x`."""
    operations: list[Operation] = [Normalize("layers.0.attn_norm")]
    for number, layer in enumerate(spec.layers):
        norm = {name: f"layers.{number}.{name}" for name in layer.norms}.get
        operations.append(Attend(number, layer.mixer, norm("q_norm"), norm("k_norm")))
        if layer.parallel_residual:
            # The feed-forward part reads the layer's input. Without a norm of its own it reuses `x`.
            if mlp_norm := norm("mlp_norm"):
                operations.append(Normalize(mlp_norm))
            operations.append(AddBranch(norm("post_attn_norm"), None))
        else:
            operations.append(AddBranch(norm("post_attn_norm"), f"layers.{number}.mlp_norm"))
        next_norm = "final_norm" if number == spec.num_layers - 1 else f"layers.{number + 1}.attn_norm"
        operations += FeedForward(number, layer.feed_forward), AddBranch(norm("post_mlp_norm"), next_norm)
    return operations
