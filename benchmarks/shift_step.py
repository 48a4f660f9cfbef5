"""The time of a step that shifts against one that does not, through the whole engine on the CPU kernels.

python -m benchmarks.shift_step [--model ID] [--n-ctx 2048] [--shifts 40]
"""

import argparse
import statistics
import time

from model_runtime.options import RuntimeOptions
from model_runtime.startup.build import build_core
from tests.engine.fakes import noise
from tests.engine.rig import Rig
from tests.resources import SMOL

# Each shift frees two blocks, and the steps between see nearly the same number of keys.
N_DISCARD = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--n-ctx", type=int, default=2048)
    parser.add_argument("--shifts", type=int, default=40)
    arguments = parser.parse_args()
    options = RuntimeOptions(
        model=arguments.model, kernels="cpu", ctx_size=arguments.n_ctx, speculation=False
    )
    rig = Rig(build_core(options), checked=False)
    answer = rig.submit(noise(arguments.n_ctx), max_tokens=10**6, n_discard=N_DISCARD, top_logprobs=None)
    rig.run_until(lambda: answer.tokens)

    seconds = []
    for _ in range(arguments.shifts * N_DISCARD):
        started = time.perf_counter()
        rig.step()
        seconds.append(time.perf_counter() - started)
    rig.core.decoder.close()

    plain = statistics.median(s for index, s in enumerate(seconds) if 0 < index % N_DISCARD < N_DISCARD - 1)
    print(f"{'a step without a shift':<36}{plain * 1e3:7.2f} ms")
    for name, first in [
        ("the step that frees the blocks", N_DISCARD - 1),
        ("the first with a moved window", 0),
    ]:
        median = statistics.median(seconds[first::N_DISCARD])
        print(f"{name:<36}{median * 1e3:7.2f} ms   {median / plain:.3f}x (at most 1.05)")


if __name__ == "__main__":
    main()
