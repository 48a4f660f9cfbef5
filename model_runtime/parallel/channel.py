"""A link between rank 0 and another rank: a socket pair, which has no address that others could reach."""

import pickle
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from slotwise_kernels.backend import BackendError


class Refusal(NamedTuple):
    """In place of a call's result. The rank can go on."""

    message: str


class Channel:
    """A message is a method's name and its arguments, or a result. One thread at a time may use it.

    It pickles by itself, since `Connection.send` would pass tensors through shared memory.
    """

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self.send_pickled, self.close = self._connection.send_bytes, self._connection.close

    def send(self, message: object) -> None:
        self.send_pickled(pickle.dumps(message))

    def receive(self) -> Any:
        """Raises EOFError or OSError once the other end is gone, and BackendError for a `Refusal`."""
        message = pickle.loads(self._connection.recv_bytes())
        if isinstance(message, Refusal):
            raise BackendError(message.message)
        return message
