"""Carry the cause of a failed start from a replica to the driver.

No exception type can make that trip: Ray Serve's status holds only the text of the traceback.
"""

import contextlib
from collections.abc import Iterator

from model_runtime.errors import StartError
from serve_app.cluster.embedded.ray_internals import PROCESS_DIED
from serve_app.config.yaml_files import FileError


@contextlib.contextmanager
def start_errors_as_one_line() -> Iterator[None]:
    """In a replica: turn a foreseeable failure into the one line that `start_failure` looks for."""
    try:
        yield
    except (StartError, FileError, OSError) as error:
        raise StartError(str(error).splitlines()[0]) from None
    except MemoryError:
        raise StartError("there is too little memory to load it") from None


def start_failure(status_message: str) -> str:
    """In the driver: find the cause in Ray Serve's message about a deployment that could not start."""
    lines = [line.strip() for line in status_message.splitlines() if line.strip()]
    marker = f"{StartError.__name__}: "
    if ours := [line.split(marker, 1)[1] for line in lines if marker in line]:
        return ours[-1]
    if PROCESS_DIED in status_message and "Traceback" not in status_message:
        return "its process died while loading, most likely for lack of memory"
    return lines[-1] if lines else "Ray gave no reason"
