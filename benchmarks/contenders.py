"""The servers under comparison. Each runs alone, so that none pays for another's idling."""

import contextlib
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

import httpx
import psutil

from benchmarks.workloads import SAMPLING, WARM_UP, WINDOW, Stream, Workload
from tests.servers import free_port

_START_TIMEOUT_S = 900


@dataclass(frozen=True)
class Running:
    url: str
    start_s: float | None = None
    process: psutil.Process | None = None

    def memory_mb(self) -> tuple[float, float] | None:
        """The resident size of the largest process, and that of all, shared pages counted once."""
        if self.process is None:
            return None
        sizes = []
        for process in [self.process, *self.process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                sizes.append(process.memory_full_info())
        return max(size.rss for size in sizes) / 1e6, sum(
            getattr(size, "pss", size.uss) for size in sizes
        ) / 1e6


def slotwise_command(model: str, flags: str = "") -> str:
    serve = shlex.join([sys.executable, "-m", "serve_app.cli", "serve", model])
    return f"{serve} --port {{port}} --ctx-size {{window}} {flags}"


@contextlib.contextmanager
def serving(target: str, slots: int = 1, window: int = WINDOW) -> Iterator[Running]:
    """`target` is a URL, or a command in which {port}, {slots}, {window} and {context} are filled in."""
    if target.startswith("http://"):
        yield Running(target)
        return
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = target.format(port=port, slots=slots, window=window, context=slots * window)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        began = time.perf_counter()
        process = subprocess.Popen(shlex.split(command), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            with httpx.Client(base_url=url, trust_env=False) as client:
                while not _healthy(client):
                    if process.poll() is not None or time.perf_counter() - began > _START_TIMEOUT_S:
                        log.seek(0)
                        raise RuntimeError(f"`{command}` did not start:\n{log.read()[-2000:]}")
                    time.sleep(0.1)
            WARM_UP.run(url, WARM_UP.bodies("warm-up"))
            yield Running(url, time.perf_counter() - began, psutil.Process(process.pid))
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()


def _healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").status_code == 200
    except httpx.TransportError:
        return False


def generate_with_transformers(model: str, workload: Workload, seed: object) -> list[Stream]:
    """The baseline when no peer is given: float32, in this process, with no server and no shift."""
    import torch
    from transformers import AutoModelForCausalLM

    from model_runtime.models.checkpoint import resolve

    class Clock:
        def put(self, tokens: object) -> None:
            times.append(time.perf_counter())

        def end(self) -> None:
            del times[0]  # the prompt

    times: list[float] = []
    network = AutoModelForCausalLM.from_pretrained(resolve(model), dtype=torch.float32)
    prompts, count = torch.tensor(workload.prompts(seed)), workload.output_tokens
    network(prompts[:, :8])  # reads the weights in
    began = time.perf_counter()
    network.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        min_new_tokens=count,
        max_new_tokens=count,
        streamer=Clock(),
        **{name: SAMPLING[name] for name in ("temperature", "top_k", "top_p")},
    )
    return [Stream(began, times, workload.prompt_tokens, len(times))] * workload.streams
