"""Times work on the device, and measures the two limits that a speed is a share of.

In Triton's interpreter each function runs its work once, by the host's clock.
"""

import functools
import statistics
import time
from collections.abc import Callable

import torch

from slotwise_kernels.gpu.language import INTERPRETED

DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)

Work = Callable[[], object]


def synchronize() -> None:
    if not INTERPRETED:
        torch.cuda.synchronize()


def wall_seconds(work: Work) -> float:
    """One run by the host's clock, from an idle device until it is idle again."""
    synchronize()
    started = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - started


def median_wall_seconds(work: Work, repeats: int = 20) -> float:
    if INTERPRETED:
        return wall_seconds(work)
    work()
    return statistics.median(wall_seconds(work) for _ in range(repeats))


def event_seconds(work: Work, repeats: int = 10, head_start_s: float = 1e-3) -> float:
    """The device's median time for `work`, which must not wait for the device, but need not be capturable.

    The device first spins for about `head_start_s`, so that the host's time for the launches is not counted.
    """
    if INTERPRETED:
        return wall_seconds(work)
    work()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        torch.cuda._sleep(int(head_start_s * 2e9))  # in cycles of a clock near 2 GHz
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def graph_seconds(*works: Work, calls: int = 10, repeats: int = 5) -> float:
    """The device's median time for one call, when a CUDA graph replays `calls` of them back to back.

    The calls take `works` in turn. Give several, with separate inputs, if those fit in the L2 cache.
    """
    if INTERPRETED:
        return wall_seconds(works[0])
    calls = max(calls, len(works))
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for work in works:  # a capture may not compile a kernel, nor allocate cuBLAS's workspace
            work()
        stream.synchronize()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for call in range(calls):
                works[call % len(works)]()
        finally:
            graph.capture_end()
    return event_seconds(graph.replay, repeats, head_start_s=1e-4) / calls


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@functools.cache
def memory_bytes_per_s() -> float:
    """The memory limit: a copy far larger than the cache, counting the bytes read and the bytes written."""
    source = torch.randn(2**16 if INTERPRETED else 2**28, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / event_seconds(lambda: target.copy_(source))


@functools.cache
def cublas_flops() -> float:
    """The arithmetic limit, in operations a second: a large bf16 product of random values."""
    size = 64 if INTERPRETED else 8192
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device=DEVICE)
    return 2 * size**3 / event_seconds(lambda: a @ b.T)
