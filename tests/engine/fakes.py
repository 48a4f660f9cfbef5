"""A decoder whose output is a hash of all that it reads through the real block table.

A stale, foreign or missing block changes every log probability after it. `expected` computes the same
from the definition of a shift alone, with no blocks. The model may also have a sliding layer and a
recurrent one.
"""

import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from model_runtime.engine.adapters import AdapterStore
from model_runtime.engine.core import EngineConfig, EngineCore
from model_runtime.engine.scheduler import StepLimits
from model_runtime.sampling.self_check.guard import SamplerGuard
from slotwise_kernels.batch import BLOCK_TOKENS, NO_STATE
from slotwise_kernels.reference.sampler import sample_row
from slotwise_kernels.sampling import Drawn
from tests.engine.rig import Rig

EOS, CONTROL, FIRST_BYTE = 0, 1, 2
VOCABULARY = SimpleNamespace(
    size=FIRST_BYTE + 256,
    eos_ids=frozenset({EOS}),
    special_ids=frozenset({EOS, CONTROL}),
    token_bytes=[b"<eos>", b"<tool>", *(bytes([byte]) for byte in range(256))],
)


def encode(text):
    return [FIRST_BYTE + byte for byte in text.encode()]


def noise(length, seed=0):
    return random.Random(seed).choices(range(FIRST_BYTE, VOCABULARY.size), k=length)


# What a model says, given a random number that stands for its context, and the output position.
def babble(state, position):
    return FIRST_BYTE + state % 256


def stammer(state, position):
    """Mostly a cycle, so that drafts are proposed, and some are wrong."""
    return FIRST_BYTE + (position % 5 if state % 11 else state % 256)


def recite(tokens):
    return lambda state, position: tokens[position] if position < len(tokens) else EOS


def _score(state):
    return -(state % 2**40) / 2**37


def _cell(token, position, seen, adapter, group, neighbours):
    return hash((token, position, *seen, len(adapter or ""), group, neighbours))


def _draw(model, cell, seed, choice, position):
    state = hash((cell, seed, choice, position)) >> 8
    return model(state, position), _score(state)


def _in_sliding_window(position, n_keep, dropped, width):
    """The earlier positions that are among the last `width` that a query sees, its own included."""
    return [*range(min(n_keep, position)), *range(n_keep + dropped, position)][-(width - 1) :]


def expected(request, count, choice=0, model=babble, sliding_window=0, recurrent=False):
    """The prompt's scores, and the first `count` output tokens with theirs."""
    policy, tokens, cells, output = request.context, list(request.prompt), [], []
    for position in range(len(tokens) + max(count - 1, 0)):
        past_end = position - policy.n_ctx
        dropped = 0 if past_end < 0 else (past_end // policy.n_discard + 1) * policy.n_discard
        seen = cells[: policy.n_keep] + cells[policy.n_keep + dropped :]
        if sliding_window:
            seen += [cells[at] for at in _in_sliding_window(position, policy.n_keep, dropped, sliding_window)]
        if recurrent:
            seen.append(cells[-1] if cells else 0)
        cells.append(
            _cell(tokens[position], position, seen, request.adapter, policy.group, policy.neighbours)
        )
        if position == len(tokens) - 1 and count:
            output.append(_draw(model, cells[-1], request.seed, choice, len(output)))
            tokens.append(output[-1][0])
    return [(token, _score(cell)) for token, cell in zip(request.prompt[1:], cells, strict=False)], output


class FakeStep:
    def __init__(self, decoder, chunks):
        self.decoder, self.draws, self.drawn = decoder, [], None
        self.chunks = [
            replace(chunk, blocks=list(chunk.blocks), sliding_blocks=list(chunk.sliding_blocks or ()))
            for chunk in chunks
        ]
        self.num_outputs = sum(chunk.num_outputs for chunk in chunks)
        self.before, self.then = decoder.latest, []

    def sample(self, draws):
        assert self is self.decoder.latest and not self.draws and self.drawn is None
        assert len(draws) == self.num_outputs
        self.draws = draws

    def result(self):
        """The work happens as late as it may, as on a device with a queue."""
        if self.drawn is None:
            earlier = self.before.result() if self.before else []
            self.drawn, self.before = self.decoder.compute(self.chunks, self.draws, earlier), None
            for write in self.then:
                write()
        return self.drawn

    def logits(self, output):
        return self.decoder.logits[output]


class HashingDecoder:
    """It also keeps a clock, on which a step takes `step_cost(tokens)` seconds."""

    def __init__(self, config, model, overlaps, step_cost, reads):
        self.config, self.model, self.overlaps, self.step_cost = config, model, overlaps, step_cost
        self.reads = reads  # False skips attention, for tests of scheduling alone
        self.memory = [0] * (config.num_blocks * BLOCK_TOKENS)
        self.sliding_memory = [0] * (config.sliding_blocks * BLOCK_TOKENS)
        self.states = [0] * config.num_states
        self.sliding_block_bytes, self.state_bytes = 8 * BLOCK_TOKENS * bool(config.sliding_blocks), 8
        self.block_bytes = 8 * BLOCK_TOKENS + self.sliding_block_bytes
        self.latest, self.now, self.closed = None, 0.0, False
        self.step_tokens, self.placeholders, self.adapters = [], 0, {}
        self.overlapped_steps = 0  # those launched before the result of the one before was read
        self._tables = {}  # by table_id, as last seen

    def launch(self, chunks, draws):
        tokens = [token for chunk in chunks for token in chunk.token_ids]
        before, step = self.latest, FakeStep(self, chunks)
        assert len(tokens) <= self.config.limits.tokens and step.num_outputs <= self.config.limits.outputs
        assert self.overlaps or (min(tokens) >= 0 and len(draws) == step.num_outputs)
        self._check_table_ids(step.chunks)
        if self.states:
            self._check_states(step.chunks)
        self.step_tokens.append(len(tokens))
        self.placeholders += sum(token < 0 for token in tokens)
        self.overlapped_steps += before is not None and before.drawn is None
        self.latest = step
        if draws:
            step.sample(draws)
        return step

    def _check_table_ids(self, chunks):
        chunks = [chunk for chunk in chunks if chunk.table_id]
        assert len({chunk.table_id for chunk in chunks}) == len(chunks)
        for chunk in chunks:
            tables = chunk.blocks, chunk.sliding_blocks
            for table, known in zip(tables, self._tables.get(chunk.table_id, ([], [])), strict=True):
                assert table[: len(known)] == known, "a table has changed, but kept its id"
            self._tables[chunk.table_id] = tables

    def _check_states(self, chunks):
        writers = {}
        for chunk in chunks:
            indices = [index for index, _ in chunk.state_targets]
            assert indices == sorted(set(indices)) and indices[-1] == len(chunk.token_ids) - 1
            for _, entry in chunk.state_targets:
                assert entry not in writers and entry >= 0
                writers[entry] = chunk
        assert all(writers.get(chunk.state_source, chunk) is chunk for chunk in chunks)

    def compute(self, chunks, draws, earlier):
        self.now += self.step_cost(sum(len(chunk.token_ids) for chunk in chunks))
        cells = []
        for chunk in chunks:
            assert chunk.adapter is None or chunk.adapter in self.adapters
            state, own = 0 if chunk.state_source == NO_STATE else self.states[chunk.state_source], []
            for position, token in enumerate(chunk.token_ids, chunk.start):
                state = self._write(
                    chunk, position, token if token >= 0 else earlier[-1 - token].token, state
                )
                own.append(state)
            for index, entry in chunk.state_targets:
                self.states[entry] = own[index]
            cells += own[len(own) - chunk.num_outputs :]
        return self.sample(cells, draws)

    def sample(self, cells, draws):
        return [
            Drawn(*_draw(self.model, cell, draw.seed, draw.choice, draw.position))
            if draw.scored_token is None
            else Drawn(draw.scored_token, _score(cell))
            for cell, draw in zip(cells, draws, strict=True)
        ]

    def _write(self, chunk, position, token, state):
        def slot(at, table=chunk.blocks):
            return table[chunk.table_index(at // BLOCK_TOKENS)] * BLOCK_TOKENS + at % BLOCK_TOKENS

        seen = []
        if self.reads:
            visible = [*range(min(chunk.n_keep, position)), *range(chunk.n_keep + chunk.dropped, position)]
            seen = [self.memory[slot(at)] for at in visible]
        if self.sliding_memory:
            near = _in_sliding_window(position, chunk.n_keep, chunk.dropped, self.config.sliding_window)
            seen += [self.sliding_memory[slot(at, chunk.sliding_blocks)] for at in near]
        if self.states:
            seen.append(state)
        cell = _cell(token, position, seen, chunk.adapter, chunk.group, chunk.neighbours)
        if self.sliding_memory:
            self.sliding_memory[slot(position, chunk.sliding_blocks)] = cell
        self.memory[slot(position)] = cell
        return cell

    def _entry(self, parts, entry):
        """Without a pool of their own, this model has no sliding layers."""
        size = 1 if parts[0] == "states" else BLOCK_TOKENS
        memory = {"full": self.memory, "sliding": self.sliding_memory, "states": self.states}[parts[0]]
        return memory, slice(entry * size, (entry + 1) * size)

    def read_entry(self, parts, entry):
        memory, place = self._entry(parts, entry)
        return np.array(memory[place], np.int64).view(np.uint8)

    def write_entry(self, parts, entry, content):
        memory, place = self._entry(parts, entry)
        write = partial(memory.__setitem__, place, content.view(np.int64).tolist())
        if self.latest and self.latest.drawn is None:  # as on a device, it follows what has been launched
            self.latest.then.append(write)
        else:
            write()

    def prepare_adapter(self, adapter):
        return adapter

    def add_adapter(self, name, adapter):
        self.adapters[name] = sum(a.nbytes + b.nbytes for a, b in adapter.matrices.values())
        return self.adapters[name]

    def remove_adapter(self, name):
        del self.adapters[name]

    def close(self):
        self.closed = True


class TrustingGuard(SamplerGuard):
    """Rechecks nothing, since these draws are not the reference sampler's."""

    def review(self, step, draws, results):
        pass


class SamplingDecoder(HashingDecoder):
    """Makes logits of each hash, and samples them as the reference does, so that all of a `Draw` counts.

    `model` is the mean of the logits.
    """

    def sample(self, cells, draws):
        spreads = [np.random.default_rng(cell % 2**64).standard_normal(len(self.model)) for cell in cells]
        self.logits = [(self.model + spread).astype(np.float32) for spread in spreads]
        return [sample_row(self.logits[row], draw) for row, draw in enumerate(draws)]


def small_cpu_cost(tokens):
    """Bound by memory for a few rows, and then by arithmetic."""
    return max(0.0055, 0.0015 + 0.001 * tokens)


def fake_core(
    window=128,
    slots=4,
    blocks=256,
    step_tokens=64,
    model=babble,
    overlaps=False,
    speculation=True,
    step_cost=small_cpu_cost,
    reads=True,
    adapters=None,
    adapter_bytes=0,
    trained_tokens=2**20,
    decoder_class=HashingDecoder,
    vocabulary=VOCABULARY,
    tiers=(),
    **pools,
):
    """`adapters` maps names to the functions that read them. `pools` are further fields of `EngineConfig`."""
    config = EngineConfig(
        window=window,
        trained_tokens=trained_tokens,
        num_slots=slots,
        num_blocks=blocks,
        limits=StepLimits(tokens=step_tokens, outputs=min(step_tokens, slots + 16)),
        doubling_context=1e9,
        speculation=speculation,
        **pools,
    )
    decoder = decoder_class(config, model, overlaps, step_cost, reads)
    store = AdapterStore(
        decoder, {name: name for name in adapters or ()}, lambda name: adapters[name](), adapter_bytes
    )
    return EngineCore(config, decoder, TrustingGuard(), vocabulary, store, lambda: decoder.now, tiers)


def fake_rig(checked=True, **options):
    return Rig(fake_core(**options), checked)
