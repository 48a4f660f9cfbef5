"""Stage 3: the checks of the first two stages, for recurrent, latent and other layers unlike Llama's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from benchmarks.gpu_check import engine, kernels
from benchmarks.gpu_check.accuracy import engine_against_transformers
from benchmarks.gpu_check.bitwise import Sizes, batch_invariance, graphs_against_launches
from benchmarks.gpu_check.checks import Check, Options, Row
from benchmarks.gpu_check.models import SHORTENED, TINY_HYBRID, random_checkpoint


def checks(options: Options) -> Iterator[Check]:
    if options.tiny:
        name, cases = TINY_HYBRID, engine.TINY_CASES[:1]
        yield Check(
            f"{name}/transformers",
            partial(engine_against_transformers, name, None, engine.TINY_OPTIONS, cases),
        )
        yield Check(f"{name}/invariance", partial(_on_checkpoint, batch_invariance, name, engine.TINY_SIZES))
        return
    # Every model's most telling check comes first, in case the stage runs out of time.
    for name in SHORTENED:
        yield Check(
            f"{name}/transformers",
            partial(engine_against_transformers, name, None, engine.OPTIONS, engine.CASES),
        )
    for name in SHORTENED:
        for label, variant in kernels.VARIANTS.items():
            run = partial(kernels.kernels_against_reference, name, None, variant, kernels.LONG_CONTEXT)
            yield Check(f"{name}/kernels/{label}", run)
        yield Check(f"{name}/graphs", partial(_on_checkpoint, graphs_against_launches, name, Sizes(), "bf16"))
        yield Check(f"{name}/invariance", partial(_on_checkpoint, batch_invariance, name, Sizes()))


def _on_checkpoint(check: Callable[..., Iterator[Row]], name: str, *arguments: Any) -> Iterator[Row]:
    return check(random_checkpoint(name), *arguments)
