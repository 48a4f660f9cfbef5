"""Lets a test hold, stall or crash the engines of a real server, by files in the folder FAULT_FOLDER.

With this folder on PYTHONPATH, Python runs it at the start of every process. See `tests.cluster.levers`.
"""

import os
import sys
import threading
import time
from importlib.machinery import PathFinder
from pathlib import Path

FOLDER = Path(os.environ["FAULT_FOLDER"])
HELD_FROM_TOKENS = 40
POISON_SEED = 666
LINGERING_SEED = 777


def take(name):
    """True for the one process that removes the file."""
    try:
        (FOLDER / name).unlink()
    except FileNotFoundError:
        return False
    return True


def patch(module):
    from model_runtime.engine.sequence import Sequence

    step, submit, pending = module.EngineCore.step, module.Engine.submit, Sequence.pending.fget
    holding = lingering = False

    def pending_unless_held(sequence):
        held = holding or (lingering and sequence.job.request.seed == LINGERING_SEED)
        return 0 if held and sequence.status().output_tokens >= HELD_FROM_TOKENS else pending(sequence)

    def faulty_step(core):
        nonlocal holding, lingering
        holding, lingering = (FOLDER / "hold").exists(), (FOLDER / "linger").exists()
        if core.slots.running and take("stall"):
            threading.Event().wait()
        if core.slots.running and take("raise"):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        advanced = step(core)
        if not advanced and core.slots.running:
            time.sleep(0.05)
            return True  # a held engine looks busy
        return advanced

    def poisoned_submit(engine, request, sink):
        if request.seed == POISON_SEED:
            os._exit(1)
        submit(engine, request, sink)

    module.EngineCore.step, module.Engine.submit = faulty_step, poisoned_submit
    Sequence.pending = property(pending_unless_held)


class PatchOnImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "model_runtime.engine.engine":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), patch(module))
        return spec


sys.meta_path.insert(0, PatchOnImport)
