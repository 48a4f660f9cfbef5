"""Gives the reference backend the very errors that the CPU backend made in rounding activations to 8 bits.

Were each to round for itself, one value near a border would send them apart by as much as all rounding does.
"""

import numpy as np
import torch

from slotwise_kernels.batch import Chunk
from slotwise_kernels.cpu import records
from slotwise_kernels.cpu.packing import hadamard
from slotwise_kernels.reference import ops
from tests.decoders import run_sequence

ACTIVATIONS = np.dtype([("values", "i1", 64), ("scale", "f4"), ("starts", "i4", 3)])


def values_of(groups):
    """[..., groups] of ACTIVATIONS -> the inputs that they stand for."""
    scaled = torch.from_numpy(groups["values"] * groups["scale"][..., None])
    return hadamard(scaled.flatten(-2), undo=True)


def run_with_rounding_of(cpu, reference, tokens, monkeypatch):
    """The reference's logits [tokens, vocab], for a model without experts."""
    errors, linear = _rounding_errors(cpu, tokens), ops.linear
    with monkeypatch.context() as patch:
        patch.setattr(ops, "linear", lambda x, matrix: linear(x + errors.pop(0), matrix))
        logits = run_sequence(reference, tokens, chunk_sizes=[len(tokens)])
    assert not errors
    return logits


def _rounding_errors(cpu, tokens):
    """For each product in turn: run the step up to it, and look at its inputs."""
    program, count = cpu._program, len(tokens)
    buffers = {rows.address: rows for rows in program.buffers}
    errors = []
    for index in np.flatnonzero(program.ops["code"] == records.PRODUCT):
        cpu._state["num_ops"] = index
        cpu.launch([Chunk(list(tokens), 0, range(-(-count // 16)), count)], [])
        rows = buffers[program.ops["source"][index]]
        exact = rounded = torch.from_numpy(rows.values[:count, : rows.width])
        if rows._quantized.size:
            rounded = values_of(rows._quantized.view(ACTIVATIONS).reshape(-1, rows.groups)[:count])
        errors.append(rounded[:, : rows.width] - exact)
        assert errors[-1].norm() <= 0.01 * exact.norm()
    cpu._state["num_ops"] = len(program.ops)
    return errors
