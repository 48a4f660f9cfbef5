"""Where a machine keeps what must outlast a restart."""

import os
from pathlib import Path


def state_folder() -> Path:
    if chosen := os.environ.get("SLOTWISE_STATE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "slotwise"
