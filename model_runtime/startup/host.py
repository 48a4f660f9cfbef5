"""The cores and memory that this process may use, within its container's cgroup limits."""

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from slotwise_kernels.deferred import torch

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def allowed_cores() -> int:
    """A fractional quota is rounded down, since one throttled thread would hold up a whole step."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(group / "cpu.max") for group in _groups()]
    quotas.append(_numbers(CGROUPS / "cpu/cpu.cfs_quota_us") + _numbers(CGROUPS / "cpu/cpu.cfs_period_us"))
    return max(1, min([cores, *(quota[0] // quota[1] for quota in quotas if len(quota) == 2)]))


def available_bytes() -> int:
    import psutil  # imported here: the GPU backend does not call this, and must run without psutil

    limits = [_numbers(group / "memory.max") + _anonymous(group, "anon") for group in _groups()]
    legacy = CGROUPS / "memory"
    limits.append(_numbers(legacy / "memory.limit_in_bytes") + _anonymous(legacy, "total_rss"))
    spare = (limit[0] - limit[1] for limit in limits if len(limit) == 2)
    return max(0, min([int(psutil.virtual_memory().available), *spare]))


def _groups() -> Iterator[Path]:
    """This process's control group (version 2) and those above it, each of which may set a limit."""
    for line in _read(MEMBERSHIP).splitlines():
        if line.startswith("0::"):
            own = Path(line.removeprefix("0::").lstrip("/"))
            yield from (CGROUPS / path for path in (own, *own.parents))


def _anonymous(group: Path, key: str) -> list[int]:
    """The memory in use that the kernel cannot reclaim, unlike cached files."""
    rows = (line.split() for line in _read(group / "memory.stat").splitlines())
    return [int(row[1]) for row in rows if row[0] == key]


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and -1, which stand for no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def has_gpu() -> bool:
    """On a machine without NVIDIA's driver, this does not import PyTorch."""
    if "torch" not in sys.modules:
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            return False
    return torch.cuda.is_available()


def keep_torch_off_the_cores(needed: bool) -> None:
    """PyTorch's idle threads would spin on the CPU kernels' cores.

    If it will be `needed`, it is imported now, when that delays no request.
    """
    if needed or "torch" in sys.modules:
        torch.set_num_threads(1)
    else:
        os.environ["OMP_NUM_THREADS"] = "1"  # for an adapter that an edit of the config adds
