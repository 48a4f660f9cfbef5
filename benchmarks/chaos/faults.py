"""Break a server that this process has started, in an order that a seed fixes, and wait for it to recover."""

import contextlib
import errno
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tests.servers import Server, is_alive, wait_until

FAULTS = ("kill", "freeze", "disk", "tenants", "hangup")
REPLICAS = 2
# Each process, by a part of its name or title.
PROCESSES = {
    "replica": "ServeReplica:slotwise:model-",
    "ingress": "ServeReplica:slotwise:ingress",
    "ledger": "ServeReplica:slotwise:ledger",
    "controller": "ray::ServeController",
    "raylet": "raylet/raylet",
    "gcs": "gcs_server",
}
_ENDS_THE_SERVER = ("raylet", "gcs")
_LONG_FREEZE_S = 40  # beyond the silence after which a replica's requests move
_RECOVERY_S = 300
_IN_NAMESPACE = "SOAK_HAS_MOUNT_NAMESPACE"


def enter_mount_namespace() -> None:
    """Run this command again with mounts of its own, so that the small disk is seen by it alone."""
    if _IN_NAMESPACE not in os.environ:
        unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
        if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
            sys.exit(
                "The fault `disk` needs a mount namespace, from Linux's unshare; leave it out of --faults."
            )
        os.execvpe("unshare", [*unshare, *sys.orig_argv], os.environ | {_IN_NAMESPACE: "1"})


@contextlib.contextmanager
def small_disk(folder: Path, size_bytes: int) -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "soak", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Supervisor:
    """Runs the server, and starts it again on the same port and files when it has ended."""

    def __init__(self, start: Callable[[int | None], Server]) -> None:
        self._start = start
        self.server = start(None).__enter__()
        self.logs: list[str] = []  # of the servers that have ended

    def processes(self, role: str) -> list[psutil.Process]:
        found = []
        for process in self.server.descendants():
            with contextlib.suppress(psutil.Error):
                if PROCESSES[role] in "".join(process.cmdline()[:1]):
                    found.append(process)
        return found

    def stop(self) -> None:
        if not self.server.client.is_closed:
            try:
                self.server.stop()
                self.logs.append(self.server.log)
            finally:
                self.server.close()

    def restart(self) -> None:
        self.server.process.wait(_RECOVERY_S)
        self.stop()
        self.server = self._start(self.server.port).__enter__()

    def wait_until_whole(self) -> None:
        """Until each process is there, and each replica reports."""

        def whole() -> bool:
            if any(len(self.processes(role)) != (REPLICAS if role == "replica" else 1) for role in PROCESSES):
                return False
            with contextlib.suppress(httpx.TransportError):
                status = self.server.client.get("/status")
                # A killed replica is listed for some seconds more, so these may not be the live ones yet.
                return status.status_code == 200 and len(status.json()["replicas"]) == REPLICAS
            return False

        wait_until(whole, "the server to recover", _RECOVERY_S, interval_s=1)


@dataclass(slots=True)
class Fault:
    kind: str
    target: str
    began_at: float = 0.0  # on the monotonic clock
    ended_at: float = float("inf")  # when the server had recovered
    keyless: Collection[str] = ()  # the tenants whose keys a broken tenants file has lost

    @property
    def breaks_connections(self) -> bool:
        return self.kind == "kill" and self.target in ("ingress", *_ENDS_THE_SERVER)


class Chaos:
    """One fault at a time, dealt from a shuffled deck, so that a long run meets each."""

    def __init__(
        self,
        supervisor: Supervisor,
        seed: int,
        kinds: Sequence[str],
        targets: Sequence[str],
        disk: Path,
        tenants: Path,
    ) -> None:
        self.history: list[Fault] = []
        self._supervisor, self._disk, self._tenants = supervisor, disk, tenants
        self._chance = random.Random(seed)
        targets = [*targets, *(["replica"] * 2 if "replica" in targets else [])]
        cards = [(kind, target) for kind in ("kill", "freeze") for target in targets]
        cards += [("disk", "full"), ("tenants", "broken")] * 2
        self.deck = [card for card in cards if card[0] in kinds]
        self._undealt: list[tuple[str, str]] = []

    def strike(self) -> Fault:
        """Cause the next fault, and return once the server has recovered."""
        self._undealt = self._undealt or self._chance.sample(self.deck, len(self.deck))
        fault = Fault(*self._undealt.pop(), began_at=time.monotonic())
        self.history.append(fault)
        if fault.kind == "disk":
            self._fill_disk()
        elif fault.kind == "tenants":
            self._break_tenants_file(fault)
        else:
            processes = self._supervisor.processes(fault.target)
            process = processes[int(self._chance.random() * len(processes))]
            (self._kill if fault.kind == "kill" else self._freeze)(process, fault.target)
        self._supervisor.wait_until_whole()
        fault.ended_at = time.monotonic()
        return fault

    def _kill(self, process: psutil.Process, role: str) -> None:
        starts = self._supervisor.server.log.count("is ready")
        process.kill()
        wait_until(lambda: not is_alive(process), "the process to end")
        if role in _ENDS_THE_SERVER:
            self._supervisor.restart()
        elif role == "replica":
            server = self._supervisor.server
            wait_until(
                lambda: server.log.count("is ready") > starts, "a new replica", _RECOVERY_S, interval_s=1
            )

    def _freeze(self, process: psutil.Process, role: str) -> None:
        is_long = role == "replica" and self._chance.random() < 1 / 3
        process.suspend()
        try:
            time.sleep(_LONG_FREEZE_S if is_long else self._chance.uniform(1, 7))
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def _fill_disk(self) -> None:
        """Keep it full, since the server frees a little now and then."""
        if not self._disk.is_mount():
            raise RuntimeError(f"{self._disk} is not the soak's own disk")
        ballast, end = self._disk / "ballast", time.monotonic() + self._chance.uniform(3, 8)
        try:
            with ballast.open("wb", buffering=0) as file:
                while time.monotonic() < end:
                    try:
                        file.write(bytes(2**20))
                    except OSError as error:
                        if error.errno != errno.ENOSPC:
                            raise
                        time.sleep(0.1)
        finally:
            ballast.unlink()
        time.sleep(3)  # records that waited in memory reach the disk

    def _break_tenants_file(self, fault: Fault) -> None:
        good = self._tenants.read_bytes()
        broken = [good[: len(good) // 2], b"", good.replace(b"weight", b"wieght"), b"\xff\x00" * 9, None]
        content = self._chance.choice(broken)
        if (
            content and content is broken[0]
        ):  # a key that has left the file stops working, even if the file is broken
            entries = json.loads(good)["tenants"].items()
            fault.keyless = [name for name, entry in entries if entry["keys"][0].encode() not in content]
        try:
            if content is None:
                self._tenants.unlink()
            else:
                self._tenants.write_bytes(content)
            self._wait_for_file_ok(0)
        finally:
            self._tenants.write_bytes(good)
        self._wait_for_file_ok(1)

    def _wait_for_file_ok(self, value: int) -> None:
        def is_seen() -> bool:
            return (
                f"\nslotwise_tenants_file_ok {value}" in self._supervisor.server.client.get("/metrics").text
            )

        wait_until(is_seen, f"slotwise_tenants_file_ok to be {value}", _RECOVERY_S, interval_s=1)
