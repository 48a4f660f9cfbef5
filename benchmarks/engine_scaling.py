"""The engine's own CPU time for each token, over a decoder that does nothing, and at ten times the size.

python -m benchmarks.engine_scaling
"""

import random
import statistics
import time
from collections.abc import Sequence
from types import SimpleNamespace

from model_runtime.engine.kv.block_pool import blocks_for
from slotwise_kernels.batch import BLOCK_TOKENS, Chunk
from slotwise_kernels.sampling import Draw, Drawn
from tests.engine.fakes import FIRST_BYTE, fake_rig, noise

BASE = {"streams": 16, "waiting_requests": 100, "cached_blocks": 2000, "output_tokens": 600}
WINDOW = 512
STEPS, ROUNDS = 100, 7


class Scene:
    """An engine in a steady state: every slot decodes, and every new block evicts a cached one or shifts."""

    def __init__(self, streams: int, waiting_requests: int, cached_blocks: int, output_tokens: int) -> None:
        blocks = cached_blocks + streams * (blocks_for(WINDOW) + 2)
        self.streams = streams
        self.rig = rig = fake_rig(
            window=WINDOW, slots=streams, blocks=blocks, step_tokens=2048, checked=False
        )
        self._drawn = [Drawn(FIRST_BYTE + byte) for byte in range(256)]
        rig.core.decoder.launch = self._launch
        for seed in range(blocks * BLOCK_TOKENS // WINDOW):
            rig.generate(noise(WINDOW, -seed - 1), max_tokens=0)
        settings = {"max_tokens": 10**6, "stop": ("\n\nUser:",), "loop_guard": True, "top_logprobs": None}
        for number in range(streams + waiting_requests):
            rig.submit(noise(128, number), tenant=str(number % 4), **settings)
        for job in rig.core.jobs.open:
            job.sink = lambda delta: None
        rig.step(output_tokens)

    def _launch(self, chunks: Sequence[Chunk], draws: Sequence[Draw]) -> SimpleNamespace:
        return SimpleNamespace(result=lambda: random.choices(self._drawn, k=len(draws)))

    def microseconds_a_token(self) -> float:
        started = time.thread_time()
        self.rig.step(STEPS)
        return (time.thread_time() - started) / STEPS / self.streams * 1e6


def main() -> None:
    scenes = {"base": Scene(**BASE)}
    scenes |= {f"{name} {10 * size:,}": Scene(**BASE | {name: 10 * size}) for name, size in BASE.items()}
    rounds = [[scene.microseconds_a_token() for scene in scenes.values()] for _ in range(ROUNDS)]
    costs = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print("base:", ", ".join(f"{name} {size:,}" for name, size in BASE.items()))
    for name, cost in zip(scenes, costs, strict=True):
        print(f"{name:<26}{cost:6.1f} µs a token   {cost / costs[0]:.2f}x")


if __name__ == "__main__":
    main()
