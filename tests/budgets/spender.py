"""A replica that spends a budget until it is refused, for a test to kill.

python -m tests.budgets.spender DATABASE_URL FILE

Its engine appends one byte to FILE for each token before it gives it out. The file's size is thus the work
that was done, whatever the database says.
"""

import asyncio
import os
import secrets
import sys
from decimal import Decimal

from model_runtime.request import Delta, Finish
from serve_app.accounting.budgets import Budget, BudgetExhausted, BudgetUnknown, KeyShare
from serve_app.accounting.ledger import Ledger
from serve_app.accounting.store.database import Database
from serve_app.replica.generating import GeneratingReplica
from tests.accounting.parts import SteppedEngine, make_request

BUDGET = Budget("tokens_per_month", Decimal(12_000), "acme")
STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 3, 5, 300


class CountingEngine(SteppedEngine):
    def __init__(self, path):
        super().__init__()
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._grants = {}

    def submit(self, request, sink):
        grants = self._grants[request.request_id] = asyncio.Queue()
        grants.put_nowait(request.allowance)
        grants.task = asyncio.create_task(self._run(request, sink, grants))

    def allow(self, request_id, more_tokens, *, close=False):
        self._grants[request_id].put_nowait(more_tokens)

    async def _run(self, request, sink, grants):
        drawn, prompt = 0, len(request.prompt)
        if request.prompt_allowance is not None:  # it has no cache
            return sink(Delta(0, finish=Finish(reason="budget")))
        while drawn < request.max_tokens and (more := await grants.get()):
            for _ in range(more):
                os.write(self._file, b"." * (1 if drawn else 1 + prompt))
                drawn += 1
                sink(Delta(0, "x", (1,)))
                await asyncio.sleep(0.001)
        reason = "max_tokens" if drawn == request.max_tokens else "budget"
        sink(Delta(0, finish=Finish(reason=reason, prompt_tokens=prompt, output_tokens=drawn)))


async def spend(replica):
    share = KeyShare(BUDGET.tenant, budgets=(BUDGET,))
    while True:
        request = make_request(
            secrets.token_hex(8), share=share, prompt=PROMPT_TOKENS, max_tokens=OUTPUT_TOKENS
        )
        try:
            async for _ in replica.generate(request, stream=True):
                pass
        except BudgetUnknown:
            await asyncio.sleep(0.1)
        except BudgetExhausted:
            return


async def main(url, path):
    replica = GeneratingReplica(CountingEngine(path), "m", str(os.getpid()), Ledger(), database=Database(url))
    await asyncio.gather(*(spend(replica) for _ in range(STREAMS)))
    await replica.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
