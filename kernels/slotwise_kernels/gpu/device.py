"""The device, its memory, and all calls into CUDA. Under Triton's interpreter the CPU stands in."""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from slotwise_kernels.backend import BackendError
from slotwise_kernels.gpu.language import INTERPRETED
from slotwise_kernels.gpu.tiles import tuned_tiles

Forward = Callable[[], Tensor]

_OLDEST_CAPABILITY = (8, 0)  # the first with bfloat16 tensor cores
_INTERPRETER_BYTES = 2**31


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB"


class HostDevice:
    """Runs each operation at once on CPU tensors, and captures a function by keeping it."""

    torch_device = torch.device("cpu")

    def tuned_tiles(self) -> Mapping[str, Sequence[int]]:
        return {}

    def free_bytes(self) -> int:
        """What this replica may still take."""
        return _INTERPRETER_BYTES

    def peak_bytes(self, work: Callable[[], None]) -> int:
        """Run `work`; returns the most that it held beyond what it keeps."""
        work()
        return 0

    def stage(self, data: "array[int]") -> Tensor:
        """`data`, where a copy with non_blocking=True does not wait, and may outlive the result."""
        return torch.frombuffer(data, dtype=torch.int32)

    def stage_floats(self, values: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(values)

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for the work launched until now, and raises its errors."""
        return lambda: None

    @contextmanager
    def beside_steps(self) -> Iterator[None]:
        """For another thread's copies.

        They follow what is queued, hold up no later step, and end in the block.
        """
        yield

    def capture(self, forward: Forward) -> Forward:
        """Returns a replay of `forward`, whose result is valid until the next replay of any capture.

        `forward` may run now, so running it twice must do no harm.
        """
        return forward


class CudaDevice:
    """The first visible GPU: Ray shows a replica only its own. `HostDevice` describes the methods."""

    torch_device = torch.device("cuda", 0)

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction
        self._graph_pool = torch.cuda.graph_pool_handle()

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def tuned_tiles(self) -> Mapping[str, Sequence[int]]:
        return tuned_tiles(torch.cuda.get_device_name(), torch.cuda.get_device_capability())

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return max(0, min(free, int(total * self._fraction) - torch.cuda.memory_reserved()))

    def peak_bytes(self, work: Callable[[], None]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        work()
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_reserved()
        torch.cuda.empty_cache()
        return peak - torch.cuda.memory_reserved()

    def stage(self, data: "array[int]") -> Tensor:
        # PyTorch keeps pinned buffers for reuse, and hands one out again only once its copy has ended.
        return torch.frombuffer(data, dtype=torch.int32).pin_memory()

    def stage_floats(self, values: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(values).pin_memory()

    def mark(self) -> Callable[[], None]:
        event = torch.cuda.Event()
        event.record()
        return event.synchronize

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    @contextmanager
    def beside_steps(self) -> Iterator[None]:
        # A step in flight may still use a block that has been freed since its launch.
        self._copy_stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(self._copy_stream):
            yield
        self._copy_stream.synchronize()

    def capture(self, forward: Forward) -> Forward:
        # PyTorch keeps a cuBLAS workspace for each stream, and frees a stream's when any graph that was
        # captured on it is destroyed. So nothing but this device's captures runs on the capture stream:
        # its workspace then comes from the graphs' own pool, which no direct launch allocates from and
        # which lasts as long as the last graph. For the same reason the warm-up stays on the usual stream.
        forward()  # a capture may not load a kernel, nor create this thread's cuBLAS handle
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_pool, self._capture_stream, "thread_local"):
            result = forward()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


Device = HostDevice | CudaDevice


def find_device(fraction: float) -> Device:
    if INTERPRETED:
        return HostDevice()
    if not torch.cuda.is_available():
        cause = "no CUDA device is visible" if torch.version.cuda else "this PyTorch was built without CUDA"
        raise BackendError(
            f"the gpu kernels need an NVIDIA GPU and a CUDA build of PyTorch, but {cause}; "
            "use --kernels cpu to run without one"
        )
    capability = torch.cuda.get_device_capability()
    if capability < _OLDEST_CAPABILITY:
        raise BackendError(
            "the gpu kernels need compute capability 8.0 (Ampere) or later, "
            f"but the {torch.cuda.get_device_name()} has {capability[0]}.{capability[1]}"
        )
    try:
        triton.runtime.driver.active.get_current_target()  # the first use builds Triton's own C module
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise BackendError(
            f"Triton cannot start; it needs a C compiler, Python's headers and a writable cache: {cause}"
        ) from error
    return CudaDevice(fraction)


@contextmanager
def explain_exhaustion(message: str) -> Iterator[None]:
    """Running out of memory leaves the device usable, unlike any other CUDA error."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise BackendError(message) from error
