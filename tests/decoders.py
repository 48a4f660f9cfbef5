"""Drives any `Decoder` as the engine would: in chunks, through shuffled blocks that shifts free and reuse."""

import importlib
import itertools
import random
from dataclasses import dataclass, field

import numpy as np

from model_runtime.context import ContextPolicy
from model_runtime.models.loading import open_checkpoint
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.batch import BLOCK_TOKENS, NO_STATE, Chunk

NUM_BLOCKS = 64
NUM_STATES = 16  # feed i of a batch takes turns with the entries 2i and 2i + 1
NO_SHIFT = ContextPolicy(n_ctx=1 << 40, n_keep=0, n_discard=1)


def open_decoder(path, backend="reference", weights="fp32", num_blocks=NUM_BLOCKS, ctx_size=None, **options):
    """A decoder with its pool allocated. The caller closes it."""
    checkpoint = open_checkpoint(path, ctx_size)
    module = importlib.import_module(f"slotwise_kernels.{backend}.decoder")
    build = getattr(module, f"{backend.title()}Decoder")
    decoder = build(checkpoint.spec, checkpoint.weights, DecoderOptions(weights, **options))
    decoder.allocate(num_blocks, num_states=NUM_STATES)
    return decoder


def random_tokens(count, vocab_size=384, seed=0):
    return np.random.default_rng(seed).integers(vocab_size, size=count).tolist()


@dataclass
class Feed:
    """One sequence on its way through a decoder.

    With `skip`, a multiple of the policy's group, every token after the kept ones stands that much later,
    as if so many more had been dropped. That reaches any position at once, and must change no logit.
    """

    tokens: list[int]
    policy: ContextPolicy = NO_SHIFT
    adapter: str | None = None
    skip: int = 0
    done: int = 0
    state: int = NO_STATE
    blocks: dict[int, int] = field(default_factory=dict)  # block number -> block id
    logits: list[np.ndarray] = field(default_factory=list)

    def next_chunk(self, size, free, lane=0):
        policy = self.policy
        end = min(self.done + size, len(self.tokens), policy.next_shift(self.done))
        skip = 0
        if self.skip and self.done < policy.n_keep:
            end = min(end, policy.n_keep)
        else:
            skip = self.skip
        start, dropped = self.done + skip, policy.dropped(self.done) + skip
        gap = range(-(-policy.n_keep // BLOCK_TOKENS), (policy.n_keep + dropped) // BLOCK_TOKENS)
        free.extend(self.blocks.pop(number) for number in list(self.blocks) if number in gap)
        for number in range(start // BLOCK_TOKENS, (end + skip - 1) // BLOCK_TOKENS + 1):
            if number not in self.blocks:
                self.blocks[number] = free.pop()
        tokens, self.done = self.tokens[self.done : end], end
        # Some steps update the recurrent state in place, and others move it.
        source, self.state = self.state, 2 * lane + end // 3 % 2
        return Chunk(
            tokens,
            start,
            list(self.blocks.values()),
            num_outputs=len(tokens),
            n_keep=policy.n_keep,
            dropped=dropped,
            gap_blocks=len(gap),
            group=policy.group,
            neighbours=policy.neighbours,
            adapter=self.adapter,
            state_source=source,
            state_targets=[(len(tokens) - 1, self.state)],
        )


def run_together(decoder, feeds, chunk_sizes=(17, 1, 1, 5), num_blocks=NUM_BLOCKS, seed=0):
    """Each feed's logits [tokens, vocab]. Every step holds a chunk of each unfinished feed."""
    free = random.Random(seed).sample(range(num_blocks), num_blocks)
    sizes, lanes = itertools.cycle(chunk_sizes), {id(feed): lane for lane, feed in enumerate(feeds)}
    while running := [feed for feed in feeds if feed.done < len(feed.tokens)]:
        chunks = [feed.next_chunk(next(sizes), free, lanes[id(feed)]) for feed in running]
        step = decoder.launch(chunks, [])
        step.result()
        outputs = itertools.count()
        for feed, chunk in zip(running, chunks, strict=True):
            feed.logits.extend(step.logits(next(outputs)) for _ in chunk.token_ids)
    return [np.stack(feed.logits) for feed in feeds]


def run_sequence(decoder, tokens, policy=None, chunk_sizes=(17, 1, 1, 5), adapter=None, skip=0, **options):
    """The logits after every token, [tokens, vocab]. `chunk_sizes` repeat; options as for `run_together`."""
    feed = Feed(list(tokens), policy or NO_SHIFT, adapter, skip)
    return run_together(decoder, [feed], chunk_sizes, **options)[0]


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def logprob_error(logits, expected):
    """The largest difference in any token's log probability."""
    return np.abs(log_softmax(logits) - log_softmax(expected)).max()


def mean_kl(expected, logits):
    expected = log_softmax(expected)
    return (np.exp(expected) * (expected - log_softmax(logits))).sum(-1).mean()
