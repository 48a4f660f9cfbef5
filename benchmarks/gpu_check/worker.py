"""The process that runs a stage's checks. Only it imports PyTorch, so the supervisor holds no GPU memory."""

import gc
import importlib
import os
import platform
import re
import sys
import traceback
from dataclasses import dataclass
from importlib.metadata import version
from multiprocessing.connection import Connection

from benchmarks.gpu_check.checks import Options, Row

DEVICE_LOST = 3  # the exit status after a CUDA error, which has been reported


@dataclass(frozen=True, slots=True)
class Ready:
    machine: dict[str, str]


@dataclass(frozen=True, slots=True)
class Started:
    check: str


class Finished:
    """The check that was started last has no more rows."""


class Done:
    """The stage has no more checks."""


Message = Ready | Started | Row | Finished | Done


def run(stage: str, options: Options, only: str, skip: int, supervisor: Connection) -> None:
    """Run the checks that match `only`, except the first `skip` of them."""
    import torch

    on_gpu = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as each kernel is defined
    machine = {
        "device": torch.cuda.get_device_name() if on_gpu else "Triton's interpreter",
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        **{package: version(package) for package in ("triton", "transformers")},
    }
    supervisor.send(Ready(machine))
    if not on_gpu and not options.tiny:
        supervisor.send(Row("device", "failed", note="this needs an NVIDIA GPU; --tiny runs without one"))
        supervisor.send(Done())
        return

    checks = importlib.import_module(f"benchmarks.gpu_check.{stage}").checks(options)
    for check in [check for check in checks if re.search(only, check.name)][skip:]:
        supervisor.send(Started(check.name))
        torch.manual_seed(0)
        try:
            for row in check.run():
                supervisor.send(row)
            if on_gpu:
                torch.cuda.synchronize()  # so that a kernel's fault is reported by the check that launched it
        except Exception as error:
            traceback.print_exc()
            supervisor.send(Row("error", "failed", note=f"{type(error).__name__}: {error}"[:300]))
            if on_gpu and not _device_works():
                sys.stdout.flush()
                os._exit(DEVICE_LOST)  # an orderly exit would call CUDA again
        supervisor.send(Finished())
        if on_gpu and torch.cuda.memory_allocated() > 2**30:
            gc.collect()  # models and engines hold their memory in reference cycles
            torch.cuda.empty_cache()
    supervisor.send(Done())


def _device_works() -> bool:
    import torch

    try:
        torch.rand(1, device="cuda").item()  # a capture that failed halfway also breaks the random generator
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
