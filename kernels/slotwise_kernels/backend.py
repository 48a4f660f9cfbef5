"""The interface between the engine and a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from slotwise_kernels.batch import Chunk, PoolPart
from slotwise_kernels.layers.spec import Adapter, WeightFormat
from slotwise_kernels.sampling import Draw, Drawn

if TYPE_CHECKING:
    from slotwise_kernels.layers.collectives import Collectives

StatesReader = Callable[[], NDArray[np.float32]]


class BackendError(RuntimeError):
    """A backend cannot start. The message is one line that says what is needed."""


@dataclass(frozen=True, slots=True)
class DecoderOptions:
    """Each backend's decoder is built as `Decoder(spec, weights, options, progress)`."""

    weights: WeightFormat
    max_step_tokens: int = 512  # the most tokens in one step
    max_step_outputs: int = 64  # the most rows of logits in one step
    threads: int = 1
    deterministic: bool = False
    cuda_graphs: bool = True
    gpu_fraction: float = 1.0
    small_cache: bool = False  # keys and values in 8 bits: int8 on a CPU, otherwise FP8
    keeps_states: bool = False  # `Step.states` will be called
    host_bytes: int | None = None  # the main memory left to this process, where a limit may apply
    collectives: "Collectives | None" = None  # if the spec is one rank's


class Step(Protocol):
    """A launched step. Its results are valid until the next launch, or with `overlaps` the one after that."""

    def result(self) -> list[Drawn]:
        """Wait for the draws, one for each `Draw` given."""

    def logits(self, output: int) -> NDArray[np.float32]:
        """A copy of one output's logits as the model gave them, before any sampler stage."""

    def states(self) -> StatesReader:
        """Gives the final states [outputs, hidden] that the logits came from, also after later steps."""


class Decoder(Protocol):
    """One model and its KV pool on one device. One thread at a time may use it."""

    @property
    def overlaps(self) -> bool:
        """Whether this is an `OverlappingDecoder`."""

    @property
    def block_bytes(self) -> int:
        """The size of one block of keys and values, over all layers."""

    @property
    def sliding_block_bytes(self) -> int:
        """The part of `block_bytes` that lies in layers with a sliding window, which may be all of it."""

    @property
    def state_bytes(self) -> int:
        """The size of one recurrent state, over all layers; 0 if the model has no recurrent layer."""

    @property
    def weight_bytes(self) -> int: ...

    def free_bytes(self) -> int:
        """The memory available for the KV pool, after setting aside what the largest step needs."""

    def allocate(self, num_blocks: int, num_sliding_blocks: int | None = None, num_states: int = 0) -> None:
        """Create the pools, once, before the first step. By default sliding layers get `num_blocks` too."""

    def launch(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> Step:
        """Write the chunks' keys and values, and sample their outputs in order.

        `draws` has one entry for each output, or is empty to compute logits alone.
        In each layer all keys are written before any is read. The caller may change the chunks once this
        returns, and the draws once it has their result.
        """

    def read_entry(self, parts: Sequence[PoolPart], entry: int) -> NDArray[np.uint8]:
        """A copy of one block or state of each part. Another thread may call this while steps run."""

    def write_entry(self, parts: Sequence[PoolPart], entry: int, content: NDArray[np.uint8]) -> None:
        """The reverse. It comes after the steps that have been launched, and is complete on return."""

    def prepare_adapter(self, adapter: Adapter) -> Adapter:
        """Do the slow part of `add_adapter` ahead. Another thread may call this while steps run."""

    def add_adapter(self, name: str, adapter: Adapter) -> int:
        """Make `name` usable in chunks; returns the bytes that it holds."""

    def remove_adapter(self, name: str) -> None: ...

    def close(self) -> None:
        """End the backend's threads."""


class RankDecoder(Decoder, Protocol):
    """A decoder that can be one of several ranks. Only rank 0 gets `launch`."""

    announce: Callable[[Any], None] | None  # if set, `launch` first gives it the step, to pickle at once

    def follow(self, step: Any) -> None:
        """Run a step that rank 0 has announced."""


class UnsampledStep(Step, Protocol):
    """A step whose forward pass was launched without draws."""

    def sample(self, draws: Sequence[Draw]) -> None:
        """Launch the sampler, with one draw for each output. Call it before the decoder's next launch."""


class OverlappingDecoder(Decoder, Protocol):
    """A decoder whose `launch` returns early, and accepts tokens that the step before has yet to draw.

    So a forward pass can be queued behind the running step. Only its sampler has to wait for that step's
    tokens, since grammars and penalties depend on them.
    """

    def launch(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> UnsampledStep:
        """Like `Decoder.launch`. If `draws` is empty, they may be given to the step's `sample` later."""
