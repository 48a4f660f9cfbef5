"""The real engine and GPU decoder over a device that runs nothing: it counts launches and graph replays.

The stub supplies the tokens, and keeps the clock by which the engine sizes its steps. Its own time is
measured, so that a benchmark can leave it out.
"""

import random
import time
from collections import Counter
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from string import ascii_lowercase
from unittest.mock import patch

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from triton.runtime.jit import KernelInterface

from model_runtime.engine.adapters import AdapterStore
from model_runtime.engine.core import EngineConfig, EngineCore
from model_runtime.engine.kv.block_table import window_blocks
from model_runtime.models.tokenizer import ModelTokenizer
from model_runtime.options import RuntimeOptions
from model_runtime.sampling.self_check.guard import SamplerGuard
from model_runtime.startup import sizing
from model_runtime.text.vocabulary import Vocabulary
from slotwise_kernels.backend import DecoderOptions
from slotwise_kernels.gpu.decoder import GpuDecoder
from slotwise_kernels.gpu.device import HostDevice
from slotwise_kernels.sampling_table import TOKEN, unpack_results
from tests.gpu.helpers import RandomWeights, small_spec

VOCAB_SIZE, EOS, FIRST_WORD = 32_000, 0, 257
WINDOW = 8192
# What a step takes on the stub's clock: roughly an 8B model on an H100.
STEP_S, TOKEN_S = 0.006, 25e-6
_TEXT_TOKENS, _PHRASES = 2**21, 100_000


@cache
def vocabulary():
    """A byte-level tokenizer, which a grammar can follow: the end of text, 256 bytes, and random words."""
    rng = random.Random(0)
    pieces = dict.fromkeys(["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())])
    while len(pieces) < VOCAB_SIZE:
        pieces["Ġ" + "".join(rng.choices(ascii_lowercase, k=rng.randint(2, 7)))] = None
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    pretrained = transformers.TokenizersBackend(tokenizer_object=tokenizer, eos_token="<eos>")
    return Vocabulary(ModelTokenizer(pretrained, frozenset({EOS}), VOCAB_SIZE, {}))


@cache
def _text():
    """Words and phrases both follow Zipf's law. So n-grams recur, and the speculator has guesses to weigh."""
    rng = random.Random(0)
    zipf = list(accumulate(1 / (rank + 2) for rank in range(_PHRASES)))
    words, word_weights = range(FIRST_WORD, VOCAB_SIZE), zipf[: VOCAB_SIZE - FIRST_WORD]
    phrases = [rng.choices(words, cum_weights=word_weights, k=rng.randint(1, 5)) for _ in range(_PHRASES)]
    return [
        token for phrase in rng.choices(phrases, cum_weights=zipf, k=_TEXT_TOKENS // 2) for token in phrase
    ]


def prompt(seed, length):
    start = random.Random(seed).randrange(_TEXT_TOKENS)
    return _text()[start : start + length]


def _next_token(draw):
    """The next token of a passage that the seed picks or, if the grammar forbids that, one that it allows."""
    token = _text()[(draw.seed * 7919 + draw.position) % _TEXT_TOKENS]
    if draw.mask is None or draw.mask[token >> 3] >> (token & 7) & 1:
        return token
    allowed = np.unpackbits(np.frombuffer(draw.mask, np.uint8), bitorder="little").nonzero()[0]
    return allowed[token % len(allowed)]


class StubDevice(HostDevice):
    def __init__(self):
        super().__init__()
        self.capturing = False
        self.now = self._busy_until = 0.0
        self._unread = None  # the latest step, until its result is read
        self.reset_counts()

    def reset_counts(self):
        self.steps = self.overlapped_steps = self.prompt_steps = self.replays = 0
        self.launches = Counter()  # of Triton kernels outside graphs, by name
        self.own_s = 0.0  # processor time

    def capture(self, forward):
        started, self.capturing = time.thread_time(), True
        result = forward()
        self.capturing = False
        self.own_s += time.thread_time() - started

        def replay():
            self.replays += 1
            return result

        return replay

    def launcher(self, name):
        def launch(*arguments, **options):
            if not self.capturing:
                self.launches[name] += 1
                return
            # PyTorch's operations do run during a capture, and some take a kernel's output as indices.
            for argument in (*arguments, *options.values()):
                if torch.is_tensor(argument) and not argument.is_floating_point():
                    argument.zero_()

        return launch

    def fill_and_unpack(self, results, draws):
        started = time.thread_time()
        results[:] = 0
        results[:, TOKEN] = [_next_token(draw) for draw in draws]
        self.own_s += time.thread_time() - started
        return unpack_results(results, draws)

    def watch(self, decoder):
        """Count the decoder's steps, and move the clock on as their results are read."""
        launch = decoder.launch

        def watched(chunks, draws):
            step = launch(chunks, draws)
            started = time.thread_time()
            lengths = [len(chunk.token_ids) for chunk in chunks]
            self.steps += 1
            self.prompt_steps += max(lengths) > 32
            self.overlapped_steps += self._unread is not None
            self._busy_until = max(self._busy_until, self.now) + STEP_S + TOKEN_S * sum(lengths)
            self._unread = _WatchedStep(step, self, self._busy_until)
            self.own_s += time.thread_time() - started
            return self._unread

        decoder.launch = watched

    def wait_for(self, step):
        self.now = step.ends_at
        if step is self._unread:
            self._unread = None


class _WatchedStep:
    def __init__(self, step, device, ends_at):
        self._step, self._device, self.ends_at = step, device, ends_at

    def __getattr__(self, name):
        return getattr(self._step, name)

    def result(self):
        self._device.wait_for(self)
        return self._step.result()


class _LenientGuard(SamplerGuard):
    """Scans every step as usual, but finds no fault with the stub's tokens."""

    def _check_draw(self, logits, draw, drawn):
        pass


@contextmanager
def stub_engine(slots, speculation=True):
    """An engine core with a GPU's default limits, and its device. The model has Llama-3-8B's heads."""
    device = StubDevice()
    with (
        patch("slotwise_kernels.gpu.decoder.find_device", lambda fraction: device),
        # Skips the checks at start, which kernels that never run would fail. Graphs are captured on use.
        patch("slotwise_kernels.gpu.decoder.INTERPRETED", True),
        patch("slotwise_kernels.gpu.sampler.fused.unpack_results", device.fill_and_unpack),
        patch.object(
            KernelInterface, "__getitem__", lambda kernel, grid: device.launcher(kernel.fn.__name__)
        ),
    ):
        _, limits = sizing.choose_slots(RuntimeOptions(model="stub", slots=slots), on_gpu=True)
        spec = small_spec(32, 8, 16, vocab_size=VOCAB_SIZE, hidden_size=32, intermediate_size=32)
        decoder = GpuDecoder(spec, RandomWeights(spec), DecoderOptions("bf16", limits.tokens, limits.outputs))
        config = EngineConfig(
            window=WINDOW,
            trained_tokens=WINDOW,
            num_slots=slots,
            num_blocks=slots * window_blocks(WINDOW),
            limits=limits,
            doubling_context=13_000,  # Llama-3-8B's
            speculation=speculation,
        )
        decoder.allocate(config.num_blocks)
        device.watch(decoder)
        device.reset_counts()
        # A real recheck is followed by seconds of rest. This one takes no time, so its share must be tiny.
        guard, adapters = _LenientGuard(recheck_share=1e-9), AdapterStore(decoder, {}, {}.__getitem__, 0)
        try:
            yield EngineCore(config, decoder, guard, vocabulary(), adapters, lambda: device.now), device
        finally:
            guard.wait()
            decoder.close()
