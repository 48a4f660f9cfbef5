"""All of an engine's pools, from which each sequence gets its table."""

from array import array
from collections.abc import Sequence

from model_runtime.engine.kv.block_pool import BlockPool
from model_runtime.engine.kv.block_table import BlockTable, Companion
from model_runtime.engine.kv.keys import BlockKeys
from model_runtime.engine.kv.recurrent import StateTable
from model_runtime.engine.kv.sliding import SlidingPool, SlidingTable
from model_runtime.request import GenerationRequest
from slotwise_kernels.backend import Decoder
from slotwise_kernels.batch import BLOCK_TOKENS

# Chat templates end a prompt with a few tokens, such as an opening <think>, that the next turn leaves out.
REWRITTEN_TOKENS = 8


class KvCache:
    """A model without sliding or recurrent layers has only `blocks`. The sizes are `EngineConfig`'s."""

    def __init__(
        self,
        num_blocks: int,
        sliding_blocks: int,
        sliding_window: int,
        num_states: int,
        step_tokens: int,
        decoder: Decoder,
    ) -> None:
        apart = decoder.sliding_block_bytes if sliding_blocks else 0
        self.blocks = BlockPool(
            num_blocks, ("full",) if sliding_blocks else ("full", "sliding"), decoder.block_bytes - apart
        )
        self.sliding = (
            SlidingPool(sliding_blocks, sliding_window, step_tokens, apart) if sliding_blocks else None
        )
        self.states = BlockPool(num_states, ("states",), decoder.state_bytes) if num_states else None
        self.pools = [pool for pool in (self.blocks, self.sliding, self.states) if pool]

    def table(self, request: GenerationRequest, tokens: "array[int]", root: bytes) -> BlockTable:
        """`tokens` is shared with the sequence, which only appends to it."""
        policy, prompt_tokens = request.context, len(request.prompt)
        keys = BlockKeys(policy, tokens, root, request.share, request.pictures)
        # Later prompts tend to share a chat's system prompt, which is what it keeps, or this whole prompt.
        shared = (
            policy.n_keep,
            *request.checkpoints,
            max(prompt_tokens - REWRITTEN_TOKENS, 0),
            prompt_tokens - 1,
        )
        checkpoints = {position - position % BLOCK_TOKENS for position in shared}
        companions: list[Companion] = []
        if self.states:
            companions.append(StateTable(self.states, keys, checkpoints))
        if self.sliding:
            companions.append(SlidingTable(self.sliding, policy, keys, checkpoints))
        return BlockTable(self.blocks, policy, keys, companions, checkpoints)

    def check_integrity(self, tables: Sequence[BlockTable], lent: Sequence[tuple[BlockPool, int]]) -> None:
        """Account for every block, state and claim, given all sequences' tables and what loads hold."""
        companions = [companion for table in tables for companion in table.companions]
        for pool in self.pools:
            held = [table.blocks for table in tables if pool is self.blocks]
            held += [list(companion.held()) for companion in companions if companion.pool is pool]
            pool.check_integrity([*held, [block for owner, block in lent if owner is pool]])
        if self.sliding:
            claimed = sum(each.claimed for each in companions if isinstance(each, SlidingTable))
            assert 0 <= self.sliding.unclaimed == self.sliding.claimable - claimed
