"""Guards against a fault of Triton's compiler that its interpreter does not have.

Triton carries a variable from one pass of a loop to the next only if a trial run of the body changes its
value. After `a = b`, a loop that does `a = b` and then changes b passes that trial unchanged, so `a` silently
keeps its first value. Run as a module, this compiles such a kernel.
"""

import ast
import os

import torch
import triton
import triton.language as tl
from triton.compiler.code_generator import CodeGenerator

from benchmarks.gpu_check.compiling import compile_instead_of_launching


def refuse_lost_assignments():
    """From now on, compiling such a loop fails."""
    # A cache of its own, so that every kernel in it has passed this check.
    triton.knobs.cache.dir = os.path.join(triton.knobs.cache.dir, "checked-loops")
    find_carries = CodeGenerator._find_carries

    def checked(generator, loop, live, *arguments, **options):
        found = find_carries(generator, loop, live, *arguments, **options)
        names = (
            node for statement in loop.body for node in ast.walk(statement) if isinstance(node, ast.Name)
        )
        assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)} - {"_"}
        lost = (assigned & set(live)) - set(found[0])
        assert not lost, f"this loop would lose its assignments to {sorted(lost)}"
        return found

    CodeGenerator._find_carries = checked


@triton.jit
def _faulty(values, count):
    remaining = tl.load(values)
    within = remaining
    for _ in range(count):
        within = remaining
        remaining -= 1
    tl.store(values, within)


if __name__ == "__main__":
    refuse_lost_assignments()
    compile_instead_of_launching(90)
    _faulty[(1,)](torch.zeros(1), 3)
