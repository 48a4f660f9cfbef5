"""The process of each rank but the first. Its arguments are the descriptors of two channels to rank 0.

Steps and the engine's calls come on the first. The second has the copies that run beside steps.
"""

import contextlib
import ctypes
import gc
import logging
import os
import signal
import sys
import threading
import traceback
from typing import NoReturn

from model_runtime.errors import StartError
from model_runtime.parallel.channel import Channel, Refusal
from model_runtime.parallel.rank import Rank
from slotwise_kernels.backend import BackendError

_PR_SET_PDEATHSIG = 1


def _serve(rank: Rank, channel: Channel) -> NoReturn:
    """Any error but a refusal ends the process, and so the group."""
    try:
        while True:
            try:
                method, arguments = channel.receive()
            except (EOFError, ConnectionError):
                os._exit(0)
            if method == "follow":  # a step has no reply
                rank.decoder.follow(*arguments)
                continue
            try:
                result = getattr(rank, method)(*arguments)
            except (BackendError, StartError) as error:
                result = Refusal(str(error))
            if method == "allocate":  # a collection of what loading left would hold up a step
                gc.collect()
                gc.freeze()
            with contextlib.suppress(ConnectionError):
                channel.send(result)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def main() -> None:
    if sys.platform == "linux":  # die with rank 0, even while stuck in a collective
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    logging.disable(logging.WARNING)  # rank 0 has said all that there is to say of the checkpoint
    rank = Rank()
    steps, copies = (Channel(int(descriptor)) for descriptor in sys.argv[1:])
    threading.Thread(target=_serve, args=(rank, copies), name="copies", daemon=True).start()
    _serve(rank, steps)


if __name__ == "__main__":
    main()
