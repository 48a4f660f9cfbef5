"""What tensor parallelism costs the host: the time to hand a step to the ranks, and each rank's memory.

python -m benchmarks.ranks
"""

import multiprocessing
import pickle
import socket
import statistics
import sys
import time
from pathlib import Path

import psutil

from benchmarks.contenders import serving, slotwise_command
from model_runtime.parallel.channel import Channel
from slotwise_kernels.batch import Chunk
from slotwise_kernels.gpu.step import StepContents, StepPacker, bucket_sizes
from tests.resources import SMOL

_STEPS, _STEP_S = 500, 0.004
_CONTEXT_BLOCKS = 128


def _drain(end: socket.socket) -> None:
    channel = Channel(end.detach())
    while channel.receive():
        continue


def hand_over_ms(ranks: int, streams: int, tokens_each: int) -> tuple[float, float]:
    """The median and the 99th percentile, for real packed steps sent to processes that read them."""
    pairs = [socket.socketpair() for _ in range(ranks - 1)]
    readers = [multiprocessing.Process(target=_drain, args=(theirs,)) for _, theirs in pairs]
    for reader in readers:
        reader.start()
    channels, packer = (
        [Channel(own.detach()) for own, _ in pairs],
        StepPacker(bucket_sizes(2048), StepContents()),
    )
    blocks = list(range(_CONTEXT_BLOCKS))
    chunks = [Chunk([7] * tokens_each, 0, blocks, 1, table_id=n + 1) for n in range(streams)]
    times = []
    for _ in range(_STEPS):
        packed, began = packer.pack(chunks, {}), time.perf_counter()
        message = pickle.dumps(("follow", ((packed, {}),)))
        for channel in channels:
            channel.send_pickled(message)
        times.append((time.perf_counter() - began) * 1000)
        time.sleep(_STEP_S)
    for channel, reader in zip(channels, readers, strict=True):
        channel.send(None)
        reader.join()
    return statistics.median(times), statistics.quantiles(times, n=100)[-1]


def peak_mb(model: str, ranks: int) -> list[float]:
    """The most that each rank's process has had resident, rank 0 first."""
    flags = f"--kernels reference --weights fp32 -tp {ranks}"
    with serving(slotwise_command(model, flags)) as server:
        assert server.process is not None
        titled = ((" ".join(each.cmdline()), each) for each in server.process.children(recursive=True))
        found: list[psutil.Process] = [
            each for title, each in titled if ":model-" in title or "follower" in title
        ]
        lines = (Path(f"/proc/{each.pid}/status").read_text().partition("VmHWM:")[2] for each in found)
        return [int(line.split()[0]) / 1024 for line in lines]


def main() -> int:
    print("| Step | Ranks | Median | p99 |\n|---|---|---|---|")
    for name, streams, tokens in (
        ("1 stream", 1, 1),
        ("256 streams", 256, 1),
        ("2,048 prompt tokens", 1, 2048),
    ):
        for ranks in (2, 4, 8):
            print(
                "| {} | {} | {:.3f} ms | {:.3f} ms |".format(
                    name, ranks, *hand_over_ms(ranks, streams, tokens)
                )
            )
    print(f"\nPeak memory in MiB, for {SMOL} in fp32")
    for ranks in (1, 3):
        print(f"  {ranks} ranks: {', '.join(f'{size:,.0f}' for size in peak_mb(SMOL, ranks))}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
