"""Logits that must be equal bit for bit: with graphs and without, and in any batch with `deterministic`."""

import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.gpu_check.checks import Row, passed_if
from benchmarks.gpu_check.client import random_prompt, release_memory
from model_runtime.context import ContextPolicy
from model_runtime.models.loading import Checkpoint
from model_runtime.startup.sizing import GPU_SLOTS, GPU_STEP_TOKENS, SPARE_OUTPUTS
from slotwise_kernels.backend import Decoder, DecoderOptions, Step
from slotwise_kernels.batch import Chunk
from slotwise_kernels.gpu.decoder import GpuDecoder
from slotwise_kernels.gpu.language import INTERPRETED
from slotwise_kernels.layers.spec import WeightFormat
from tests.decoders import NO_SHIFT, Feed

Logits = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Sizes:
    num_blocks: int = 2048
    step_tokens: int = GPU_STEP_TOKENS
    # For the graphs: each mixed step's new prompts, beside a token of each earlier stream; then decoding.
    prompts: tuple[tuple[int, ...], ...] = (
        (1500,), (33,), (100, 7), (700, 300), (2,) * 60, (1900,), (9,) * 190,
    )  # fmt: skip
    streams: tuple[int, ...] = (256, 200, 129, 64, 64, 33, 16, 9, 5, 3, 2, 1, 1)
    # For invariance: the probe's policies and length, its last tokens that are compared, and its company.
    policies: tuple[ContextPolicy, ...] = (NO_SHIFT, ContextPolicy(900, 20, 96, group=4, neighbours=128))
    probe_tokens: int = 1100
    compared_tokens: int = 24
    chunk_sizes: tuple[int, ...] = (333, 1, 17, 64, 130, 2)
    others: int = 60
    only_in_company: bool = False  # leaves out the probe's runs alone


_DECODED = ()  # in place of chunk sizes: a prompt, and then the compared tokens one by one
_OTHERS_CHUNK_SIZES = (5, 1, 1, 40, 1, 1, 1)
_OTHERS_EXTENDED = ContextPolicy(48, 4, 8, group=2, neighbours=2)


def graphs_against_launches(checkpoint: Checkpoint, sizes: Sizes, weights: WeightFormat) -> Iterator[Row]:
    """Both decoders pad a step to the same bucket, so cuBLAS sums in the same order."""
    (replayed, replays), (launched, stray_replays) = (
        _play_steps(checkpoint, sizes, weights, cuda_graphs=graphs) for graphs in (True, False)
    )
    mixed = len(sizes.prompts)
    for name, steps in ("prompts beside decoding", slice(mixed)), ("decoding", slice(mixed, None)):
        yield _equality(name, np.concatenate(replayed[steps]), np.concatenate(launched[steps]))
    if not INTERPRETED:
        count = sum(map(bool, replays))
        yield Row(
            "steps that replayed a graph",
            passed_if(count == len(replays) and not any(stray_replays)),
            count,
            target=f"all {len(replays)}, and none without graphs",
            details={"replays": replays, "without_graphs": stray_replays},
        )


def batch_invariance(checkpoint: Checkpoint, sizes: Sizes) -> Iterator[Row]:
    """One sequence's last logits, however it is cut and whatever shares its steps."""
    vocab_size = checkpoint.spec.vocab_size
    tokens = random_prompt(sizes.probe_tokens, vocab_size, seed=0)
    seeds = itertools.count(1)
    with _open(checkpoint, sizes, "bf16", deterministic=True) as decoder:

        def probe(
            tokens: list[int],
            policy: ContextPolicy,
            chunks: Sequence[int],
            company: ContextPolicy | None = None,
        ) -> Logits:
            others = [
                Feed(random_prompt(4 * sizes.probe_tokens, vocab_size, next(seeds)), company)
                for _ in range(sizes.others)
                if company is not None
            ]
            return _probe(decoder, sizes, Feed(tokens, policy), chunks, others, next(seeds))

        whole = [len(tokens)]
        for policy in sizes.policies:
            kind = "plain" if policy is NO_SHIFT else "shift and Self-Extend"
            expected = probe(tokens, policy, whole)
            for name, chunks, company in (
                ("in other chunks", sizes.chunk_sizes, None),
                ("decoded alone", _DECODED, None),
                ("decoded in a batch", _DECODED, NO_SHIFT),
                ("in chunks beside Self-Extend", sizes.chunk_sizes, _OTHERS_EXTENDED),
            ):
                if company is not None or not sizes.only_in_company:
                    yield _equality(f"{kind}, {name}", probe(tokens, policy, chunks, company), expected)
            changed = probe([(tokens[0] + 1) % vocab_size, *tokens[1:]], policy, whole)
            differing = _count_differing(changed, expected)
            yield Row(
                f"{kind}, control: another first token",
                passed_if(differing > 0),
                differing,
                f"of {len(expected)} rows of logits differ",
                target="some",
            )


def _open(checkpoint: Checkpoint, sizes: Sizes, weights: WeightFormat, **options: Any) -> closing[GpuDecoder]:
    release_memory()
    outputs = min(GPU_SLOTS + SPARE_OUTPUTS, sizes.step_tokens)
    chosen = DecoderOptions(weights, sizes.step_tokens, outputs, **options)
    decoder = GpuDecoder(checkpoint.spec, checkpoint.weights, chosen)
    decoder.allocate(sizes.num_blocks, num_states=2 * max(sum(map(len, sizes.prompts)), sizes.others + 1))
    return closing(decoder)


def _play_steps(
    checkpoint: Checkpoint, sizes: Sizes, weights: WeightFormat, cuda_graphs: bool
) -> tuple[list[Logits], list[int]]:
    """For each step, the logits after each chunk, and the number of graphs that it replayed."""
    free = random.Random(0).sample(range(sizes.num_blocks), sizes.num_blocks)
    feeds: list[Feed] = []
    logits, replays = [], []
    counting = mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    )
    with counting as replay, _open(checkpoint, sizes, weights, cuda_graphs=cuda_graphs) as decoder:

        def run(work: list[tuple[Feed, int]]) -> None:
            before = replay.call_count
            # A feed has the same place in the work of every step.
            chunks = (feed.next_chunk(size, free, lane) for lane, (feed, size) in enumerate(work))
            step = _launch(decoder, [replace(chunk, num_outputs=1) for chunk in chunks])
            logits.append(np.stack([step.logits(row) for row in range(len(work))]))
            replays.append(replay.call_count - before)

        for prompts in sizes.prompts:
            work = [(feed, 1) for feed in feeds]
            for length in prompts:
                total = length + len(sizes.prompts) + len(sizes.streams)
                tokens = random_prompt(total, checkpoint.spec.vocab_size, len(feeds))
                feeds.append(Feed(tokens, _varied_policy(len(feeds), length)))
                work.append((feeds[-1], length))
            run(work)
        for streams in sizes.streams:
            run([(feed, 1) for feed in feeds[:streams]])
    return logits, replays


def _varied_policy(stream: int, prompt_tokens: int) -> ContextPolicy:
    """The first streams are plain. Of the rest, some shift soon after their prompt, and some also extend."""
    if stream < 4 or not stream % 3:
        return NO_SHIFT
    shifting = ContextPolicy(max(prompt_tokens + 2, 8), 2, 2)
    return shifting if stream % 3 == 1 else replace(shifting, group=2, neighbours=4)


def _probe(
    decoder: Decoder, sizes: Sizes, probe: Feed, chunk_sizes: Sequence[int], others: list[Feed], seed: int
) -> Logits:
    """The probe's last logits. Each seed gives it other blocks, and other places in the batch."""
    chance = random.Random(seed)
    free = chance.sample(range(sizes.num_blocks), sizes.num_blocks)
    own_sizes, other_sizes = itertools.cycle(chunk_sizes), itertools.cycle(_OTHERS_CHUNK_SIZES)
    first_compared = len(probe.tokens) - sizes.compared_tokens
    rows: list[Logits] = []
    while probe.done < len(probe.tokens):
        chunks = [
            replace(feed.next_chunk(next(other_sizes), free, lane), num_outputs=1)
            for lane, feed in enumerate(others, 1)
        ]
        size = next(own_sizes) if chunk_sizes else max(first_compared - probe.done, 1)
        chunk, place = probe.next_chunk(size, free), chance.randint(0, len(others))
        chunk.num_outputs = max(probe.done - max(chunk.start, first_compared), 0)
        chunks.insert(place, chunk)
        step = _launch(decoder, chunks)
        rows += [step.logits(place + row) for row in range(chunk.num_outputs)]
    return np.stack(rows)


def _launch(decoder: Decoder, chunks: list[Chunk]) -> Step:
    step = decoder.launch(chunks, [])
    step.result()
    return step


def _count_differing(actual: Logits, expected: Logits) -> int:
    """Rows that differ in any bit. Two rows of NaN or of zeros prove nothing, so they count too."""
    equal = (actual.view(np.int32) == expected.view(np.int32)).all(-1)
    return int((~(equal & np.isfinite(actual).all(-1) & actual.any(-1))).sum())


def _equality(name: str, actual: Logits, expected: Logits) -> Row:
    differing = _count_differing(actual, expected)
    note = f"by up to {np.abs(actual - expected).max():.3g}" if differing else ""
    unit = f"of {len(expected):,} rows of logits differ"
    return Row(name, passed_if(not differing), differing, unit, target="none", note=note)
