"""Checks and measures the GPU runtime from a bare checkout: `python -m benchmarks.gpu_check FOLDER`."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Nothing need be installed, and an installed copy must not stand in for this checkout's kernels.
sys.path.insert(0, str(ROOT / "kernels"))
