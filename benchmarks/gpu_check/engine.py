"""Stage 2: the decoder and the engine, at real widths and mostly with few layers."""

from collections.abc import Iterator
from functools import partial

from benchmarks.gpu_check.accuracy import Case, engine_against_transformers
from benchmarks.gpu_check.bitwise import Sizes, batch_invariance, graphs_against_launches
from benchmarks.gpu_check.checks import Check, Options
from benchmarks.gpu_check.models import LLAMA, MIXTURE, QWEN, TINY, TINY_MIXTURE, random_checkpoint
from benchmarks.gpu_check.overlap import COMBINED, each_feature, overlapped_against_serial
from benchmarks.gpu_check.ranks import group_invariance, group_options
from model_runtime.context import ContextPolicy

_LAYERS = 2  # the fewest in which a layer reads keys that attention has shaped
OPTIONS = {"ctx_size": 4096, "kv_tokens": 16_384}
_PLAIN = Case("plain", 2500, 128)  # its prompt takes two steps
_EXTEND = {"grp_attn_n": 4, "grp_attn_w": 64}
_SHIFT = {"n_ctx": 400, "n_keep": 20, "n_discard": 88}
CASES = (
    _PLAIN,
    Case("shift", 396, 128, _SHIFT),
    Case("Self-Extend", 700, 128, _EXTEND),
    Case("shift and Self-Extend", 396, 128, _SHIFT | _EXTEND),
)
TINY_OPTIONS = {"ctx_size": 64, "kv_tokens": 256, "slots": 2, "step_tokens": 32}
_LOOSE = 3.0  # so few positions give only a rough figure for transformers' error
_TINY_CONTEXT = {"n_ctx": 12, "n_keep": 3, "n_discard": 4, "grp_attn_n": 2, "grp_attn_w": 2}
TINY_CASES = (
    Case("plain", 12, 2, tolerance=_LOOSE),
    Case("shift and Self-Extend", 12, 8, _TINY_CONTEXT, _LOOSE),
)
TINY_SIZES = Sizes(
    num_blocks=16,
    step_tokens=32,
    prompts=((2,), (5,)),
    streams=(2,),
    policies=(ContextPolicy(8, 2, 2, group=2, neighbours=2),),
    probe_tokens=9,
    compared_tokens=2,
    chunk_sizes=(3, 5),
    others=1,
    only_in_company=True,
)


def checks(options: Options) -> Iterator[Check]:
    return _tiny_checks() if options.tiny else _real_checks()


def _real_checks() -> Iterator[Check]:
    shallow = {name: random_checkpoint(name, _LAYERS) for name in (LLAMA, QWEN, MIXTURE)}
    for name in shallow:
        yield Check(
            f"transformers/{name}", partial(engine_against_transformers, name, _LAYERS, OPTIONS, CASES)
        )
    for name, weights in (LLAMA, "bf16"), (QWEN, "int8"), (MIXTURE, "bf16"):
        yield Check(
            f"graphs/{name}/{weights}", partial(graphs_against_launches, shallow[name], Sizes(), weights)
        )
    yield Check(
        f"overlap/{LLAMA}",
        partial(overlapped_against_serial, shallow[LLAMA], OPTIONS, each_feature(128), (5, 40, 300), 128),
    )
    for name in LLAMA, MIXTURE:
        yield Check(f"invariance/{name}", partial(batch_invariance, shallow[name], Sizes()))
    group = OPTIONS | group_options(most_ranks=8)
    for name in LLAMA, MIXTURE:
        yield Check(
            f"ranks/transformers/{name}", partial(engine_against_transformers, name, _LAYERS, group, CASES)
        )
    yield Check(f"ranks/invariance/{LLAMA}", partial(group_invariance, shallow[LLAMA], group, 64, 40))
    yield Check(
        f"transformers/{LLAMA}/all-layers",
        partial(engine_against_transformers, LLAMA, None, OPTIONS, [_PLAIN]),
    )


def _tiny_checks() -> Iterator[Check]:
    dense, mixture = random_checkpoint(TINY), random_checkpoint(TINY_MIXTURE)
    yield Check(
        f"transformers/{TINY}", partial(engine_against_transformers, TINY, None, TINY_OPTIONS, TINY_CASES)
    )
    yield Check(f"graphs/{TINY}/bf16", partial(graphs_against_launches, dense, TINY_SIZES, "bf16"))
    yield Check(f"overlap/{TINY}", partial(overlapped_against_serial, dense, TINY_OPTIONS, COMBINED, (2,), 4))
    yield Check(f"invariance/{TINY_MIXTURE}", partial(batch_invariance, mixture, TINY_SIZES))
    group = TINY_OPTIONS | group_options(most_ranks=2)
    yield Check(
        f"ranks/transformers/{TINY}", partial(engine_against_transformers, TINY, None, group, TINY_CASES[:1])
    )
    yield Check(f"ranks/invariance/{TINY}", partial(group_invariance, dense, group, 2, 1))
