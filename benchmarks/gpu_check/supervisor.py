"""Runs a stage in a worker process, and records its rows as they come.

A CUDA error spoils every later call of its process. So a worker that meets one exits, and a new worker
continues with the next check.
"""

import multiprocessing
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

from benchmarks.gpu_check import worker
from benchmarks.gpu_check.checks import Options, Row
from benchmarks.gpu_check.report import Report, describe_machine, format_line

_WHOLE_STAGE = "stage"  # stands for the check in a row that belongs to none
_EXIT_PATIENCE_S = 10.0


def run_stage(stage: str, options: Options, only: str, limit_s: float) -> list[Row]:
    report, rows = Report(options.folder, stage), []
    report.clear(_WHOLE_STAGE if only else None)
    started = time.monotonic()
    check, machine = _WHOLE_STAGE, {}
    for message in _messages(stage, options, only, started + limit_s):
        match message:
            case worker.Ready():
                machine = message.machine
                print(f"\n{stage}: {describe_machine(machine)}", flush=True)
            case worker.Started():
                check = message.check
                report.clear(check)
            case worker.Finished():
                check = _WHOLE_STAGE
            case Row():
                rows.append(message)
                report.add(check, message, machine)
                print(f"{time.monotonic() - started:4.0f} s  {format_line(check, message)}", flush=True)
    return rows


def _messages(stage: str, options: Options, only: str, deadline: float) -> Iterator[worker.Message]:
    """From as many workers as the stage takes, with a failed row for each one that dies or is ended."""
    context, num_started = multiprocessing.get_context("spawn"), 0
    while True:
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=worker.run, args=(stage, options, only, num_started, writer))
        process.start()
        writer.close()
        skipped, done = num_started, False
        try:
            for message in _receive(reader, deadline):
                num_started += isinstance(message, worker.Started)
                done = isinstance(message, worker.Done)
                yield message
            process.join(_EXIT_PATIENCE_S)
        except TimeoutError:
            if not done:
                yield Row("time limit", "failed", note="the stage was ended here; later checks did not run")
            return
        finally:
            process.kill()
            process.join()
            reader.close()
        if done:
            return
        if process.exitcode != worker.DEVICE_LOST:
            yield Row("crash", "failed", note=f"the process ended with status {process.exitcode}")
        if num_started == skipped:  # it did not reach a check, and nor would the next worker
            return
        yield worker.Finished()


def _receive(reader: Connection, deadline: float) -> Iterator[worker.Message]:
    """Until the worker closes its end."""
    while reader.poll(max(deadline - time.monotonic(), 0)):
        try:
            yield reader.recv()
        except EOFError:
            return
    raise TimeoutError
